"""A TensorFlow 1 GraphDef with the weights inside, for -otfv1pb."""

from __future__ import annotations

from ..job import Artifact, Job
from ..tracing import trace
from . import CAPABILITIES


def write(job: Job) -> list[Artifact]:
    path = job.folder / f"{job.stem}_float32.pb"
    traced = trace(job, CAPABILITIES, inline_weights=True)
    graph = next(iter(traced.outputs.values())).graph.as_graph_def()
    path.write_bytes(graph.SerializeToString())
    return [Artifact("frozen_graph", path, (path,))]
