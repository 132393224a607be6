#!/usr/bin/env python3
"""Run every operator on seeded edge values, in each runtime, against onnxruntime.

    edge_sweep.py [--to saved_model,tflite,tfjs] [--seed N] [--static] [--alone] [--only PATTERN] [FAMILY...]

The feeds have empty axes, ties, exact thresholds, repeated indices, masked rows, very large and very small values, and
batches above 1. Many cases share one model; where that model fails, it is halved until the case is found.
The exit code is 1 if there is a finding that scripts/sweep/limits.toml does not list.
"""

from __future__ import annotations

import argparse
import fnmatch
import logging
import os
import tempfile
import tomllib
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as oracle_errors
from sweep import arithmetic, indexing, layers, vision
from sweep.expressions import Call, Family, Sizes, inputs_of, pack

from onnxtf_shapefix.errors import InternalError, ShapefixError, WorkerError, brief
from onnxtf_shapefix.formats import format_named
from onnxtf_shapefix.formats.job import Job
from onnxtf_shapefix.ir.signature import signature_of
from onnxtf_shapefix.lowering.support import require_support
from onnxtf_shapefix.onnx_io import exporter
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.runtime.onnxruntime.corrections import corrected
from onnxtf_shapefix.runtime.runner import Port, RemoteRunner, Tensors
from onnxtf_shapefix.runtime.worker import Worker
from onnxtf_shapefix.validation.io_mapping import AdaptedRunner

FAMILIES = {family.name: family for module in (arithmetic, indexing, layers, vision) for family in module.FAMILIES}
LIMITS = tomllib.loads((Path(__file__).parent / "sweep/limits.toml").read_text())["limit"]
_ORACLE_REFUSALS = (
    oracle_errors.Fail, oracle_errors.InvalidArgument, oracle_errors.RuntimeException, oracle_errors.NotImplemented,
)  # fmt: skip


@dataclass(frozen=True)
class Finding:
    family: str
    case: str
    runtime: str
    kind: str  # refused, crashed (in conversion), failed (to run) or wrong
    probe: str  # empty for a conversion
    detail: str

    @property
    def is_listed(self) -> bool:
        return any(
            self.runtime in limit["runtimes"]
            and self.kind == limit["kind"]
            and fnmatch.fnmatchcase(self.probe, limit.get("probe", "*"))
            and any(fnmatch.fnmatchcase(f"{self.family}: {self.case}", pattern) for pattern in limit["cases"])
            for limit in LIMITS
        )

    def __str__(self) -> str:
        return f"{self.runtime} {self.kind}: {self.family}: {self.case} [{self.probe}] {self.detail}"


@dataclass(frozen=True)
class Trial:
    runtime: str
    worker: Worker
    options: Options

    def convert(self, proto: onnx.ModelProto) -> Callable[[Tensors], Tensors]:
        folder, format = Path(tempfile.mkdtemp(dir=self.worker.scratch)), format_named(self.runtime)
        onnx.save(proto, folder / "cases.onnx")
        model, _ = prepare(folder / "cases.onnx", self.options).fixed(self.options)
        if format.capabilities is not None:
            require_support(model)
        job = Job(exporter.pack(model), signature_of(model), folder, "model")
        [artifact] = format.write_exactly(job)
        if format.runs_in_tensorflow:
            runner = format.runner(artifact.path, self.options)
        else:  # a native crash is a finding too
            runner = RemoteRunner(self.worker, format.runner, artifact.path, self.options)
        sides = model.graph.inputs, model.graph.outputs
        inputs, outputs = ({tensor.name: Port(str(tensor.dtype), None) for tensor in side} for side in sides)
        return AdaptedRunner(runner, inputs, outputs, job.signature, format.narrows_types).run


