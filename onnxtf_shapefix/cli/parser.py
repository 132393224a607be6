"""The command's arguments. Nothing heavy is imported here, so `--help` is instant."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Container, Sequence
from typing import Any, NoReturn

from .. import __version__
from ..errors import BadInputError
from ..formats import selectable_names
from ..options import DECLARATIONS
from ..options.option_spec import Declaration
from . import generate
from .onnx2tf_flags import CHOICES, FLAGS, Fate

COMMANDS = ("inspect", "fix", "validate", "generate", "golden")
_USAGE = {
    "convert": """%(prog)s -i MODEL.onnx [-o DIR] [--to LIST] [options] [onnx2tf's flags]
       %(prog)s inspect  -i MODEL.onnx [--json]
       %(prog)s fix      -i MODEL.onnx -o FIXED.onnx
       %(prog)s validate -i MODEL.onnx -m ARTIFACT [--json]
       %(prog)s golden   -m MODEL_OR_ARTIFACT [--update] FILE.npz
       %(prog)s generate -m DIR PROMPT""",
    "generate": "%(prog)s generate -m DIR [options] PROMPT",
    "golden": "%(prog)s golden -m MODEL_OR_ARTIFACT [--update] [options] FILE.npz",
    "inspect": "%(prog)s inspect -i MODEL.onnx [options]",
    "fix": "%(prog)s fix -i MODEL.onnx -o FIXED.onnx [options]",
    "validate": "%(prog)s validate -i MODEL.onnx -m ARTIFACT [options]",
}
_DESCRIPTIONS = {
    "convert": "Convert an ONNX model to TensorFlow formats, and check each at many sizes.",
    "inspect": "List the nodes that depend on a dynamic dim, the bounds, and what is frozen.",
    "fix": "Rewrite a model's shapes, check it, and write it as standard ONNX.",
    "golden": "Check that an ONNX model or an artifact still gives the outputs in a golden file, or record them.",
    "generate": "Continue a text with a converted decoder.",
    "validate": "Check a SavedModel, .tflite file or TF.js folder against the ONNX model.",
}
_VERBOSITY = "-v shows every check, and -v debug TensorFlow's log too; -n shows only errors. "
_EXIT_CODES = "exit: 0 all matched, 1 wrong or unchecked, 2 bad input, 3 cannot be converted"
_OF_EVERY_COMMAND = {"-n", "-v", "-V"}
_OF_GOLDEN = {
    "--dynamic", "--reading", "--traced", "--assume", "--last-token-logits", "--lengths", "--dim", "--feed",
    "--generate", "--rtol", "--atol", "--browser", "--seed", "--timeout",
}  # fmt: skip
_PARSING: dict[str, dict[str, Any]] = {"-cind": {"action": "append"}, "-rtpo": {"type": str.lower}}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInputError(f"{message}. See --help.")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    command = arguments[0] if arguments and arguments[0] in COMMANDS else "convert"
    namespace = build_parser(command).parse_args(_with_verbosity(arguments[command != "convert" :], command))
    namespace.command = command
    return namespace


def _with_verbosity(arguments: Sequence[str], command: str) -> list[str]:
    """onnx2tf's -v takes a level. Alone, it stands for `-v info`."""
    completed = []
    for word, following in itertools.zip_longest(arguments, arguments[1:]):
        is_alone = word == "-v" and command != "generate" and following not in CHOICES["-v"]
        completed += [word, "info"] if is_alone else [word]
    return completed


def build_parser(command: str) -> argparse.ArgumentParser:
    honoured = " ".join(
        flag.short for flag in FLAGS if flag.fate is not Fate.REFUSED and flag.short not in ("-i", "-o")
    )
    others = f"onnx2tf's flags that work here: {honoured}. Any other is refused with the reason. "
    epilog = {"convert": _VERBOSITY + others, "fix": _VERBOSITY, "validate": _VERBOSITY}.get(command, "")
    parser = _Parser(
        "onnxtf-shapefix", _USAGE[command], _DESCRIPTIONS[command], epilog + _EXIT_CODES,
        allow_abbrev=False, argument_default=argparse.SUPPRESS,
    )  # fmt: skip
    if command == "generate":
        generate.add_arguments(parser)
        return parser
    add = parser.add_argument
    if command == "golden":
        add("golden", metavar="FILE.npz", help="the golden file")
        add("-m", dest="artifact", metavar="MODEL_OR_ARTIFACT", required=True, help="what to check, or to record")
        add("--update", action="store_true", help="record the file instead of checking against it")
        add(
            "-i", dest="-i", metavar="MODEL", help="to record an artifact: its ONNX model (default: as its report says)"
        )
        _add_options(parser, "validate", _OF_GOLDEN)
        _add_onnx2tf_flags(parser, "inspect")
        return parser
    what = "an .onnx file, a model's folder, or a folder of models" if command == "convert" else "an .onnx file"
    add("-i", "--input_onnx_file_path", dest="-i", metavar="MODEL", required=True, help=what)
    if command == "convert":
        add("-o", "--output_folder_path", dest="-o", metavar="DIR", help="default: saved_model")
    elif command == "fix":
        add("-o", dest="-o", metavar="FIXED", required=True, help="the file to write")
    elif command == "validate":
        add("-m", dest="artifact", metavar="ARTIFACT", required=True, help="made by this tool or any other")
    add("--json", action="store_true", help="print the result as JSON")
    _add_options(parser, command)
    _add_onnx2tf_flags(parser, command)
    return parser


def _add_options(parser: argparse.ArgumentParser, command: str, only: Container[str] | None = None) -> None:
    """Add this package's options, each stored under its flag."""
    groups = {title: parser.add_argument_group(title) for title in dict.fromkeys(d.group for d in _taken_by(command))}
    for option in _taken_by(command):
        for flag in (flag for flag in option.flags if flag.startswith("--") and (only is None or flag in only)):
            settings: dict[str, Any] = {"metavar": option.form} if option.form else {}
            groups[option.group].add_argument(
                flag, dest=flag, help=_help(flag, option), **settings, **option.kind.argument
            )


def _help(flag: str, option: Declaration) -> str:
    return f"{', '.join(selectable_names())} {option.help}" if flag == "--to" else option.help


def _taken_by(command: str) -> list[Declaration]:
    return [option for option in DECLARATIONS.values() if command in option.commands]


def _add_onnx2tf_flags(parser: argparse.ArgumentParser, command: str) -> None:
    """Add onnx2tf's flags, each stored under its short form."""
    seen: set[str] = set()
    shared = _OF_EVERY_COMMAND.union(*(option.flags for option in _taken_by(command)))
    for flag in FLAGS:
        taken = command == "convert" or flag.short in shared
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
