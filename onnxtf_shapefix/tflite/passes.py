"""The passes that each kind of .tflite file goes through after TensorFlow's converter, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_graphsurgeon as gs

from .early_sizes import compute_sizes_early
from .flatbuffer import LiteModel
from .outputs import copy_dynamic_outputs, copy_static_outputs
from .xnnpack import isolate_broadcasts, isolate_copies

LitePass = Callable[[LiteModel], None]

# Integer weights bring operators of their own, so these run again after them.
XNNPACK_PASSES: Sequence[LitePass] = (isolate_broadcasts, isolate_copies)
STATIC_PASSES: Sequence[LitePass] = (copy_static_outputs,)


def dynamic_passes(outputs: Sequence[gs.Tensor]) -> Sequence[LitePass]:
    """Return the passes for a file with dynamic dims, whose ONNX model has these outputs."""
    return (compute_sizes_early, *XNNPACK_PASSES, lambda lite: copy_dynamic_outputs(lite, outputs))


def run_passes(lite: LiteModel, passes: Sequence[LitePass]) -> None:
    for rewrite in passes:
        rewrite(lite)