class Sweep:
    """One family's cases, and onnxruntime's answers on the feeds that it accepts."""

    def __init__(self, family: Family, cases: Sequence[Call], seed: int = 0, static: bool = False) -> None:
        self.family, self.static_sizes = family, family.sizes[0] if static else {}
        self.feeds: dict[str, Tensors] = {}
        self.empty_probes: set[str] = set()
        for sizes in family.sizes[:1] if static else family.sizes:
            for number, flavour in enumerate(family.flavours):
                probe = f"{' '.join(f'{dim}={size}' for dim, size in sizes.items())} {flavour} {number}"
                self.feeds[probe] = _draw(cases, sizes, flavour, [seed, zlib.crc32(probe.encode())])
                self.empty_probes |= {probe} if 0 in sizes.values() else set()
        self.answers = {case: answers for case in cases if (answers := self._ask_oracle(case))}

    def _ask_oracle(self, case: Call) -> dict[str, np.ndarray]:
        options, answers = onnxruntime.SessionOptions(), {}
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        try:
            session = onnxruntime.InferenceSession(_corrected(pack([case], self.family.opset, {})), options)
        except _ORACLE_REFUSALS:
            return {}
        for probe in self.feeds:
            try:
                [answers[probe]] = session.run(None, self._feed([case], probe))
            except _ORACLE_REFUSALS:
                continue
        return answers

    def _feed(self, cases: Sequence[Call], probe: str, sliced: bool = False) -> Tensors:
        values = self.feeds[probe]
        if sliced:
            return {source.longer.name: source.lengthened(values[source.name]) for source in inputs_of(cases)}
        return {source.name: values[source.name] for source in inputs_of(cases)}

    def findings(self, trial: Trial, alone: bool = False) -> list[Finding]:
        """Cases share a model if onnxruntime accepts the same feeds for them. Empty tensors have a model apart."""
        groups = defaultdict(list)
        for case, answers in self.answers.items():
            is_refused = Finding(self.family.name, repr(case), trial.runtime, "refused", "", "").is_listed
            for empty in (False, True):
                if probes := tuple(probe for probe in answers if (probe in self.empty_probes) == empty):
                    groups[probes, case if alone or is_refused else None].append(case)
        return [found for (probes, _), cases in groups.items() for found in self._search(trial, cases, probes)]

    def _search(self, trial: Trial, cases: Sequence[Call], probes: Sequence[str]) -> list[Finding]:
        found = []
        for case, kind, probe, detail in self._faults(trial, cases, probes):
            if case is None and len(cases) > 1:
                halves = cases[: len(cases) // 2], cases[len(cases) // 2 :]
                found = [inner for half in halves for inner in self._search(trial, half, probes)]
                return found or [Finding(self.family.name, f"all of {cases}", trial.runtime, kind, probe, detail)]
            found.append(Finding(self.family.name, repr(case or cases[0]), trial.runtime, kind, probe, detail))
        return found

    def _faults(
        self, trial: Trial, cases: Sequence[Call], probes: Sequence[str]
    ) -> Iterator[tuple[Call | None, str, str, str]]:
        """The case is None where the whole model failed."""
        sliced = probes[0] in self.empty_probes
        proto = pack(cases, self.family.opset, self.static_sizes, sliced)
        for output, case in zip(proto.graph.output, cases, strict=True):
            answer = self.answers[case][probes[0]]
            kind = onnx.helper.np_dtype_to_tensor_dtype(answer.dtype)
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, [None] * answer.ndim))
        try:
            run = trial.convert(proto)
        except (ShapefixError, WorkerError) as error:
            yield None, "crashed" if isinstance(error, InternalError | WorkerError) else "refused", "", brief(error)
            return
        for probe in probes:
            narrows = format_named(trial.runtime).narrows_types
            try:
                results = run(self._feed(cases, probe, sliced))
            except Exception as error:  # each runtime has its own kinds
                overflows = not all(_fits_32_bits(self.answers[case][probe]) for case in cases)
                if not (narrows and overflows):
                    yield None, "failed", probe, brief(error, 200)
                continue
            for index, case in enumerate(cases):
                operands, expected = list(self._feed([case], probe).values()), self.answers[case][probe]
                if narrows and not all(map(_fits_32_bits, operands)):  # the caller cannot give these
                    continue
                if difference := self._difference(results[f"y{index}"], expected, operands):
                    yield case, "wrong", probe, difference

    def _difference(self, actual: np.ndarray, expected: np.ndarray, operands: list[np.ndarray]) -> str | None:
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
        family = self.family
        if expected.dtype.kind == "f":
            floats = [values for values in (expected, *operands) if values.dtype.kind == "f"]
            largest = max(np.abs(values[np.isfinite(values)]).max(initial=1) for values in floats)
            close = np.isclose(actual, expected, family.rtol, family.atol * (largest if family.sums else 1), True)
        else:
            close = np.abs(actual.astype(np.int64) - expected.astype(np.int64)) <= int(family.atol)
        if close.all():
            return None
        at = tuple(np.argwhere(~close)[0])
        given = [values[at].item() for values in operands if values.shape == expected.shape]
        return f"{(~close).sum()} of {close.size}, such as {actual[at]} for {expected[at]}" + f" from {given}" * bool(
            given
        )


