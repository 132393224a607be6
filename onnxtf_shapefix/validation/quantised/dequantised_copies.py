"""Float32 copies of a .tflite file with integer weights. Each is made from that file, so it has the file's faults."""

from __future__ import annotations

from enum import Enum
from functools import partial
from pathlib import Path

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...formats.tflite.storage import source_file
from ...ir.weights import release_pages
from ...quantise.integers import SCALE_SLACK, SMALLEST_SCALE, best_scales, code_range
from ...tflite.builder import GraphEditor, Type
from ...tflite.dequantise import codes_and_scales, real_values, runs_on_integer_kernel, widen_weights
from ...tflite.flatbuffer import LiteModel, Operator
from ...tflite.gpu_lookups import restore_block_lookups
from ...tflite.graph import Subgraph, Tensor

_CHUNK = 1 << 18
_OPTIONS = {Operator.SUB: schema.SubOptionsT, Operator.MUL: schema.MulOptionsT, Operator.DIV: schema.DivOptionsT}
# Room for a scale that was rounded to float16 after its codes were chosen.
_HALF_STEP = 0.51
KERNEL_STEPS = 255  # in the range of an activation


class Copy(Enum):
    UNROUNDED = "unrounded"  # each weight is the one that was rounded, once it is shown to be that one rounded
    DEQUANTISED = "dequantised"  # each weight is what the file's integers and scales say
    SIMULATED = "simulated"  # as that, and float operators round the activations as the integer kernels do


class WrongWeightError(Exception):
    """A stored weight is not the rounding of its source."""


def check_weights(path: Path, sources: Path) -> float:
    """Check each weight, and return the largest error of one, as a fraction of its root mean square."""
    lite, worst, seen = _read(path), 0.0, set()
    for graph in lite.model.subgraphs:
        for tensor in _rounded_tensors(graph, sources):
            codes, scales = codes_and_scales(lite, graph, tensor)
            if (key := (tensor.buffer, hash(scales.tobytes()))) in seen:
                continue
            seen.add(key)
            source = np.load(source_file(sources, tensor.buffer), mmap_mode="r").reshape(codes.shape)
            try:
                worst = max(worst, _check_weight(source, codes, scales, tensor.type))
            except WrongWeightError as error:
                raise WrongWeightError(f"the weight {(tensor.name or b'').decode()!r} {tensor.dims} {error}") from None
            release_pages()
    return worst


def _read(path: Path) -> LiteModel:
    restore_block_lookups(lite := LiteModel.read(path))
    return lite


def _rounded_tensors(graph: Subgraph, sources: Path) -> list[Tensor]:
    narrow = (Type.INT4, Type.INT8, Type.FLOAT16)
    return [t for t in graph.tensors if t.type in narrow and source_file(sources, t.buffer).exists()]


def _check_weight(source: np.ndarray, codes: np.ndarray, scales: np.ndarray, kind: int) -> float:
    if kind == Type.FLOAT16:
        if not np.array_equal(source.astype(np.float16), codes):
            raise WrongWeightError("is not its source in float16")
        return 0.0
    step, error, energy = max(_CHUNK // codes.shape[1], 1), 0.0, 0.0
    for start in range(0, len(codes), step):
        wanted, own, scale = (np.asarray(part[start : start + step], np.float32) for part in (source, codes, scales))
        residue = wanted - own * scale
        _check_groups(wanted, own, scale, residue, 4 if kind == Type.INT4 else 8, start)
        error, energy = error + float(np.vdot(residue, residue)), energy + float(np.vdot(wanted, wanted))
    return (error / energy) ** 0.5 if energy else 0.0


def _check_groups(
    source: np.ndarray, codes: np.ndarray, scales: np.ndarray, residue: np.ndarray, bits: int, first: int
) -> None:
    """Check the two marks of a best rounding: each code is the nearest for its scale, and each scale fits its codes."""
    low, high = code_range(bits)
    limit = _HALF_STEP * scales + high * SMALLEST_SCALE
    too_low, too_high = (residue > limit) & (codes < high), (residue < -limit) & (codes > max(low, -127))
    fitted = best_scales(source, codes)
    # Where every code is zero, no scale fits better than another, and there must be nothing to store.
    misfit = np.where(
        fitted == 0, np.abs(source).max(1, keepdims=True), np.abs(fitted - scales) - 1.1 * SCALE_SLACK * scales
    )
    tests = {
        "has a code that is not the nearest": (too_low | too_high).any(1),
        "has a scale that does not fit its codes": ~((misfit <= SMALLEST_SCALE) & (scales > 0)),
    }
    for problem, wrong in tests.items():
        if wrong.any():
            raise WrongWeightError(f"{problem}, in {'block' if bits == 4 else 'row'} {first + int(wrong.argmax())}")


def write_copy(path: Path, sources: Path, kind: Copy, target: Path, steps: int = KERNEL_STEPS) -> None:
    """`steps` are those to which a simulated copy rounds."""

    def unrounded(_graph: Subgraph, tensor: Tensor) -> np.ndarray:
        return np.asarray(np.load(source_file(sources, tensor.buffer)))

    lite = _read(path)
    if kind is Copy.SIMULATED:
        for graph in lite.subgraphs:
            _round_activations(lite, graph, steps)
    read = unrounded if kind is Copy.UNROUNDED else partial(real_values, lite)
    widen_weights(lite, partial(_rounded_tensors, sources=sources), read)
    lite.write(target)


def _round_activations(lite: LiteModel, graph: Subgraph, steps: int) -> None:
    """Round to `steps` over a range that includes zero: a row's for a matmul, an image's for a convolution."""
    editor, rounded = GraphEditor(lite, graph), dict[tuple[int, int], int]()

    def apply(kind: int, *operands: int) -> int:
        options = _OPTIONS[kind]() if kind in _OPTIONS else None
        return editor.op(kind, operands, editor.tensor(editor.shape(operands[0])), options)

    def round_over(source: int, axes: list[int]) -> int:
        zero, count, tiny = (editor.constant(value, np.float32) for value in (0, steps, 1e-30))
        high = apply(Operator.MAXIMUM, editor.reduce(Operator.REDUCE_MAX, source, axes, keep=True), zero)
        low = apply(Operator.MINIMUM, editor.reduce(Operator.REDUCE_MIN, source, axes, keep=True), zero)
        step = apply(Operator.MAXIMUM, apply(Operator.DIV, apply(Operator.SUB, high, low), count), tiny)
        return apply(Operator.MUL, apply(Operator.ROUND, apply(Operator.DIV, source, step)), step)

    for operator in editor.take_operators():
        if runs_on_integer_kernel(graph, operator):
            source, kind = operator.inputs[0], operator.kind
            if (source, kind) not in rounded:
                axes = [1, 2, 3] if kind == Operator.CONV_2D else [len(editor.shape(source)) - 1]
                rounded[source, kind] = round_over(source, axes)
            operator.inputs[0] = rounded[source, kind]
        graph.operators.append(operator)
