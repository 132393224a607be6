"""TensorFlow's SavedModel."""

from __future__ import annotations

from pathlib import Path

from ...ir.capabilities import Can
from ...system.deferred import Deferred
from ..record import Format, Usage, Writer, folder_holding
from .paths import has_wildcards

CAPABILITIES = ~(Can.GELU | Can.PACK_WEIGHTS | Can.ONE_COLUMN_CONVOLUTIONS)

_USAGE = """import tensorflow as tf

$before_path$path$after_path
inputs = {
$inputs
}
outputs = model.signatures["serving_default"](**inputs)
"""


def _loading(folder: Path) -> dict[str, str]:
    if not has_wildcards(folder):
        return {"before_path": "model = tf.saved_model.load(", "after_path": ")"}
    return {
        "before_path": "import contextlib\n\nwith contextlib.chdir(",
        "after_path": '):  # TensorFlow would take this path for a pattern\n    model = tf.saved_model.load(".")',
    }


FORMAT = Format(
    name="saved_model",
    position=10,
    description="a SavedModel folder",
    writers=[Writer(Deferred("formats.saved_model.writer:write"))],
    runners={"TensorFlow": Deferred("formats.saved_model.runner:SavedModelRunner")},
    detect=folder_holding("saved_model.pb"),
    usage=Usage("python", _USAGE, '$keyword: tf.ones($shape, "$dtype"),', fill=_loading),
    capabilities=CAPABILITIES,
    runs_in_tensorflow=True,
    files=("saved_model.pb", "fingerprint.pb", "variables/variables.index", "variables/variables.data-*-of-*"),
    onnx2tf_writes_it=True,
)
