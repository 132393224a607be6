"""A Keras 2 model in one file. Only onnx2tf writes them."""

from __future__ import annotations

from ...system.deferred import Deferred
from ..record import Format, Usage, file_ending
from ..saved_model import CAPABILITIES

_USAGE = """import tensorflow as tf
import tf_keras

model = tf_keras.models.load_model($path, compile=False)
inputs = {
$inputs
}
outputs = model(inputs)
"""

FORMAT = Format(
    name="keras",
    position=85,
    description="an .h5 or .keras file",
    writers=[],
    runners={"tf_keras": Deferred("formats.keras.runner:KerasRunner")},
    detect=lambda path: file_ending(".h5")(path) or file_ending(".keras")(path),
    usage=Usage("python", _USAGE, '$name: tf.ones($shape, "$dtype"),'),
    capabilities=CAPABILITIES,
    runs_in_tensorflow=True,
    onnx2tf_writes_it=True,
)
