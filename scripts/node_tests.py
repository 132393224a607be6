#!/usr/bin/env python3
"""Run ONNX's own operator tests, with their input dims made dynamic, through the rewrite and each runtime.

    node_tests.py [--to saved_model,tflite,tfjs] [--table docs/operators.md] [PATTERN...]

node_test_outcomes.toml says which cases are refused, and why. The exit code is 1 if any case does something else.
"""

from __future__ import annotations

import argparse
import fnmatch
import logging
import os
import re
import tempfile
import tomllib
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxtf_shapefix.analysis.shapes import expr
from onnxtf_shapefix.analysis.shapes.analysis import analyse
from onnxtf_shapefix.errors import InternalError, ShapefixError, brief
from onnxtf_shapefix.formats import format_named
from onnxtf_shapefix.formats.job import Job
from onnxtf_shapefix.ir.model import Model
from onnxtf_shapefix.ir.operators import OPERATORS, Trait
from onnxtf_shapefix.ir.signature import signature_of
from onnxtf_shapefix.lowering.support import handled_ops, require_support
from onnxtf_shapefix.onnx_io.exporter import pack, save
from onnxtf_shapefix.onnx_io.reading import load
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.passes.expand import expand_fused
from onnxtf_shapefix.passes.opsets import upgrade
from onnxtf_shapefix.passes.shape_fix import fix_model
from onnxtf_shapefix.runtime.runner import Port
from onnxtf_shapefix.validation.io_mapping import AdaptedRunner
from onnxtf_shapefix.validation.probes.feeds import sizes_of

DATA = Path(onnx.__file__).parent / "backend/test/data/node"
OUTCOME_ROWS = tomllib.loads(Path(__file__).with_name("node_test_outcomes.toml").read_text())["row"]
KINDS = ("passed", "refused", "differs", "wrong", "crashed")
KNOWN = {op for (domain, op), operator in OPERATORS.items() if operator.rule and not domain}
EXPANDED = {"Attention", "RotaryEmbedding"}
KNOWN |= EXPANDED
# Exporters write these operands as constants, and ranks follow from them. operator: operand positions
CONSTANT_OPERANDS = {"Squeeze": [1], "Unsqueeze": [1], "Slice": [3, 4], "CumSum": [1], "Pad": [3], "Dropout": [1, 2]}
CONSTANT_OPERANDS |= {"DFT": [2], "MelWeightMatrix": [0, 1, 2, 3, 4]}
CONSTANT_OPERANDS |= {op: [1] for op in KNOWN if op.startswith("Reduce")}
# Their lengths are ranks, or TensorFlow's kernels need them static.
STATIC_OPERANDS = {
    "Reshape": [1], "Expand": [1], "Tile": [1], "Slice": [1, 2], "Split": [1], "Pad": [1], "TopK": [1],
    "Resize": [1, 2, 3], "ConstantOfShape": [0], "Conv": [1, 2], "ConvInteger": [1], "ConvTranspose": [1, 2],
    "OneHot": [1, 2], "NonMaxSuppression": [2, 3, 4], "LSTM": [1, 2, 3, 7], "GRU": [1, 2, 3], "RNN": [1, 2, 3],
    "AffineGrid": [1], "DeformConv": [1, 3], "Col2Im": [1, 2], "QLinearConv": [3], "MaxUnpool": [2],
}  # fmt: skip
# Their answers wrap around where the specification saturates, and onnxruntime has no kernel for them.
WITHOUT_ORACLE = "test_qlinearmatmul_?D_int8_float16"
# The last axis of these is a rank too, or tells real from complex.
STATIC_LAST_AXES = {"GatherND": 1, "ScatterND": 1, "DFT": 0, "STFT": 0}


class Outcome(NamedTuple):
    kind: str  # passed, differs (from the test, as onnxruntime does), refused, wrong or crashed
    reason: str = ""

    def meets(self, expected: Outcome) -> bool:
        return self.kind == expected.kind and expected.reason in self.reason


def expected_outcome(name: str, runtime: str) -> Outcome:
    for row in OUTCOME_ROWS:
        is_named = any(fnmatch.fnmatchcase(name, f"test_{pattern}") for pattern in row["tests"])
        if is_named and runtime in row.get("runtimes", [runtime]):
            return Outcome(row["outcome"], row["reason"])
    return Outcome("passed")


