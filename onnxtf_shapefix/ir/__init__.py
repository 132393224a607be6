"""The model in memory: its graph, its weights, its signature, and what is known of each operator."""
