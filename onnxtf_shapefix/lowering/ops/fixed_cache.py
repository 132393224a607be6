"""The operators that the fixed-shape passes make."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from ...analysis.shapes.rules.fixed_cache import OWN_DOMAIN
from ..op import Op, lowers


@lowers("WriteSlice", domain=OWN_DOMAIN)
def write_slice(op: Op) -> Any:
    """The one TensorFlow operation that becomes LiteRT's DYNAMIC_UPDATE_SLICE."""
    return xla.dynamic_update_slice(*op.inputs())


@lowers("Lookup", domain=OWN_DOMAIN)
def lookup(op: Op) -> Any:
    return tf.gather(*op.inputs())
