"""The saved_model format."""
