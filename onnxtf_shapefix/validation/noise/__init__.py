"""Models with random operators: the same noise on both sides, and the real noise judged by its statistics."""
