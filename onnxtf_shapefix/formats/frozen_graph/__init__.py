"""A TensorFlow 1 GraphDef with the weights inside."""

from __future__ import annotations

from ...system.deferred import Deferred
from ..record import Format, Writer, file_ending
from ..saved_model import CAPABILITIES

FORMAT = Format(
    name="frozen_graph",
    position=80,
    description="a frozen .pb graph",
    writers=[Writer(Deferred("formats.frozen_graph.writer:write"), "frozen_graph", through_protobuf=True)],
    runners={"TensorFlow": Deferred("formats.frozen_graph.runner:FrozenGraphRunner")},
    detect=lambda path: None if path.name == "fingerprint.pb" else file_ending(".pb")(path),  # a SavedModel's
    capabilities=CAPABILITIES,
    runs_in_tensorflow=True,
    onnx2tf_writes_it=True,
)
