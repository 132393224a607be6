"""Limits on an input model, far above real ones, past which it is refused at once."""

MAX_NODES = 500_000
MAX_NESTING = 24
MAX_RANK = 32
# Constant subgraphs with larger results are left for run time.
MAX_FOLDED_ELEMENTS = 1 << 23
# A tensor of at least this many bytes is a weight: it is mapped, never copied.
WEIGHT_BYTES = 1 << 14
# A loop of fixed length with more steps stays a loop, if it can.
MAX_UNROLLED_STEPS = 64
