"""Sizes that an export leaves open and its configs state, such as the 1,500 frames of Whisper's encoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..generation.settings import ConfigFiles
from ..ir.model import Model

ENCODER_STATES = "encoder_hidden_states"
_ENCODER_MASK = "encoder_attention_mask"
Shapes = dict[str, list[int]]  # by input, as -ois takes them: -1 leaves an axis as it is


def sizes_from_configs(model: Model, path: Path) -> Shapes:
    """For the inputs that transformers gives one size, and no mask with which they could be padded."""
    files = ConfigFiles(path.parent)
    config, preprocessor = (_as_dict(files.json(name)) for name in ("config.json", "preprocessor_config.json"))
    vision = config | _as_dict(config.get("vision_config")) | _as_dict(config.get("encoder"))
    stated = {"pixel_values": [vision.get("num_channels", 3), *_image_size(vision, preprocessor)]}
    if frames := preprocessor.get("nb_max_frames"):
        stated["input_features"] = [preprocessor.get("feature_size"), frames]
        stated[ENCODER_STATES] = [config.get("max_source_positions"), None]
    return open_axes(model, stated)


def open_axes(model: Model, stated: Mapping[str, Sequence[Any]]) -> Shapes:
    """Of these sizes, for the axes after the batch, those that the model leaves open."""
    declared = {tensor.name: tensor.shape or () for tensor in model.graph.inputs}
    shapes = {}
    for name, sizes in stated.items():
        if len(declared.get(name, ())) == 1 + len(sizes) and not (name == ENCODER_STATES and _ENCODER_MASK in declared):
            pairs = zip(declared[name][1:], sizes, strict=True)
            shapes[name] = [
                -1,
                *(new if isinstance(new, int) and not isinstance(old, int) else -1 for old, new in pairs),
            ]
    return {name: shape for name, shape in shapes.items() if max(shape) > 0}


def _image_size(config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> list[Any]:
    """The height and the width, unless images keep their aspect ratio."""
    is_cropped = preprocessor.get("do_center_crop", "crop_size" in preprocessor)
    size = preprocessor.get("crop_size" if is_cropped else "size", config.get("image_size"))
    return [size.get("height"), size.get("width")] if isinstance(size, dict) else [size, size]


def _as_dict(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
