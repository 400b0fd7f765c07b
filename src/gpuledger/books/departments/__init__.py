"""Adds statements and reports up by department."""