def cases(patterns: list[str]) -> dict[str, str]:
    """Name and operator of each test of a known operator that is not random."""
    found = {}
    for folder in sorted(DATA.iterdir()):
        is_left_out = "_expanded" in folder.name or fnmatch.fnmatch(folder.name, WITHOUT_ORACLE)
        if any(fnmatch.fnmatch(folder.name, pattern) for pattern in patterns) and not is_left_out:
            node, *others = onnx.load(folder / "model.onnx").graph.node
            if not others and not node.domain and node.op_type in KNOWN:
                if node.op_type in EXPANDED or Trait.RANDOM not in OPERATORS["", node.op_type].traits:
                    found[folder.name] = node.op_type
    return found


def read_tensors(folder: Path, side: str, infos: Any) -> dict[str, np.ndarray]:
    paths = [folder / f"test_data_set_0/{side}_{index}.pb" for index in range(len(infos))]
    return {
        info.name: onnx.numpy_helper.to_array(onnx.load_tensor(path)) for info, path in zip(infos, paths, strict=True)
    }


def dynamic_model(name: str, scratch: Path) -> tuple[Model, dict[str, np.ndarray], dict[str, np.ndarray]]:
    proto = onnx.load(DATA / name / "model.onnx")
    load(DATA / name / "model.onnx")  # refuses sequences and optionals before their data is read as tensors
    graph, node = proto.graph, proto.graph.node[0]
    feed, expected = read_tensors(DATA / name, "input", graph.input), read_tensors(DATA / name, "output", graph.output)
    for info in graph.input:
        position, dims = (
            list(node.input).index(info.name) if info.name in node.input else -1,
            info.type.tensor_type.shape.dim,
        )
        if position in CONSTANT_OPERANDS.get(node.op_type, ()):
            graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(info.name), info.name))
        elif position not in STATIC_OPERANDS.get(node.op_type, ()):
            for axis, dim in enumerate(dims[:-1] if STATIC_LAST_AXES.get(node.op_type) == position else dims):
                dim.dim_param = f"input{position}_axis{axis}"
    onnx.save(proto, scratch / "model.onnx")
    model = load(scratch / "model.onnx")
    upgrade(model)
    if node.op_type in EXPANDED:
        expand_fused(model)
    return model, feed, expected


