"""Explains an amount, down to the rules and the readings behind it."""
