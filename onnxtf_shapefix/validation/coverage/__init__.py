"""What the probes have to reach, how they are edge_inputs there, and what is checked apart when they cannot be."""
