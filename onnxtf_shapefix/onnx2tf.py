"""`convert` under onnx2tf's keyword names, so that `from onnx2tf import convert` is the one line to change."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .cli.arguments import options_from
from .cli.onnx2tf_flags import FLAGS, Flag
from .cli.parser import parse
from .errors import BadInputError
from .options import DECLARATIONS, PathLike

if TYPE_CHECKING:
    import onnx

    from .results import Report

__all__ = ["convert"]

_BY_KEYWORD = {flag.long.removeprefix("--"): flag for flag in FLAGS}
# Those of onnx2tf's defaults that are not empty. A caller that spells one out asks for nothing.
_DEFAULTS = {
    "eval_num_samples": 10, "tflite_split_max_bytes": 1073741824, "tflite_split_target_bytes": 1060000000,
    "quant_norm_mean": "[[[[0.485, 0.456, 0.406]]]]", "quant_norm_std": "[[[[0.229, 0.224, 0.225]]]]",
    "number_of_dimensions_after_flextranspose_compression": 6, "fused_argmax_scale_ratio": 0.5, "mvn_epsilon": 1e-10,
    "number_of_dimensions_after_flexstridedslice_compression": 5, "onnxruntime_output_memmap": True,
    "check_onnx_tf_outputs_sample_data_normalization": "norm", "tf_input_cache": None,
}  # fmt: skip


def convert(
    input_onnx_file_path: PathLike | None = "",
    *,
    onnx_graph: onnx.ModelProto | None = None,
    output_folder_path: PathLike | None = "saved_model",
    **keywords: Any,
) -> Report:
    """Each keyword has the fate of its flag. This package's own options, such as `converter`, may be given too.

    Unlike onnx2tf's, it returns the report and not a Keras model, raises where that would exit, never changes
    its input, and keeps ONNX's axis order unless `channels_last=True`.
    """
    from . import api

    if bool(input_onnx_file_path) == (onnx_graph is not None) and not keywords.get("input_tflite_file_path"):
        raise BadInputError("give one of input_onnx_file_path and onnx_graph.")
    own = {name: keywords.pop(name) for name in list(keywords) if name in DECLARATIONS and name not in _BY_KEYWORD}
    given = vars(parse(["-i", "", *_arguments(keywords)]))
    options, folder = options_from(given) | own, output_folder_path or "saved_model"
    if onnx_graph is None:
        return api.convert(input_onnx_file_path or "", folder, **options)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        path.write_bytes(onnx_graph.SerializeToString())
        return api.convert(path, folder, **options)


def _arguments(keywords: dict[str, Any]) -> Iterator[str]:
    for name, value in keywords.items():
        if name in _DEFAULTS and value == _DEFAULTS[name]:
            continue
        if name not in _BY_KEYWORD or name == "version":
            raise BadInputError(f"the keyword {name!r} is not supported. docs/onnx2tf-flags.md lists those that are.")
        if value:
            yield from _words(_BY_KEYWORD[name], value)


def _words(flag: Flag, value: Any) -> list[str]:
    if not flag.values:
        return [flag.short]
    if flag.short == "-cind":
        return [word for entry in value for word in (flag.short, *map(_text, entry))]
    return [flag.short, *map(_text, value if isinstance(value, list | tuple) else [value])]


def _text(value: Any) -> str:
    return str(value.tolist() if hasattr(value, "tolist") else value)
