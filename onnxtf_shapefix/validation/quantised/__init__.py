"""Checks for artifacts with fewer bits, which tell the loss from rounding apart from a wrong conversion."""
