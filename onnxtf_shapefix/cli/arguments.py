"""From parsed arguments to the options of the package's functions."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import BadInputError, brief
from ..options import DECLARATIONS
from ..options.option_spec import Declaration
from .onnx2tf_flags import FLAGS, HARMLESS_VALUES, Fate

_PARAMETER_TARGETS = ("inputs", "outputs", "attributes", "op")
_NEEDING_VALIDATION = ("-coto", "-cotof", "-ewo", "--generate", "--lengths")


def options_from(given: Mapping[str, Any]) -> dict[str, Any]:
    refused = [
        f
        for f in FLAGS
        if f.fate is Fate.REFUSED and f.short in given and given[f.short] != HARMLESS_VALUES.get(f.short)
    ]
    if refused:
        raise BadInputError("\n".join(f"{flag.short} ({flag.long}) is not supported: {flag.note}." for flag in refused))
    passed = [flag for flag in FLAGS if flag.fate is Fate.PASSED and flag.short in given]
    if passed and given.get("--converter") != "onnx2tf":
        raise BadInputError("\n".join(f"{f.short} ({f.long}) needs --converter onnx2tf. It {f.note}." for f in passed))
    if "--no-validate" in given and (checks := [flag for flag in _NEEDING_VALIDATION if flag in given]):
        raise BadInputError(f"--no-validate contradicts {checks[0]}. Leave one of them out.")
    options: dict[str, Any] = {"verbose": given.get("-v") == "debug", "handler_options": _handler_options(given)}
    for name, option in DECLARATIONS.items():
        for flag in (flag for flag in option.flags if flag in given):
            value, earlier = _read(option, flag, given[flag]), options.get(name)
            options[name] = earlier + value if isinstance(earlier, list) else value
    if given.get("-fdosm") and "to" in options:
        options["to"].append("saved_model")
    return options


def _read(option: Declaration, flag: str, given: Any) -> Any:
    try:
        return option.kind.parse(given)
    except ValueError:
        form = option.form if any(mark in option.form for mark in ",:=") else option.kind.wanted
        raise BadInputError(
            f"{flag} takes {form}, not {' '.join(given) if isinstance(given, list) else given!r}."
        ) from None


def _handler_options(given: Mapping[str, Any]) -> dict[str, Any]:
    names = {"-rtpo": "replace_to_pseudo_operators", "-snms": "switch_nms_version"}
    names |= {"-tb": "tflite_backend"} if given.get("--converter") == "onnx2tf" else {}
    options = {name: given[flag] for flag, name in names.items() if flag in given}
    for flag in (flag for flag in FLAGS if flag.fate is Fate.PASSED and flag.short in given):
        if flag.values and not given[flag.short].isdecimal():
            raise BadInputError(f"{flag.short} takes a whole number, not {given[flag.short]!r}.")
        options[flag.long.removeprefix("--")] = int(given[flag.short]) if flag.values else True
    if path := given.get("-prf"):
        try:
            entries = json.loads(Path(path).read_bytes())["operations"]
            for entry in entries:
                if not isinstance(entry["op_name"], str) or entry["param_target"] not in _PARAMETER_TARGETS:
                    raise ValueError(f"op_name must be text, and param_target one of {', '.join(_PARAMETER_TARGETS)}")
            options["replacement_parameters"] = entries
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise BadInputError(
                f"-prf {path} cannot be read ({type(error).__name__}: {brief(error)}). "
                'It must be JSON of the form {"operations": [{"op_name": ..., "param_target": ...}]}.'
            ) from None
    return options
