"""What a runtime may be able to do. Lowerings ask for these, never for a runtime's name."""

from __future__ import annotations

from enum import Flag, auto


class Can(Flag):
    # Types
    FLOAT64 = auto()
    INT64 = auto()
    INT64_INSIDE = auto()  # where INT64 is not wanted, it can still be had for a model that would overflow
    ANY_INTERFACE_TYPE = auto()  # inputs and outputs need not be float32, int32 or bool
    BYTE_ARITHMETIC = auto()
    INT32_DIVISION = auto()  # exact, and not by way of float32
    INT64_DIVISION = auto()
    WIDEST_INTEGER_KERNELS = auto()
    INTEGER_MATMUL = auto()
    LOWEST_FLOAT_MASKS = auto()  # a mask of the lowest float32 does not overflow

    # Kernels that it has
    HIGH_RANKS = auto()  # past four axes
    ASSERT = auto()
    BITWISE = auto()  # and, or and not, on integers
    BROADCAST_TO = auto()
    DYNAMIC_PAD = auto()
    DYNAMIC_DILATION = auto()
    EINSUM = auto()
    ERF = auto()
    GELU = auto()
    INVERSE_AND_HYPERBOLIC = auto()
    SCATTER_UPDATE = auto()
    SEGMENT_REDUCTIONS = auto()
    RUN_TIME_SIZES = auto()  # a result may be sized only as its operator runs, which LiteRT's GPU accelerator refuses
    SOFTPLUS = auto()
    TENSOR_LISTS = auto()
    VOLUME_POOLING = auto()

    # What it gets right
    BROADCAST_MATMUL = auto()
    CHECKED_GATHER = auto()  # an index out of range is an error, and an empty result has the right shape
    EMPTY_TENSORS = auto()  # its reductions, products and transposes take them
    ONE_COLUMN_CONVOLUTIONS = auto()  # of one channel, with a stride along the rows alone
    ROOTS_AT_THE_ENDS = auto()  # the root of infinity, and a quotient by the root of 0
    SMALL_SINES = auto()  # to float32's relative precision
    SATURATING_SIGMOID = auto()  # however large the operand
    STRICT_OVERLAP = auto()  # a box is suppressed only above the threshold
    SEEDED_STREAMS = auto()  # a seeded generator goes on from one call to the next
    KEEP_TILES = auto()  # a Tile before a binary operator is not taken for a broadcast

    # What it does quickly
    FAST_SELECT = auto()
    FAST_TRANSPOSED_MATMUL = auto()
    LATE_SIZES = auto()  # a shape may wait for a computed value, and callers need not size the outputs first
    PACK_WEIGHTS = auto()  # once, on loading, from constants with a row for each output channel
    FAST_LEFT_WEIGHTS = auto()  # a weight as the left operand is faster than transposed on the right
