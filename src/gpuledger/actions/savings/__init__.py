"""Estimates what the policies saved, and what those that are not enforced would have. Nothing here changes anything."""
