"""What an integer on a freed axis may mean: a constant, a distance from the end, or a fraction of the length."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.expr import Dim
from .ambiguities import Assumed, Resolver, by_text

# Below this size, 1 and 2 are fractions of every length.
_SMALLEST_FRACTION = 2
_FRACTIONS = ((1, 2), (1, 3), (1, 4), (2, 3), (3, 4), (1, 5), (1, 8), (1, 10))


def fractions_of(length: Dim, size: int, count: int, resolver: Resolver) -> list[Dim]:
    """The usual fractions of a length that were `count` at `size`. A search tries the rounded ones too."""
    if count < _SMALLEST_FRACTION:
        return []
    likely, unlikely = list[Dim](), list[Dim]()
    for parts, whole in _FRACTIONS:
        for rounding in (0, whole - 1):
            if (size * parts + rounding) // whole == count:
                is_likely = whole == 2 or (size * parts % whole == 0 and not rounding)
                (likely if is_likely else unlikely).append((length * parts + rounding) // whole)
    if (size - 1) // 2 == count:
        likely.append((length - 1) // 2)  # a median's place
    return likely + unlikely if resolver.is_searching else likely


def is_half(size: int, count: int) -> bool:
    return count >= _SMALLEST_FRACTION and count in (size // 2, ex.ceil_div(size, 2))


def resolve_position(resolver: Resolver, node: gs.Node, frozen: str, length: Dim, size: int, position: int) -> Dim:
    """What an index or a bound is at other lengths. A negative one counts from the end."""
    if position < 0:
        return -resolve_count(resolver, node, frozen, length, size, -position, sign=-1)
    # The first two positions are class and distillation tokens far more often than "length - 12".
    if position == 0 or (position == 1 and size > 2):
        return position
    halves = [length // 2] if position == size // 2 else []
    candidates = [position, length - (size - position), *halves, *fractions_of(length, size, position, resolver)]
    return resolver.choose(node, frozen, by_text(candidates))


def resolve_count(
    resolver: Resolver, node: gs.Node, frozen: str, length: Dim, size: int, count: int, sign: int = 1
) -> Dim:
    """What a number of positions is at other lengths. It is assumed constant unless it is about half or all."""
    if count <= 1 and count != size:
        return count
    is_nearly_all = count == size or (size > 3 and abs(count - size) == 1)
    moving = [length - (size - count)]
    fractions = fractions_of(length, size, count, resolver)
    candidates = [count, *moving, *fractions] if is_nearly_all else [count, *fractions, *moving]
    assumed = None if is_nearly_all or is_half(size, count) else Assumed.SIZE
    return resolver.choose(node, frozen, {str(candidate * sign): candidate for candidate in candidates}, assumed)
