"""Tells who each request is from, and signs browsers in and out."""