def _corrected(proto: onnx.ModelProto) -> bytes:
    """Where onnxruntime departs from an operator's definition, it gets the correction that validation gives it."""
    if not any(node.op_type in ("Attention", "QLinearSoftmax") for node in proto.graph.node):
        return proto.SerializeToString()
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(proto, path := Path(folder, "case.onnx"))
        return onnx.load(corrected(path)[0]).SerializeToString()


def _draw(cases: Sequence[Call], sizes: Sizes, flavour: str, seed: list[int]) -> Tensors:
    """An input's values do not depend on which other cases are run."""
    feed = {}
    for source in inputs_of(cases):
        random = np.random.default_rng([*seed, zlib.crc32(source.name.encode())])
        feed[source.name] = np.asarray(source.draw(random, source.shape(sizes), flavour, sizes)).astype(source.dtype)
    return feed


def _fits_32_bits(values: np.ndarray) -> bool:
    return values.dtype.kind not in "iu" or np.array_equal(values, values.astype(np.int32))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", help=f"patterns of: {', '.join(FAMILIES)}", default=["*"])
    parser.add_argument("--to", default="saved_model,tflite,tfjs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="*", help="a pattern for the text of a case, such as 'Resize*'")
    parser.add_argument("--static", action="store_true", help="fix the dims, which lets the converters rewrite more")
    parser.add_argument("--alone", action="store_true", help="a model for each case")
    parser.add_argument("--browser", help="the backend on which to run TF.js, in Chromium")
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    options, runtimes = Options(browser=args.browser), args.to.split(",")
    swept, comparisons, listed, unlisted = set(), 0, 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        worker = Worker(Path(scratch))
        for name, family in FAMILIES.items():
            if not any(fnmatch.fnmatchcase(name, pattern) for pattern in args.families):
                continue
            cases = [case for case in family.cases if fnmatch.fnmatchcase(repr(case), args.only)]
            sweep = Sweep(family, cases, args.seed, args.static)
            for case in set(cases) - set(sweep.answers):
                print(f"onnxruntime cannot run: {name}: {case}")
            swept |= set(sweep.answers)
            comparisons += sum(map(len, sweep.answers.values()))
            for runtime in runtimes:
                findings = sweep.findings(Trial(runtime, worker, options), args.alone)
                listed += len({found.case for found in findings if found.is_listed})
                fresh = defaultdict(list)
                for found in findings:
                    if not found.is_listed:
                        fresh[found.case, found.kind].append(found)
                unlisted += len(fresh)
                for first, *others in fresh.values():
                    print(first, f"(and on {len(others)} more feeds)" * bool(others), flush=True)
        worker.stop()
    operators = {part.op for case in swept for part in case.walk() if isinstance(part, Call)}
    print(
        f"{len(swept)} cases of {len(operators)} operators, {comparisons} pairs of a case and a feed, in each runtime"
    )
    print(f"{listed} findings are listed as limits, and {unlisted} are not")
    return int(unlisted > 0)


if __name__ == "__main__":
    raise SystemExit(main())
