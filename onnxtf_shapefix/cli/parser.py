"""The command's arguments. Nothing heavy is imported here, so `--help` is instant."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from .. import __version__
from ..errors import BadInputError
from .onnx2tf_flags import CHOICES, FLAGS

COMMANDS = ("inspect", "fix", "validate")
_USAGE = {
    "convert": """%(prog)s -i MODEL.onnx [-o DIR] [--to LIST] [options] [onnx2tf's flags]
       %(prog)s inspect  -i MODEL.onnx [--json]
       %(prog)s fix      -i MODEL.onnx -o FIXED.onnx
       %(prog)s validate -i MODEL.onnx -m ARTIFACT [--json]""",
    "inspect": "%(prog)s inspect -i MODEL.onnx [options]",
    "fix": "%(prog)s fix -i MODEL.onnx -o FIXED.onnx [options]",
    "validate": "%(prog)s validate -i MODEL.onnx -m ARTIFACT [options]",
}
_DESCRIPTIONS = {
    "convert": "Convert an ONNX model to TensorFlow formats, and check each at many sizes.",
    "inspect": "List the nodes that depend on a dynamic dim, the bounds, and what is frozen.",
    "fix": "Rewrite a model's shapes, check it, and write it as standard ONNX.",
    "validate": "Check a SavedModel, .tflite file or TF.js folder against the ONNX model.",
}
_EXIT_CODES = "exit: 0 all matched, 1 wrong or unchecked, 2 bad input, 3 cannot be converted"
# Of onnx2tf's flags, those that the subcommands take too.
_SHARED = {"-i", "-b", "-ois", "-inimc", "-onimc", "-n", "-v", "-V"}
_CHECKING = {"-sh", "-vh", "-cotor", "-cotoa"}
_PARSING: dict[str, dict[str, Any]] = {"-cind": {"action": "append"}, "-rtpo": {"type": str.lower}, "-b": {"type": int}}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInputError(f"{message}. See --help.")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    command = arguments[0] if arguments and arguments[0] in COMMANDS else "convert"
    namespace = build_parser(command).parse_args(arguments[command != "convert" :])
    namespace.command = command
    return namespace


def build_parser(command: str) -> argparse.ArgumentParser:
    honoured = " ".join(flag.short for flag in FLAGS if flag.fate != "refused" and flag.short not in ("-i", "-o"))
    others = f"onnx2tf's flags that work here: {honoured}. Any other is refused with the reason. "
    parser = _Parser(
        "onnxtf-shapefix", _USAGE[command], _DESCRIPTIONS[command], others * (command == "convert") + _EXIT_CODES,
        allow_abbrev=False, argument_default=argparse.SUPPRESS,
    )  # fmt: skip
    add = parser.add_argument
    add(
        "-i",
        "--input_onnx_file_path",
        dest="-i",
        metavar="MODEL",
        required=True,
        help="an .onnx file" + ", or a folder of them" * (command == "convert"),
    )
    if command == "convert":
        add("-o", "--output_folder_path", dest="-o", metavar="DIR", help="default: saved_model")
        add("--to", metavar="LIST", help="saved_model, tflite, tfjs, onnx (default: the first two)")
        add("--channels-last", action="store_true", help="NHWC images in and out, as onnx2tf gives")
        add("--tfjs-weights", metavar="TYPE", help="store them as float32, float16 or uint8")
    elif command == "fix":
        add("-o", dest="-o", metavar="FIXED", required=True, help="the file to write")
    elif command == "validate":
        add("-m", dest="artifact", metavar="ARTIFACT", required=True, help="made by this tool or any other")
    add("--json", action="store_true", help="print the result as JSON")
    if command != "inspect":
        add("--last-token-logits", action="store_true", help="logits for the last position only")
    frozen = parser.add_argument_group("frozen sizes").add_argument
    frozen("--dynamic", action="append", metavar="INPUT:AXIS=DIM", help="free a static axis, as in input_ids:1=seq")
    frozen("--reading", action="append", metavar="NODE=N", help="say what an undecided number means")
    frozen("--traced", action="append", metavar="DIM=SIZE", help="the size that a dim was traced at")
    if command != "inspect":
        _add_validation(parser.add_argument_group("validation").add_argument, command)
    _add_onnx2tf_flags(parser, command)
    return parser


def _add_validation(add: Any, command: str) -> None:
    add("--lengths", metavar="1,7,64", help="probe at these lengths instead")
    add("--dim", action="append", metavar="NAME=2,5", help="probe one dim at these sizes")
    add("--feed", action="append", metavar="FILE.npz", help="also probe with these inputs")
    add("--generate", type=int, metavar="N", help="also decode N tokens greedily")
    add("--rtol", type=float, metavar="R", help="default: 1e-3")
    add("--atol", type=float, metavar="A", help="default: follows each output's scale")
    add("--min-agreement", type=float, metavar="SHARE", help="least top-1 agreement after rounding")
    add("--browser", metavar="BACKEND", help="run TF.js in Chromium: wasm, webgl, webgpu")
    add("--html", metavar="FILE", help="write the report as a page")
    add("--seed", type=int, metavar="N", help="for the probes' values (default: 0)")
    add("--timeout", type=float, metavar="SECONDS", help="for each probe (default: 300)")
    if command != "validate":
        add("--no-validate", action="store_true", help="write without checking")


def _add_onnx2tf_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Each is stored under its short form."""
    seen: set[str] = set()
    for flag in FLAGS:
        taken = command == "convert" or flag.short in _SHARED or (flag.short in _CHECKING and command != "inspect")
        if flag.short in ("-i", "-o") or not taken:
            continue
        settings: dict[str, Any] = {"action": "store_true"}
        if flag.short == "-V":
            settings = {"action": "version", "version": f"%(prog)s {__version__}"}
        elif flag.values:
            settings = {"nargs": None if flag.values == 1 else flag.values, "choices": CHOICES.get(flag.short)}
            settings |= _PARSING.get(flag.short, {})
        spellings = [flag.short, *{flag.long} - seen]  # the two versions shorten one flag differently
        seen.add(flag.long)
        parser.add_argument(*spellings, dest=flag.short, help=argparse.SUPPRESS, **settings)
