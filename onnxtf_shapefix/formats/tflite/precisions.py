"""Which widths a run writes, and the form of the model that each is made from."""

from __future__ import annotations

from dataclasses import replace

from ...onnx_io.exporter import pack, unpack
from ...passes.activation_rounding import drop_activation_rounding
from ...passes.integer_weights import expose_integer_weights, own_width
from ..job import Job

INTEGER_BITS = {"int8": 8, "int4": 4}


def quantised_width(job: Job) -> str | None:
    """The model's own, if it is quantised already."""
    return own_width(unpack(job.model))


def requested_widths(job: Job) -> list[str]:
    return list(dict.fromkeys(job.options.weights or filter(None, ["float32", "float16", quantised_width(job)])))


def job_for_width(job: Job, width: str) -> Job:
    """What to trace for that width. It is the very same job, unless a quantised model goes to integer kernels."""
    if width not in INTEGER_BITS:
        return job
    model = unpack(job.model)
    if not drop_activation_rounding(model) and not own_width(model):
        return job
    expose_integer_weights(model)
    return replace(job, model=pack(model))
