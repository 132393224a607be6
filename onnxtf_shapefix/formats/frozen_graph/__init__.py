"""The frozen_graph format."""
