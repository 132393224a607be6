"""Run a command, show its result, and turn what goes wrong into a message and an exit code."""

from __future__ import annotations

import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import BadInputError, InternalError, ShapefixError, ValidationError, brief
from .generating import generate
from .parser import parse
from .translating import options_from

_QUIET_SECONDS = 5


class Console:
    """Progress goes to standard error: on a terminal as one changing line, in a log every few seconds."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.level = "error" if given.get("-n") else given.get("-v", "info")
        self.json, self.last, self.open_line = given.get("json", False), time.monotonic(), False

    def progress(self, message: str) -> None:
        from ..report.text import printable

        passing = ": probe " in message
        if self.level in ("warn", "error") or (
            passing and not sys.stderr.isatty() and time.monotonic() - self.last < _QUIET_SECONDS
        ):
            return
        self.clear()
        self.open_line, self.last = passing and sys.stderr.isatty(), time.monotonic()
        print("  " * passing + printable(message), end="" if self.open_line else "\n", file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self.open_line:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self.open_line = False

    def show(self, result: Any, text: str, always: bool = False) -> None:
        from ..report.as_json import to_json

        self.clear()
        if self.json or always or self.level != "error":
            print(to_json(result) if self.json else text, flush=True)

    def fail(self, error: object) -> None:
        from ..report.text import printable

        self.clear()
        print(f"error: {printable(str(error))}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    console = Console({})
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", lambda **_: None)(errors="backslashreplace")
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that cleanup runs
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        given = vars(parse(sys.argv[1:] if arguments is None else arguments))
        console = Console(given)
        if given["command"] == "generate":
            return generate(given)
        options, model = options_from(given) | {"progress": console.progress}, Path(given["-i"])
        if given["command"] == "convert" and model.is_dir():
            return _convert_folder(model, given, options, console)
        return _run(model, given, options, console)
    except ShapefixError as error:
        console.fail(error)
        return error.exit_code
    except KeyboardInterrupt:
        console.fail("interrupted; earlier output is unchanged.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE


def _run(model: Path, given: Mapping[str, Any], options: dict[str, Any], console: Console) -> int:
    from .. import api
    from ..report.text import format_failure, format_inspection, format_report, printable

    try:
        if given["command"] == "inspect":
            inspection = api.inspect(model, **options)
            console.show(inspection, format_inspection(inspection), always=True)
        elif given["command"] == "fix":
            fixed = api.fix(model, given["-o"], **options)
            summary = printable(f"Wrote {fixed.path}: {fixed.nodes} nodes, from {fixed.report.inspection.nodes}")
            console.show(fixed.report, f"{format_report(fixed.report)}\n{summary}")
        else:
            validating = given["command"] == "validate"
            report = (
                api.validate(model, given["artifact"], **options)
                if validating
                else api.convert(model, given.get("-o", "saved_model"), **options)
            )
            if validating and not report.passed:
                raise ValidationError(format_failure(report), report)
            console.show(report, format_report(report))
    except ShapefixError as error:
        if isinstance(error, ValidationError):
            console.show(error.report, format_report(error.report))
        console.fail(error)
        return error.exit_code
    except BrokenPipeError:
        raise
    except Exception as error:
        if options["verbose"]:
            traceback.print_exc()
        console.fail(InternalError(f"handling {model} crashed ({type(error).__name__}: {brief(error)})"))
        return 3
    return 0


def _convert_folder(folder: Path, given: Mapping[str, Any], options: dict[str, Any], console: Console) -> int:
    """Each model gets a folder of its own, and one that fails does not stop the others."""
    output = Path(given.get("-o", "saved_model"))
    found = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
    if not found:
        raise BadInputError(f"{folder} holds no .onnx file. Give -i a model, or a folder of them.")
    if options.get("html") or console.json:
        raise BadInputError("--html and --json describe one model. Each folder's shapefix_report.json has its result.")
    codes = {model: _run(model, {**given, "-o": output / model.stem}, options, console) for model in found}
    meanings = {0: "ok", 1: "wrong or unchecked", 2: "bad input", 3: "cannot be converted"}
    lines = [f"  {model.name!r}: {meanings[code]}" for model, code in codes.items()]
    console.show(
        None, "\n".join([f"{list(codes.values()).count(0)} of {len(codes)} models converted into {output}", *lines])
    )
    return min((code for code in codes.values() if code), default=0)