def check_shapes(model: Model, feed: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
    analysis = analyse(model)
    sizes = sizes_of(analysis, {name: values.shape for name, values in feed.items()})
    assert not analysis.contradictions, analysis.contradictions
    assert all(constraint.holds(sizes) for constraint in analysis.requirements), (
        f"a false bound: {analysis.requirements}"
    )
    for tensor in model.graph.outputs:
        if (shape := analysis.info(tensor).shape) is not None:
            for dim, size in zip(shape, expected[tensor.name].shape, strict=True):
                assert not expr.is_known(dim) or expr.substitute(dim, sizes) == size, f"the analysis says {shape}"


def require_close(actual: dict[str, np.ndarray], expected: dict[str, np.ndarray]) -> None:
    for output, want in expected.items():
        have = actual[output]
        assert (have.shape, have.dtype) == (want.shape, want.dtype), (
            f"{have.dtype}{have.shape}, not {want.dtype}{want.shape}"
        )
        if want.dtype.kind == "f":
            rtol = 1e-3 if want.itemsize > 2 else 1e-2
            np.testing.assert_allclose(have.astype(float), want.astype(float), rtol, rtol / 100)
        else:
            np.testing.assert_array_equal(have, want)


def run_case(name: str, runtime: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        try:
            return _compare(name, runtime, Path(folder))
        except InternalError as error:
            return Outcome("crashed", brief(error))
        except ShapefixError as error:
            return Outcome("refused", re.sub(r"^\S*model.onnx |^.* cannot be converted: |\. [A-Z].*$", "", str(error)))
        except AssertionError as error:
            return Outcome("wrong", brief(error))
        except Exception as error:
            return Outcome("crashed", f"{type(error).__name__}: {brief(error)}")


def _compare(name: str, runtime: str, folder: Path) -> Outcome:
    model, feed, expected = dynamic_model(name, folder)
    require_support(model)
    check_shapes(model, feed, expected)
    fix_model(model)
    job, format = Job(pack(model), signature_of(model), folder, "model"), format_named(runtime)
    [artifact] = format.write_exactly(job)
    inputs, outputs = ({k: Port(v.dtype.name, None) for k, v in side.items()} for side in (feed, expected))
    runner = format.runner(artifact.path, Options())
    actual = AdaptedRunner(runner, inputs, outputs, job.signature, format.narrows_types).run(feed)
    try:
        require_close(actual, expected)
    except AssertionError:
        # Where onnxruntime and the test disagree, the promise is to match onnxruntime.
        if expected_outcome(name, runtime).kind != "differs":
            raise
        save(load(folder / "model.onnx"), folder / "oracle.onnx")
        require_close(actual, format_named("onnx").runner(folder / "oracle.onnx", Options()).run(feed))
        return Outcome("differs", "onnxruntime disagrees with the test, and the result is onnxruntime's")
    return Outcome("passed")


def route_of(op: str) -> str:
    if op in EXPANDED:
        return "expansion"
    if OPERATORS["", op].float_form:
        return "its float form"
    return "lowering" if OPERATORS["", op].is_lowered else "onnx2tf" if op in handled_ops() else "its ONNX function"


def table(results: dict[tuple[str, str], Outcome], operators: dict[str, str], runtimes: list[str]) -> str:
    totals = Counter((runtime, outcome) for (_, runtime), (outcome, _) in results.items())
    lines = [
        "# Operators\n",
        f"Generated by `scripts/node_tests.py --to {','.join(runtimes)} --table docs/operators.md`,",
        f"from the tests of onnx {onnx.__version__}. Input dims are made dynamic. Axes and steps are made constants,",
        "as exporters write them, and the shapes of kernels and of shape operands stay static.\n",
        "| runtime | passed | refused | as onnxruntime, not as the test | wrong | crashed |",
        f"|{' --- |' * (1 + len(KINDS))}",
        *(f"| {r} | {' | '.join(str(totals[r, kind]) for kind in KINDS)} |" for r in runtimes),
        "\n## With a shape rule, a lowering or an expansion\n",
        f"| operator | converted by | {' | '.join(runtimes)} |\n|{' --- |' * (2 + len(runtimes))}",
    ]
    for op in sorted(KNOWN):
        names = [name for name, own in operators.items() if own == op]
        scores = [f"{sum(results[name, r][0] == 'passed' for name in names)}/{len(names)}" for r in runtimes]
        lines.append(f"| {op} | {route_of(op)} | {' | '.join(scores)} |")
    lines += [
        "\n## Through onnx2tf's handlers\n",
        "These are handed to onnx2tf, or expanded. Some of its handlers fail on dynamic dims; validation decides.\n",
        ", ".join(sorted(handled_ops() - KNOWN - {"Input", "Constant"})) + ".",
    ]
    reasons: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for (name, runtime), (outcome, reason) in results.items():
        if outcome != "passed":
            general = re.sub(r"(?<!\w)'[^']*'|float[48]\w+|u?int[24]\b", "…", reason)
            listed_as = general if outcome in ("refused", "differs") else f"{outcome.upper()}: {reason}"
            reasons[listed_as][name.removeprefix("test_")].append(runtime)
    lines += [
        "\n## Exclusions\n",
        "Each is refused with exit 3, but for those that follow onnxruntime, "
        "as [corrected](runtimes.md#onnxruntime).\n",
        "| reason | tests |\n| --- | --- |",
    ]
    for reason, names in sorted(reasons.items()):
        listed = (
            name if len(where) == len(runtimes) else f"{name} ({', '.join(where)})" for name, where in names.items()
        )
        lines.append(f"| {reason} | {', '.join(listed)} |")
    return "\n".join(lines) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--to", default="saved_model")
    parser.add_argument("--table", type=Path)
    args = parser.parse_args()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    logging.disable(logging.WARNING)
    operators, runtimes, results = cases(args.patterns), args.to.split(","), {}
    surprises = 0
    for name in operators:
        for runtime in runtimes:
            outcome = results[name, runtime] = run_case(name, runtime)
            if not outcome.meets(expected := expected_outcome(name, runtime)):
                surprises += 1
                print(f"{name} [{runtime}] {outcome.kind}, not {expected.kind}: {outcome.reason}", flush=True)
    print(dict(Counter(f"{runtime} {outcome}" for (_, runtime), (outcome, _) in results.items())))
    if args.table:
        args.table.write_text(table(results, operators, runtimes))
    return int(surprises > 0)


if __name__ == "__main__":
    raise SystemExit(main())
