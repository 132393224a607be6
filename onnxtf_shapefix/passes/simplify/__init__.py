"""Passes that make the graph smaller without changing what it computes."""
