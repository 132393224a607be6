"""What the probes have to reach, how they are steered there, and what is checked apart when they cannot be."""
