"""The right answers to the probes, and how far they can be trusted."""
