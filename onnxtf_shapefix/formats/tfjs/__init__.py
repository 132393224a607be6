"""The tfjs format."""
