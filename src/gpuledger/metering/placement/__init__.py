"""Decides who held which device of a node."""
