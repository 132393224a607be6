"""Everything that a run can be told. The command line, the functions and the test helpers share it."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from .errors import BadInputError

FORMATS = ("saved_model", "tflite", "tfjs", "onnx")
PathLike = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Options:
    # What the model is
    dynamic: Sequence[str] = ()  # "INPUT:AXIS=DIM"
    readings: Mapping[str, int] = field(default_factory=dict)  # node: which reading of a frozen size to take
    traced: Mapping[str, int] = field(default_factory=dict)  # dim: its size when the model was traced
    batch_size: int | None = None
    input_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    cut_inputs: Sequence[str] = ()
    cut_outputs: Sequence[str] = ()

    # What to write
    to: Sequence[str] = ("saved_model", "tflite")
    last_token_logits: bool = False
    channels_last: bool = False
    keep_layout: Sequence[str] = ()
    tfjs_weights: Literal["float32", "float16", "uint8"] = "float32"
    frozen_graph: bool = False
    dynamic_range_quant: bool = False
    integer_quant: bool = False
    calibration: Sequence[Sequence[str]] = ()  # (input, .npy file[, mean, std])
    handler_options: Mapping[str, Any] = field(default_factory=dict)  # for onnx2tf's handlers
    html: PathLike | None = None

    # How to check it
    validate: bool = True
    lengths: Sequence[int] = ()
    dims: Mapping[str, Sequence[int]] = field(default_factory=dict)
    feeds: Sequence[PathLike] = ()
    shape_hints: Mapping[str, Sequence[int]] = field(default_factory=dict)
    value_hints: Mapping[str, float] = field(default_factory=dict)
    seed: int = 0
    generate: int = 0
    rtol: float | None = None
    atol: float | None = None
    min_agreement: float | None = None
    every_node: bool = False
    browser: str | None = None
    timeout: float = 300.0

    progress: Callable[[str], None] | None = None
    verbose: bool = False

    def say(self, message: str) -> None:
        if self.progress:
            self.progress(message)


def make_options(given: Mapping[str, Any]) -> Options:
    names = {option.name for option in fields(Options)}
    if unknown := sorted(set(given) - names):
        raise BadInputError(f"unknown option {unknown[0]!r}. The options are: {', '.join(sorted(names))}.")
    values = dict(given)
    if isinstance(values.get("to"), str):
        values["to"] = [part.strip() for part in values["to"].split(",")]
    for name in ("dynamic", "feeds", "cut_inputs", "cut_outputs", "keep_layout"):
        if isinstance(values.get(name), str | os.PathLike):
            values[name] = [values[name]]
    options = Options(**values)
    _check(options)
    return options


def _check(options: Options) -> None:
    sizes = [*options.lengths, *(size for sizes in options.dims.values() for size in sizes)]
    limits = [options.rtol or 0, options.atol or 0, options.generate, options.seed]
    problems = {
        f"--to takes a list from {', '.join(FORMATS)}": not options.to or set(options.to) - set(FORMATS),
        "--tfjs-weights is float32, float16 or uint8": options.tfjs_weights not in ("float32", "float16", "uint8"),
        "--browser is wasm, webgl, webgpu or cpu": options.browser not in (None, "wasm", "webgl", "webgpu", "cpu"),
        "a size cannot be negative": any(size < 0 for size in sizes),
        "the batch size must be at least 1": options.batch_size is not None and options.batch_size < 1,
        "tolerances, --generate and --seed must be finite and not negative": not all(0 <= x < 1e30 for x in limits),
        "--min-agreement is a share between 0 and 1": not 0 <= (options.min_agreement or 0) <= 1,
        "--timeout must be positive": not 0 < options.timeout < 1e6,
        "-oiqt needs calibration data: add -cind INPUT FILE.npy": options.integer_quant and not options.calibration,
    }
    for message, broken in problems.items():
        if broken:
            raise BadInputError(f"{message}.")
