"""Turns samples into step functions, and sums them by the hour."""
