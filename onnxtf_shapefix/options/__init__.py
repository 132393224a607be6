"""Everything that a run can be told, each declared once. The command line and the functions share it."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from ..errors import BadInputError, brief
from ..results import Stage
from .kinds import (
    ANYTHING,
    FUNCTION,
    INTEGER,
    INTEGERS,
    NAMES,
    NUMBER,
    OFF_SWITCH,
    PATH,
    PATHS,
    SWITCH,
    TEXT,
    WORDS,
    by_name,
    list_of,
)  # fmt: skip
from .option_spec import CHECKING_COMMANDS, EVERY_COMMAND, Declaration, Rule, group, one_of

_PROGRESS = logging.getLogger("onnxtf_shapefix.progress")
PathLike = str | os.PathLike[str]
WIDTHS = ("float32", "float16", "int8", "int4")

_model = group("the model", EVERY_COMMAND, changes_output=True)
_output = group("what to write", ("convert",), changes_output=True)
_check = group("validation", CHECKING_COMMANDS, changes_output=False)

_FINITE = Rule(lambda number: 0 <= number < 1e30, "must be finite and not negative")
_SIZES = Rule(lambda sizes: min(sizes, default=0) >= 0, "cannot hold a negative size")
_SAMPLE_FILES = list_of(list_of(ANYTHING, "a list"), "a list of [input, file] or [input, file, mean, std]")


@dataclass(frozen=True, kw_only=True)
class Options:
    dynamic: Sequence[str] = _model((), NAMES, "--dynamic INPUT:AXIS=DIM", "free a static axis, as in input_ids:1=seq")
    readings: Mapping[str, int] = _model(
        {}, by_name(INTEGER, "="), "--reading NODE=N", "say what an undecided number means"
    )
    traced: Mapping[str, int] = _model(
        {}, by_name(INTEGER, "="), "--traced DIM=SIZE", "the size that a dim was traced at"
    )
    assume: bool = _model(
        False, SWITCH, "--assume", "accept a freed length's listed assumptions, at sizes that no evidence covers",
        commands=CHECKING_COMMANDS,
    )  # fmt: skip
    variant: str | None = _model(None, TEXT, "--variant q4", "which of a folder's files to take; fp32 has no suffix")
    batch_size: int | None = _model(
        None, INTEGER, "-b N", "fix the first axis of each input", Rule(lambda size: size >= 1, "must be at least 1")
    )
    input_shapes: Mapping[str, Sequence[int]] = _model({}, by_name(INTEGERS, ":"), "-ois NAME:1,3,224,224", "fix axes")
    cut_inputs: Sequence[str] = _model((), NAMES, "-inimc NAME", "start the model at these tensors")
    cut_outputs: Sequence[str] = _model((), NAMES, "-onimc NAME", "end the model at these tensors")
    last_token_logits: bool = _model(
        False, SWITCH, "--last-token-logits", "logits for the last position only", commands=CHECKING_COMMANDS
    )

    to: Sequence[str] = _output(("saved_model", "tflite"), WORDS, "--to LIST", "(default: saved_model,tflite)")
    converter: Literal["builtin", "onnx2tf"] = _output(
        "builtin", TEXT, "--converter NAME", "builtin, or onnx2tf on a model rewritten for it",
        one_of("builtin", "onnx2tf"),
    )  # fmt: skip
    for_converter: str | None = _output(
        None, TEXT, "--for ROUTE", "rewrite for onnx2tf:saved_model or onnx2tf:tflite",
        one_of("onnx2tf:saved_model", "onnx2tf:tflite"), commands=("fix",),
    )  # fmt: skip
    channels_last: bool = _output(False, SWITCH, "--channels-last", "NHWC images in and out, as onnx2tf gives")
    keep_layout: Sequence[str] = _output((), NAMES, "-k -kt -kat NAME", "inputs that keep their axis order")
    weights: Sequence[str] = _output(
        (), WORDS, "--weights LIST", "TFLite files (default: float32,float16 and a quantised model's width)",
        Rule(lambda widths: set(widths) <= set(WIDTHS), f"takes a list from {', '.join(WIDTHS)}"),
    )  # fmt: skip
    tfjs_weights: Literal["float32", "float16", "uint8"] = _output(
        "float32",
        TEXT,
        "--tfjs-weights TYPE",
        "store them as float32, float16 or uint8",
        one_of("float32", "float16", "uint8"),
    )
    static_lengths: Sequence[int] = _output(
        (), INTEGERS, "--static-lengths 32,128", "the signatures of the static formats",
        Rule(lambda lengths: min(lengths, default=1) >= 1, "takes lengths of 1 or more"),
    )  # fmt: skip
    cache_length: int | None = _output(
        None, INTEGER, "--cache-length N", "how many tokens a static decoder holds",
        Rule(lambda length: length >= 2, "must be at least 2"),
    )  # fmt: skip
    gpu_delegate: bool = _output(False, SWITCH, "-ofgd", "also write a static file, which is fit for GPUs")
    gpu: Literal["float16", "float32", "off"] | None = _output(
        None, TEXT, "--gpu TYPE", "how a static file runs on a GPU. float16: fail unless it can; float32: always force "
        "that; off: for CPUs only (default: float16 if the model allows it)", one_of("float16", "float32", "off"),
    )  # fmt: skip
    check_gpu_delegate: bool = _output(
        False, SWITCH, "-cgdc", "list the operators that the GPU delegate would not take"
    )
    frozen_graph: bool = _output(False, SWITCH, "-otfv1pb", "also write a TensorFlow 1 graph")
    dynamic_range_quant: bool = _output(False, SWITCH, "-odrqt", "also write a TFLite file with int8 weights")
    integer_quant: bool = _output(False, SWITCH, "-oiqt", "also write TFLite files with int8 activations")
    calibration: Sequence[Sequence[str]] = _output(
        (), _SAMPLE_FILES, "-cind INPUT FILE.npy [MEAN STD]", "calibration data",
        Rule(lambda entries: all(len(entry) in (2, 4) for entry in entries), "takes INPUT FILE.npy [MEAN STD]"),
        files=lambda entries: [entry[1] for entry in entries],
    )  # fmt: skip
    handler_options: Mapping[str, Any] = _output(
        {}, by_name(ANYTHING, "="), "", "keyword arguments for onnx2tf's handlers, as -rtpo, -prf and -snms give"
    )

    lengths: Sequence[int] = _check((), INTEGERS, "--lengths 1,7,64", "probe at these lengths instead", _SIZES)
    dims: Mapping[str, Sequence[int]] = _check(
        {}, by_name(INTEGERS, "="), "--dim NAME=2,5", "probe one dim at these sizes",
        Rule(lambda dims: all(map(_SIZES.holds, dims.values())), _SIZES.text),
    )  # fmt: skip
    feeds: Sequence[PathLike] = _check((), PATHS, "--feed FILE.npz", "also probe and calibrate with these inputs")
    shape_hints: Mapping[str, Sequence[int]] = _check({}, by_name(INTEGERS, ":"), "-sh NAME:1,3,224,224", "add a probe")
    value_hints: Mapping[str, float] = _check(
        {}, by_name(NUMBER, ":"), "-vh NAME:VALUE", "fill an input of every probe"
    )
    generate: int = _check(0, INTEGER, "--generate N", "also decode N tokens greedily", _FINITE)
    rtol: float | None = _check(None, NUMBER, "--rtol -ert -cotor R", "default: 1e-3", _FINITE)
    atol: float | None = _check(None, NUMBER, "--atol -eat -cotoa A", "default: follows each output's scale", _FINITE)
    min_agreement: float | None = _check(
        None, NUMBER, "--min-agreement SHARE", "least top-1 agreement after rounding",
        Rule(lambda share: 0 <= share <= 1, "is a share between 0 and 1"),
    )  # fmt: skip
    max_loss: float | None = _check(
        None, NUMBER, "--max-loss X", "limit on the loss from fewer bits: KL for logits, else 1 - cosine", _FINITE
    )
    text: PathLike | None = _check(
        None, PATH, "--text FILE", "plan files of fewer bits, and measure their loss, on this text"
    )
    tokenizer: PathLike | None = _check(
        None, PATH, "--tokenizer FILE", "a tokenizer.json, if none lies beside the model"
    )
    every_node: bool = _check(False, SWITCH, "-cotof", "also compare every intermediate tensor", commands=("convert",))
    browser: str | None = _check(
        None,
        TEXT,
        "--browser BACKEND",
        "run in Chromium: wasm, webgl, webgpu",
        one_of("wasm", "webgl", "webgpu", "cpu"),
    )
    html: PathLike | None = _check(None, PATH, "--html FILE", "write the report as a page")
    seed: int = _check(0, INTEGER, "--seed N", "for the probes' values (default: 0)", _FINITE)
    timeout: float = _check(
        300.0, NUMBER, "--timeout SECONDS", "for each probe (default: 300)",
        Rule(lambda seconds: 0 < seconds < 1e6, "must be positive"),
    )  # fmt: skip
    validate: bool = _check(True, OFF_SWITCH, "--no-validate", "write without checking", commands=("convert", "fix"))
    progress: Callable[[str], None] | None = _check(None, FUNCTION, "", "is given each progress message")
    verbose: bool = _check(False, SWITCH, "", "show TensorFlow's log, as -v debug does")

    def say(self, message: str) -> None:
        """Log a progress message, and pass it to the caller's function if there is one."""
        _PROGRESS.log(logging.INFO if isinstance(message, Stage) else logging.DEBUG, "%s", message)
        if self.progress:
            self.progress(message)

    def for_worker(self) -> Options:
        """The caller's function cannot cross to another process."""
        return replace(self, progress=None)


DECLARATIONS: dict[str, Declaration] = {option.name: option.metadata["declaration"] for option in fields(Options)}


def make_options(given: Mapping[str, Any]) -> Options:
    if unknown := sorted(set(given) - set(DECLARATIONS)):
        raise BadInputError(f"unknown option {unknown[0]!r}. The options are: {', '.join(sorted(DECLARATIONS))}.")
    options = Options(**{name: _accepted(name, value) for name, value in given.items() if value is not None})
    if options.integer_quant and not options.calibration:
        raise BadInputError("-oiqt needs calibration data: add -cind INPUT FILE.npy.")
    return options


def _accepted(name: str, given: Any) -> Any:
    declaration = DECLARATIONS[name]
    try:
        value = declaration.kind.accept(given)
    except (TypeError, ValueError):
        raise BadInputError(f"{name} takes {declaration.kind.wanted}, not {brief(repr(given), 60)}.") from None
    if declaration.rule and not declaration.rule.holds(value):
        raise BadInputError(f"{next(iter(declaration.flags), name)} {declaration.rule.text}.")
    return value
