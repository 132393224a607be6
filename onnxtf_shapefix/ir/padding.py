"""Which sizes a model without a cache may be padded along, and with what."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Padding:
    """The default allows nothing, so that only a signature's own sizes are taken. Names are the ONNX model's."""

    batch: str | None = None  # the dim whose rows may be run one by one
    dims: tuple[str, ...] = ()  # the dims that may be padded
    values: Mapping[str, float] = field(default_factory=dict)  # what each input is padded with
    # Conditions on a row that is to be padded: a value that every element of a mask must have, and the least and the
    # greatest value that hide a token, of which not all along the last axis may be.
    required: Mapping[str, int] = field(default_factory=dict)
    hiding: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)  # for each dim that is not allowed, why
