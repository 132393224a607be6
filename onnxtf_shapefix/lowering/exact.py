"""Float arithmetic whose last bit matters, because a discontinuous operator such as Floor or a comparison follows.

    the model says    Ceil(x / 60)
    an optimiser      Ceil(x * 0.016666668)    4 at x = 180
    written here      Ceil(x / min(max(x, 60), 60))

TensorFlow and LiteRT's converter replace a division by a product, and merge neighbouring constants.
They leave alone an operand that they cannot see to be constant.
"""

from __future__ import annotations

from typing import Any

import onnx_graphsurgeon as gs
import tensorflow as tf

from ..ir.model import is_float, numpy_type
from ..ir.operators import Trait, has
from . import portable
from .op import Op
from .target import Target

_DISCONTINUOUS = {"Ceil", "Floor", "Mod", "Range", "Round", "Sign"}
# These round alike in every runtime, so an exact operand gives an exact result.
_KEEP_EXACT = set(
    """Abs Add Clip Concat CumSum Div Gather GatherElements GatherND Max Min Mul Neg Pow Reciprocal ReduceMax ReduceMean
    ReduceMin ReduceSum Relu Split Sqrt Sub Sum Where""".split()
)
_SEARCHED_NODES = 64  # for each node asked about, which keeps the lowering linear in the size of the graph


def is_needed(op: Op) -> bool:
    """Once activations are rounded to 8 bits, there is no last bit to save."""
    return not op.target.is_quantised and _feeds_discontinuity(op.node)


def _feeds_discontinuity(node: gs.Node) -> bool:
    pending, seen = [node], {id(node)}
    while pending and len(seen) < _SEARCHED_NODES:
        for consumer in (consumer for tensor in pending.pop(0).outputs for consumer in tensor.outputs):
            if _is_discontinuous(consumer):
                return True
            if id(consumer) not in seen and (consumer.op in _KEEP_EXACT or has(consumer, Trait.REARRANGES)):
                seen.add(id(consumer))
                pending.append(consumer)
    return False


def _is_discontinuous(node: gs.Node) -> bool:
    if node.op == "Cast":
        return not is_float(numpy_type(node.attrs["to"]))
    return node.op in _DISCONTINUOUS or has(node, Trait.COMPARES)


def opaque(constant: Any, beside: tf.Tensor) -> tf.Tensor:
    """The constant, broadcast against `beside`, and seeming to depend on it."""
    return tf.minimum(tf.maximum(beside, constant), constant)


def quotient(dividend: tf.Tensor, divisor: Any) -> tf.Tensor:
    return tf.realdiv(dividend, opaque(divisor, dividend))


def square_root(target: Target, x: tf.Tensor) -> tf.Tensor:
    """XNNPACK's is an approximation, which misses the root of a perfect square by a bit."""
    root = tf.sqrt(x)
    whole = tf.round(root)
    return portable.select(target, portable.elementwise(target, tf.equal, whole * whole, x), whole, root)
