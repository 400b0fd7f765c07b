"""Looks up what usage rows do not carry, such as labels and owners, and finds the usage that rules treat alike."""
