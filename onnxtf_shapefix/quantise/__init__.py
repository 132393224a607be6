"""Weights in fewer bits: how they are chosen, rounded and stored, whatever the format."""
