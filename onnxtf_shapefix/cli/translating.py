"""From parsed arguments to the options of the package's functions."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ..errors import BadInputError, brief
from .onnx2tf_flags import FLAGS, HARMLESS_VALUES

_Value = TypeVar("_Value")
_PARAMETER_TARGETS = ("inputs", "outputs", "attributes", "op")
# argument: option, where the value passes unchanged
_DIRECT = {
    **{name: name for name in "to dynamic channels_last tfjs_weights last_token_logits generate rtol atol".split()},
    **{name: name for name in "min_agreement browser html seed timeout".split()},
    "feed": "feeds", "-b": "batch_size", "-inimc": "cut_inputs", "-onimc": "cut_outputs", "-cind": "calibration",
    "-otfv1pb": "frozen_graph", "-odrqt": "dynamic_range_quant", "-oiqt": "integer_quant", "-cotof": "every_node",
}  # fmt: skip


def options_from(given: Mapping[str, Any]) -> dict[str, Any]:
    refused = [
        f for f in FLAGS if f.fate == "refused" and f.short in given and given[f.short] != HARMLESS_VALUES.get(f.short)
    ]
    if refused:
        raise BadInputError("\n".join(f"{flag.short} ({flag.long}) is not supported: {flag.note}." for flag in refused))
    if given.get("no_validate") and (
        checks := [name for name in ("-coto", "-cotof", "-ewo", "generate", "lengths") if name in given]
    ):
        raise BadInputError(
            f"--no-validate contradicts {'--' * checks[0][0].isalpha()}{checks[0]}. Leave one of them out."
        )
    if any(len(entry) not in (2, 4) for entry in given.get("-cind", ())):
        raise BadInputError("-cind takes INPUT FILE.npy, or INPUT FILE.npy MEAN STD.")
    options = {option: given[name] for name, option in _DIRECT.items() if name in given}
    options |= {
        "validate": not given.get("no_validate"),
        "verbose": given.get("-v") == "debug",
        "keep_layout": [name for flag in ("-k", "-kt", "-kat") for name in given.get(flag, ())],
        "readings": _pairs("--reading", "NODE=N", given.get("reading", ()), "=", int),
        "traced": _pairs("--traced", "DIM=SIZE", given.get("traced", ()), "=", int),
        "dims": _pairs("--dim", "NAME=2,5", given.get("dim", ()), "=", _integers),
        "input_shapes": _pairs("-ois", "NAME:1,3,224,224", given.get("-ois", ()), ":", _integers),
        "shape_hints": _pairs("-sh", "NAME:1,3,224,224", given.get("-sh", ()), ":", _integers),
        "value_hints": _pairs("-vh", "NAME:VALUE", given.get("-vh", ()), ":", float),
        "handler_options": _handler_options(given),
    }
    if "lengths" in given:
        options["lengths"] = _read("--lengths", "1,7,64", given["lengths"], _integers)
    for flag, option in (("-ert", "rtol"), ("-cotor", "rtol"), ("-eat", "atol"), ("-cotoa", "atol")):
        if flag in given:
            options[option] = _read(flag, "a number", given[flag], float)
    if given.get("-fdosm") and "to" in options:
        options["to"] += ",saved_model"
    return options


def _integers(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def _read(flag: str, form: str, text: str, convert: Callable[[str], _Value]) -> _Value:
    try:
        return convert(text)
    except ValueError:
        raise BadInputError(f"{flag} takes {form}, not {text!r}.") from None


def _pairs(
    flag: str, form: str, items: Sequence[str], separator: str, convert: Callable[[str], _Value]
) -> dict[str, _Value]:
    def pair(text: str) -> tuple[str, _Value]:
        name, value = text.rsplit(separator, 1)  # a name may hold the separator
        return name, convert(value)

    return dict(_read(flag, form, item, pair) for item in items)


def _handler_options(given: Mapping[str, Any]) -> dict[str, Any]:
    names = {"-rtpo": "replace_to_pseudo_operators", "-snms": "switch_nms_version"}
    options = {name: given[flag] for flag, name in names.items() if flag in given}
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
