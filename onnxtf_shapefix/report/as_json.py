"""Results as JSON. docs/formats.md describes the fields."""

from __future__ import annotations

import json
import math
from dataclasses import asdict
from typing import Any

from ..results import Inspection, Report


def to_json(result: Inspection | Report) -> str:
    data = asdict(result)
    head = {"version": data.pop("version")}
    if isinstance(result, Report):
        head |= {"verdict": result.verdict, "assumptions": data["inspection"].pop("assumptions")}
    return json.dumps(_finite(head | data), indent=1)


def _finite(value: Any) -> Any:
    """JSON has no NaN or Infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
