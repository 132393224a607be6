"""The two ways to TensorFlow: this package's own lowering, and unmodified onnx2tf on a model rewritten for it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import onnx_graphsurgeon as gs

from ..analysis.shapes.analysis import analyse
from ..errors import ConversionError, InternalError, ShapefixError
from ..formats.obstacles import find_obstacles, require_no_obstacle
from ..formats.record import Format, Writer
from ..ir.model import Model, all_nodes
from ..ir.operators import Trait, has, operator_of
from ..lowering.support import handled_ops, require_support
from ..onnx_io.exporter import clone
from ..options import Options
from ..results import Obstacle
from ..system.deferred import Deferred
from . import onnx2tf_route as route
from .rewritten import rewrite

Requested = Sequence[tuple[Format, Writer]]


class Builtin:
    """Each format's own writers. `in_tensorflow` run in the worker, and `in_process` after them."""

    def __init__(self, options: Options, requested: Requested) -> None:
        self.options, self.requested = options, requested
        self.in_tensorflow = [writer.function for format, writer in requested if format.capabilities is not None]
        self.in_process = [writer.function for format, writer in requested if format.capabilities is None]

    def exact_writer(self, format: Format) -> Deferred:
        return format.write_exactly

    def require_convertible(self, fixed: Model, obstacles: Sequence[Obstacle] = ()) -> None:
        if self.in_tensorflow:
            require_no_obstacle(obstacles, list(dict.fromkeys(format.name for format, _ in self.requested)), fixed)
            require_support(fixed)

    def onnx2tf_arguments(self, fixed: Model) -> list[str]:
        return []

    def alternative(self, fixed: Model, was_refused: bool = False) -> str:
        """Name the other converter, unless something is known to stand in its way.

        A form that this package refuses is one for which it found nothing that works, in onnx2tf's handlers either.
        """
        if was_refused or not self.in_tensorflow:
            return ""
        try:
            Onnx2tf(self.options, self.requested).require_convertible(fixed)
            rewrite(model := clone(fixed), for_litert="tflite" in self.options.to)
        except ShapefixError:
            return ""
        is_possible = all(map(_has_another_way, all_nodes(model.graph)))
        return "The other converter might take it: --converter onnx2tf" if is_possible else ""

    def with_alternative(self, message: str, fixed: Model, was_refused: bool = False) -> str:
        return f"{message}\n{other}" if (other := self.alternative(fixed, was_refused)) else message

    @contextlib.contextmanager
    def suggesting_alternative(self, fixed: Model) -> Iterator[None]:
        try:
            yield
        except InternalError as error:  # it ends its own sentence
            raise InternalError(". ".join(filter(None, [error.args[0], self.alternative(fixed)]))) from error
        except ConversionError as error:
            raise ConversionError(self.with_alternative(str(error), fixed, was_refused=True)) from error


class Onnx2tf(Builtin):
    """One call of onnx2tf makes every format that goes through TensorFlow."""

    def __init__(self, options: Options, requested: Requested) -> None:
        super().__init__(options, requested)
        route.require_possible(options, requested)
        self.in_tensorflow = [Deferred("converters.onnx2tf_writer:write")] if self.in_tensorflow else []

    def exact_writer(self, format: Format) -> Deferred:
        if format.name == "tflite":
            return Deferred("converters.onnx2tf_writer:write_tflite")
        return Deferred("converters.onnx2tf_writer:write_saved_model") if format.capabilities else format.write_exactly

    def require_convertible(self, fixed: Model, obstacles: Sequence[Obstacle] = ()) -> None:
        require_support(fixed)
        route.require_interface(fixed)

    def alternative(self, fixed: Model, was_refused: bool = False) -> str:
        try:
            route.require_no_keywords(self.options)
            Builtin(self.options, self.requested).require_convertible(fixed, find_obstacles(analyse(fixed), {}))
        except ShapefixError:
            return ""
        return "The default converter might take it: --converter builtin"


class ForOnnx2tf(Onnx2tf):
    """`fix --for`: the user is to run onnx2tf."""

    def __init__(self, options: Options, requested: Requested) -> None:
        super().__init__(options, requested)
        self.in_process = [Deferred("converters.rewritten:write")]

    def onnx2tf_arguments(self, fixed: Model) -> list[str]:
        return route.arguments(fixed)

    def alternative(self, fixed: Model, was_refused: bool = False) -> str:
        return ""  # `fix` has no --converter


def _has_another_way(node: gs.Node) -> bool:
    """Whether onnx2tf has a handler for the node, and the default converter has not run that very handler."""
    return node.op in handled_ops() and (operator_of(node).is_lowered or has(node, Trait.UNARY))


def converter_for(options: Options, requested: Requested) -> Builtin:
    if options.for_converter:
        return ForOnnx2tf(options, requested)
    if options.converter == "onnx2tf":
        return Onnx2tf(options, requested)
    route.require_no_keywords(options)
    return Builtin(options, requested)
