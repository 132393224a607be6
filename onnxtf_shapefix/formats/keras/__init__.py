"""A Keras 2 model in one file. Only onnx2tf writes them."""

from __future__ import annotations

from ...system.deferred import Deferred
from ..record import Format, file_ending
from ..saved_model import CAPABILITIES

FORMAT = Format(
    name="keras",
    position=85,
    description="an .h5 or .keras file",
    writers=[],
    runners={"tf_keras": Deferred("formats.keras.runner:Runner")},
    detect=lambda path: file_ending(".h5")(path) or file_ending(".keras")(path),
    capabilities=CAPABILITIES,
    runs_in_tensorflow=True,
)
