"""Drive a causal decoder: the loop that `--generate` checks, and that users generate text with."""
