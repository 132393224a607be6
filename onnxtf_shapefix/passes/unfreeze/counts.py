"""What an integer on a freed axis may mean: a constant, a distance from the end, or a share of the length."""

from __future__ import annotations

import onnx_graphsurgeon as gs

from ...analysis.shapes import expr as ex
from ...analysis.shapes.expr import Dim
from .choices import Choices, by_text

# Below this size, 1 and 2 are shares of every length.
_LEAST_SHARE = 2
_SHARES = ((1, 2), (1, 3), (1, 4), (2, 3), (3, 4), (1, 5), (1, 8), (1, 10))


def shares(length: Dim, size: int, count: int, choices: Choices) -> list[Dim]:
    """The usual fractions of a length that were `count` at `size`. A search tries the rounded ones too."""
    if count < _LEAST_SHARE:
        return []
    likely, unlikely = list[Dim](), list[Dim]()
    for parts, whole in _SHARES:
        for rounding in (0, whole - 1):
            if (size * parts + rounding) // whole == count:
                is_likely = whole == 2 or (size * parts % whole == 0 and not rounding)
                (likely if is_likely else unlikely).append((length * parts + rounding) // whole)
    if (size - 1) // 2 == count:
        likely.append((length - 1) // 2)  # a median's place
    return likely + unlikely if choices.is_searching else likely


def is_half(size: int, count: int) -> bool:
    return count >= _LEAST_SHARE and count in (size // 2, ex.ceil_div(size, 2))


def read_position(choices: Choices, node: gs.Node, frozen: str, length: Dim, size: int, position: int) -> Dim:
    """An index or a bound. A negative one counts from the end."""
    if position < 0:
        return -read_count(choices, node, frozen, length, size, -position, sign=-1)
    # The first two positions are class and distillation tokens far more often than "length - 12".
    if position == 0 or (position == 1 and size > 2):
        return position
    halves = [length // 2] if position == size // 2 else []
    readings = [position, length - (size - position), *halves, *shares(length, size, position, choices)]
    return choices.ask(node, frozen, by_text(readings))


def read_count(choices: Choices, node: gs.Node, frozen: str, length: Dim, size: int, count: int, sign: int = 1) -> Dim:
    """How many positions something covers. It is taken as a constant unless it is about half or all of them."""
    if count <= 1 and count != size:
        return count
    is_nearly_all = count == size or (size > 3 and abs(count - size) == 1)
    moving = [length - (size - count)]
    fractions = shares(length, size, count, choices)
    readings = [count, *moving, *fractions] if is_nearly_all else [count, *fractions, *moving]
    kind = "" if is_nearly_all or is_half(size, count) else "size"
    return choices.ask(node, frozen, {str(reading * sign): reading for reading in readings}, kind)
