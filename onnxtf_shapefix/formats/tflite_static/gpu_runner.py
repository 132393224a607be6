"""A static folder on LiteRT's GPU accelerator, behind the ONNX model's own interface."""

from __future__ import annotations

import tempfile
from pathlib import Path

from ...options import Options
from ...runtime.accelerator import AcceleratedFile, Placement
from ...tflite.flatbuffer import read_with_shared_scales
from ...tflite.runtime_bmm import replace_composites
from .runner import StaticRunner


class GpuRunner(StaticRunner):
    """Computes in the precision that `options.gpu` names."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.in_float32 = options.gpu == "float32"
        super().__init__(folder, options)

    def open_file(self, path: Path) -> AcceleratedFile:
        # The accelerator of ai-edge-litert 2.4.1 dies on any composite. LiteRT-LM's own does not.
        if replace_composites(lite := read_with_shared_scales(path)):
            self._scratch = tempfile.TemporaryDirectory()
            lite.write(path := Path(self._scratch.name, path.name))
        self.accelerated = AcceleratedFile(path, self.in_float32)
        return self.accelerated

    def placement(self) -> Placement:
        return self.accelerated.placement
