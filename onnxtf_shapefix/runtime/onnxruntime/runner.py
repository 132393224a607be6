"""onnxruntime, for the original model and for the fixed one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from ...options import Options
from ...system.resources import usable_cpus
from ..runner import Interface, Port, Tensors
from .corrections import corrected

_DTYPES = {"float": "float32", "double": "float64"}


class OnnxRunner:
    def __init__(self, path: Path, options: Options) -> None:
        settings = _settings()
        # Its fusions change results, most of all in quantised models.
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        settings.enable_mem_pattern = False
        settings.enable_mem_reuse = False  # it goes by the shapes that the file declares, which may be wrong
        settings.add_session_config_entry("session.disable_prepacking", "1")
        path, notes = corrected(path)
        self.session = onnxruntime.InferenceSession(str(path), settings, providers=["CPUExecutionProvider"])
        self.interface = Interface(_ports(self.session.get_inputs()), _ports(self.session.get_outputs()), notes=notes)

    def run(self, feed: Tensors) -> Tensors:
        names = list(self.interface.outputs)
        return dict(zip(names, map(np.asarray, self.session.run(names, feed)), strict=True))


class OptimisingRunner(OnnxRunner):
    """As users run it: the file as it is, with the default optimisations."""

    def __init__(self, path: Path, options: Options) -> None:
        self.session = onnxruntime.InferenceSession(str(path), _settings(), providers=["CPUExecutionProvider"])
        self.interface = Interface(_ports(self.session.get_inputs()), _ports(self.session.get_outputs()))


def _settings() -> Any:
    """Return quiet settings whose threads do not spin, as they would take the processor from the artifact's runtime."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = usable_cpus()
    settings.log_severity_level = 4
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return settings


def _ports(arguments: list[Any]) -> dict[str, Port]:
    return {
        a.name: Port(_DTYPES.get(a.type[7:-1], a.type[7:-1]), tuple(d if isinstance(d, int) else None for d in a.shape))
        for a in arguments
    }
