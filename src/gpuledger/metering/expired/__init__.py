"""Amends the usage of days whose samples are gone, when their records change."""
