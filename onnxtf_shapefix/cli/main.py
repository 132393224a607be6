"""Run a command, show its result, and turn what goes wrong into a message and an exit code."""

from __future__ import annotations

import signal
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import OUT_OF_MEMORY, BadInputError, ConversionError, InternalError, ShapefixError, ValidationError, brief
from ..report.terminal import as_text
from ..results import Outcome, Report
from ..system.platform import ENDING_SIGNALS
from .arguments import options_from
from .console import Console
from .folders import find_models
from .generate import generate
from .parser import parse

_BROKEN_PIPE = 141  # as a shell reports SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    console = Console()
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", lambda **_: None)(errors="backslashreplace")
    for number in ENDING_SIGNALS:  # so that cleanup runs
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))
    try:
        given = vars(parse(sys.argv[1:] if arguments is None else arguments))
        console = Console("error" if given.get("-n") else given.get("-v"), given.get("json", False))
        if given["command"] == "generate":
            return generate(given)
        options = options_from(given)
        with console.showing_progress():
            if given["command"] == "golden":
                return _golden(given, options, console)
            model = Path(given["-i"])
            if given["command"] == "convert" and _holds_several_models(model):
                return _convert_folder(model, given, options, console)
            return _attempt(model, given, options, console).exit_code
    except ShapefixError as error:
        console.fail(error)
        return error.exit_code
    except KeyboardInterrupt:
        console.fail("interrupted; earlier output is unchanged.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return _BROKEN_PIPE
    except Exception as error:
        console.fail(InternalError(f"the command crashed ({type(error).__name__}: {brief(error)})"))
        return InternalError.exit_code


def _holds_several_models(path: Path) -> bool:
    from ..model_folder.layout import is_model_folder

    return path.is_dir() and not is_model_folder(path)


def _golden(given: Mapping[str, Any], options: dict[str, Any], console: Console) -> int:
    from ..golden_files import check_file, record_file

    golden, guarded = Path(given["golden"]), Path(given["artifact"])
    options = options | {"model": given.get("-i")}
    if given.get("update"):
        result = record_file(golden, guarded, options)
    else:
        try:
            result = check_file(golden, guarded, options)
        except ValidationError as error:
            raise ValidationError(f"{error}\nIf that is intended, record it again with --update.") from None
    console.show(None, as_text(filter(None, [result.summary, result.caveat])))
    return 0


def _attempt(model: Path, given: Mapping[str, Any], options: dict[str, Any], console: Console) -> Outcome:
    from ..report.text import format_report

    try:
        return Outcome(model, 0, _run(model, given, options, console))
    except ValidationError as error:
        console.show(error.report, format_report(error.report, console.is_verbose))
        console.fail(error)
        return Outcome(model, error.exit_code, error.report)
    except ShapefixError as error:
        problem = error
    except MemoryError:
        problem = ConversionError(OUT_OF_MEMORY)
    except BrokenPipeError:
        raise
    except Exception as error:
        if options["verbose"]:
            traceback.print_exc()
        problem = InternalError(f"handling {model} crashed ({type(error).__name__}: {brief(error)})")
    console.fail(problem)
    return Outcome(model, problem.exit_code, error=str(problem))


def _run(model: Path, given: Mapping[str, Any], options: dict[str, Any], console: Console) -> Report | None:
    from .. import api
    from ..report.text import format_failure, format_fix, format_inspection, format_report

    if given["command"] == "inspect":
        inspection = api.inspect(model, **options)
        console.show(inspection, format_inspection(inspection), always=True)
        return None
    if given["command"] == "fix":
        fixed = api.fix(model, given["-o"], **options)
        console.show(fixed.report, format_fix(fixed, console.is_verbose))
        return fixed.report
    if given["command"] == "validate":
        report = api.validate(model, given["artifact"], **options)
        if not report.passed:
            raise ValidationError(format_failure(report), report)
    else:
        report = api.convert(model, given.get("-o", "saved_model"), **options)
    console.show(report, format_report(report, console.is_verbose))
    return report


def _convert_folder(folder: Path, given: Mapping[str, Any], options: dict[str, Any], console: Console) -> int:
    """Each model gets a folder of its own, and one that fails does not stop the others."""
    from ..output_folder import clear_errors, write_page
    from ..report.as_html import folder_to_html
    from ..report.text import format_left_out, format_outcomes

    output, page = Path(given.get("-o", "saved_model")), options.pop("html", None)
    found, left_out = find_models(folder, output)
    if not found:
        problem = f"{folder} holds no .onnx file. Give -i a model, or a folder of them."
        raise BadInputError("\n".join([problem, *format_left_out(left_out)]))
    if console.as_json:
        raise BadInputError("--json describes one model. Each folder's shapefix_report.json has its result.")
    if page and Path(page).exists() and Path(page).suffix not in (".html", ".htm"):
        raise BadInputError(f"--html {page} exists and is not a page. Give a file name that ends in .html.")
    outcomes = [_attempt(model, {**given, "-o": output / name}, options, console) for model, name in found.items()]
    if page:
        with clear_errors():
            write_page(Path(page), folder_to_html(folder, outcomes))
    console.show(None, format_outcomes(outcomes, output, left_out))
    return min((outcome.exit_code for outcome in outcomes if outcome.exit_code), default=0)
