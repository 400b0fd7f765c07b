"""The pages from which an admin works: the end of the month, the log and the tokens."""
