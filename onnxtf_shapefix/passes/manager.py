"""The contract of a pass, and the manager that runs passes on a model."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass

from ..analysis.shapes.analysis import Analysis, analyse
from ..errors import InternalError, ShapefixError, brief
from ..ir.model import Model
from ..results import Change

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pass:
    """A rewrite of `analysis.model` in place. `run` returns what it changed, and what it declined to change.

    It may leave unused nodes behind. A pass that returns no change must have made none, unless it `keeps_analysis`:
    each tensor that is left then has the shape and value that the analysis gives for it.
    """

    name: str
    run: Callable[[Analysis], list[Change]]
    keeps_analysis: bool = False


class PassManager:
    """Runs passes, removes the nodes that they leave unused, and analyses again only when a pass needs it."""

    def __init__(self, model: Model, analysis: Analysis | None = None) -> None:
        self.model, self._analysis = model, analysis
        self.changes: list[Change] = []

    @property
    def analysis(self) -> Analysis:
        if self._analysis is None:
            self._analysis = analyse(self.model)
        return self._analysis

    def invalidate(self) -> None:
        """Forget the analysis, after an edit that no pass reported."""
        self._analysis = None

    def run(self, *passes: Pass) -> bool:
        """Run each pass once, in order. Return whether any reported a change."""
        return any([self._run(step) for step in passes])  # noqa: C419  (every pass must run)

    def repeat(self, *passes: Pass) -> None:
        """Run passes until none changes anything. After a change the first is tried again."""
        while any(self._run(step) for step in passes):
            pass

    def _run(self, step: Pass) -> bool:
        analysis = self.analysis
        try:
            found = step.run(analysis)
            changed = any(not change.declined for change in found)
            if changed or step.keeps_analysis:
                self.model.graph.cleanup()
        except (ShapefixError, MemoryError, OSError):
            raise
        except Exception as error:
            raise InternalError(f"the pass {step.name!r} crashed ({type(error).__name__}: {brief(error)})") from error
        _log.debug("pass %r reported %d changes", step.name, len(found))
        self.changes += found
        if changed and not step.keeps_analysis:
            self.invalidate()
        return changed
