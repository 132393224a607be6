"""Models that do not repeat their own answers once a weight changes in its last bit, as vocoders do not."""
