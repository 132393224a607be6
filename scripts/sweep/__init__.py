"""The cases of scripts/edge_sweep.py, and what they are written with."""
