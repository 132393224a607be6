"""Choose probes, run them on the original and on an artifact, compare, and locate what differs."""
