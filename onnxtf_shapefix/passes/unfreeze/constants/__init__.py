"""Folded constants that have a freed axis: recognise the formula behind each, and build it at any size."""
