"""Limit each freed dim to the sizes that evidence covers, since the file cannot show what its source did at others.

    expected outputs in --feed                     up to the largest size among them
    the original, on a padded input                up to the traced size
    the original, on a batch's rows in turn        any batch size

An export that declares the dim dynamic, and froze it only in shape operands, needs no evidence.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_graphsurgeon as gs

from ..analysis.dataflow import Flow, keeps_values
from ..analysis.roles import find_roles
from ..analysis.shapes import expr as ex
from ..analysis.shapes.analysis import Analysis
from ..errors import WorkerError
from ..onnx_io.feed_files import FeedFile
from ..options import Options
from ..passes.unfreeze.ambiguities import Assumed
from ..passes.unfreeze.assumptions import listed
from ..passes.unfreeze.repair import Repair
from ..passes.unfreeze.size_limits import add_size_limits
from ..validation.metrics import FLOAT16, FLOAT32, compare
from ..validation.probes.feeds import read_feed, sizes_of
from ..validation.probes.plan import Probe, Scenario, check_requests, scenarios
from ..validation.probes.sizes import Choice
from ..validation.reference.expectations import computes_in_float16
from ..validation.reference.oracle import NoOracleError, Oracle, Subject
from ..validation.reference.reference_outputs import ReferenceRunner
from ..validation.reference.repair_evidence import padded_evidence, row_evidence

_NAMES_SHOWN = 3
_COPYING = {"Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Concat"}


@dataclass(frozen=True)
class Evidence:
    source: str
    limit: int | None  # the largest size that it covers, or None for every size


def limit_to_evidence(subject: Subject, analysis: Analysis, repair: Repair, options: Options) -> Analysis:
    """Add the bounds to the repaired model, and return its new analysis. Without evidence, set `repair.unverified`."""
    if options.assume or repair.problem or repair.undecided or not repair.dims_needing_evidence:
        return analysis
    limited = _limit(subject, analysis, repair, options)
    if repair.unverified and not options.validate:
        repair.notes.append(f"it may be wrong: {repair.unverified.splitlines()[0]}")
    return limited


def _limit(subject: Subject, analysis: Analysis, repair: Repair, options: Options) -> Analysis:
    check_requests(analysis, options)
    files = [file for path in options.feeds if (file := read_feed(Path(path), analysis)).answers]
    given = [sizes_of(analysis, {name: values.shape for name, values in file.inputs.items()}) for file in files]
    if problem := _why_feeds_fall_short(files, analysis, repair) or _why_padding_hides(files, given, analysis):
        repair.unverified = problem
        return analysis
    dims = repair.dims_needing_evidence
    dependent = analysis.dependent_dims()
    with tempfile.TemporaryDirectory() as scratch:
        # The probes' options stay out, so that --seed or --lengths cannot change what is written.
        plain = Options(timeout=options.timeout, value_hints=options.value_hints)
        with contextlib.closing(Oracle(subject, Path(scratch), plain)) as oracle:
            finder = _Finder(analysis, repair, oracle)
            found = {dim: finder.evidence_for(dim, given) for dim in dims if dim not in dependent}
    if missing := [dim for dim, evidence in found.items() if evidence is None]:
        repair.unverified = _how_to_record(analysis, {dim: repair.traced[dim] for dim in missing})
        return analysis
    limits = {dim: evidence.limit for dim, evidence in found.items() if evidence and evidence.limit is not None}
    # A total such as `past + seq` is covered only as far as one input reached.
    totals = {dim: max(sizes[dim] for sizes in [repair.traced, *given]) for dim in dims if dim in dependent}
    limited = add_size_limits(analysis, limits | totals if limits else {})
    repair.evidence = {dim: evidence.source for dim, evidence in found.items() if evidence}
    repair.limits = limits
    return limited


class _Finder:
    def __init__(self, analysis: Analysis, repair: Repair, oracle: Oracle) -> None:
        self.repair, self.oracle = repair, oracle
        self.scenarios = scenarios(analysis, oracle.options)
        self.tolerance = FLOAT16 if computes_in_float16(analysis) else FLOAT32

    def evidence_for(self, dim: str, given: Sequence[Mapping[str, int]]) -> Evidence | None:
        """The evidence that covers the most sizes."""
        traced, cases = self.repair.traced[dim], [case for case in self.scenarios if dim in case.planner.free]
        with contextlib.suppress(NoOracleError, WorkerError):
            if cases and all(self._rows_agree(case, dim) for case in cases):
                return Evidence("the original, row by row", None)
        if others := [sizes[dim] for sizes in given if sizes[dim] != traced]:
            return Evidence("the outputs in --feed", max(traced, *others))
        with contextlib.suppress(NoOracleError, WorkerError):
            if cases and all(self._padded_agrees(case, dim) for case in cases):
                return Evidence("the original on padded inputs", traced)
        return None

    def _rows_agree(self, scenario: Scenario, dim: str) -> bool:
        return dim in scenario.planner.batches and self._all_agree(row_evidence(scenario, self.oracle, dim))

    def _padded_agrees(self, scenario: Scenario, dim: str) -> bool:
        if self._may_have_changed_with_the_length():
            return False
        planner, traced = scenario.planner, self.repair.traced
        base = planner.with_companions(**{name: size for name, size in traced.items() if name in planner.free})
        nearest = (planner.nearest(base | {dim: size}, [dim]) for size in (traced[dim] - 1, traced[dim] // 2, 1))
        shorter = {sizes[dim]: sizes for sizes in nearest if sizes and sizes[dim] < traced[dim]}
        reference = ReferenceRunner(self.oracle, scenario.flow)
        probes = [reference.answer(scenario.probe(Choice(sizes, ""))) for sizes in shorter.values()]
        probes = [probe for probe in probes if probe.expected]
        padded = padded_evidence(scenario, probes, self.oracle)
        return len(padded) == len(probes) and self._all_agree(padded)

    def _may_have_changed_with_the_length(self) -> bool:
        """Whether a table or a count may have been computed from the length, as an interpolated table or `T // 4` is.

        The padded original holds the same constant as the repair, so it would agree with a wrong one.
        """
        return any(
            ambiguity.assumed in (Assumed.TABLE, Assumed.SIZE)
            and not ambiguity.chosen_by
            and ambiguity.candidates[0] not in self.repair.traced  # "the whole axis" is right for any shorter input
            for ambiguity in self.repair.ambiguities
        )

    def _all_agree(self, probes: Sequence[Probe]) -> bool:
        """Whether there are probes, and the repaired model gives what each expects, for every one of its outputs."""
        for probe in probes:
            expected = probe.expected or {}
            for name, actual in self.oracle.run(probe.feed, "repaired").items():
                if name not in expected or compare(name, actual, expected[name], self.tolerance).problem:
                    return False
        return bool(probes)


def _why_feeds_fall_short(files: Sequence[FeedFile], analysis: Analysis, repair: Repair) -> str:
    if repair.is_contradicted:
        return "no repair that was tried gives the outputs in --feed. Export the model with dynamic axes."
    for file in files:
        if missing := _unchecked_outputs(Flow(analysis), file.answers):
            return f"the feed {file.path} has no expected values for {_some(missing)}. Record every output in it."
    return ""


def _why_padding_hides(files: Sequence[FeedFile], given: Sequence[Mapping[str, int]], analysis: Analysis) -> str:
    """A text that a tokenizer padded to 512 says nothing of 512 tokens, if only a pooled output is recorded."""
    masks = {name: role for name, role in find_roles(analysis).items() if role.kind == "mask"}
    shapes = {tensor.name: analysis.info(tensor).shape or () for tensor in analysis.model.graph.outputs}
    for file, sizes in zip(files, given, strict=True):
        for name in (name for name in masks if file.inputs[name].ndim == 2):
            length = analysis.dims.shapes[name][1]
            tokens = int(((file.inputs[name] != 0) != masks[name].inverted).sum(axis=1).max(initial=0))
            is_longest = sizes.get(str(length)) == max(other.get(str(length), 0) for other in given)
            is_pooled = not any(ex.symbols(dim) & ex.symbols(length) for out in file.answers for dim in shapes[out])
            if is_longest and is_pooled and tokens < file.inputs[name].shape[1]:
                return (
                    f"the feed {file.path} is padded: it holds only {tokens} tokens, so it shows nothing of longer "
                    "inputs. Record the longest text without padding."
                )
    return ""


def _unchecked_outputs(flow: Flow, recorded: Iterable[str]) -> list[str]:
    """The outputs that are not recorded, nor made of values that a recorded one is computed from, as a KV cache is."""
    checked = flow.upstream(tensor for tensor in flow.graph.outputs if tensor.name in recorded)

    def is_checked(tensor: gs.Tensor) -> bool:
        def copies(node: gs.Node, index: int) -> bool:
            return node.op in _COPYING and keeps_values(node, index) and node.outputs[0].name not in checked

        sources = flow.upstream([tensor], copies).values()
        return all(
            source.name in checked or any(node.op in _COPYING for node in source.inputs) or not source.inputs
            for source in sources
        )

    return [tensor.name for tensor in flow.graph.outputs if not is_checked(tensor)]


def _how_to_record(analysis: Analysis, traced: Mapping[str, int]) -> str:
    graph = analysis.model.graph
    return (
        f"there is no evidence for sizes other than {listed(traced)}: the file cannot show what its source did there.\n"
        "Run the source model at a small size and at the largest that you need, and numpy.savez each run's "
        f"{_some([tensor.name for tensor in graph.inputs])} and {_some([tensor.name for tensor in graph.outputs])}.\n"
        "Then add --feed short.npz --feed long.npz. To go without evidence, add --assume."
    )


def _some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + rest
