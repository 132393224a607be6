"""A static folder on LiteRT's GPU accelerator, behind the ONNX model's own interface."""

from __future__ import annotations

from pathlib import Path

from ...options import Options
from ...runtime.accelerator import AcceleratedFile, Placement
from .runner import StaticRunner


class GpuRunner(StaticRunner):
    """Computes in the precision that `options.gpu` names."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.in_float32 = options.gpu == "float32"
        super().__init__(folder, options)

    def open_file(self, path: Path) -> AcceleratedFile:
        self.accelerated = AcceleratedFile(path, self.in_float32)
        return self.accelerated

    def placement(self) -> Placement:
        return self.accelerated.placement
