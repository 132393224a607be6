"""Compare an artifact's outputs with the original's: tightly where the arithmetic allows it, and else roughly."""

from __future__ import annotations

from dataclasses import replace

from ..formats.job import Precision
from .comparator import run_comparison, tolerance_for
from .comparison import Comparison, Result
from .context import Context
from .layerwise import quantises_activations
from .metrics import COARSE, FLOAT16, FLOAT32
from .quantised.rounding import as_folded, find_rounding
from .reference.expectations import Expectations
from .reference.oracle import Oracle
from .reference.upcast import in_float32
from .verdict import inconclusive

# A model that is further than this from its float32 form relies on rounding to float16.
_NEAR_FLOAT16 = replace(COARSE, rms=0.1)


def has_no_oracle(context: Context) -> bool:
    return bool(context.expectations.problem)


def report_missing_oracle(context: Context) -> list[Result]:
    return [Result("the original in onnxruntime", [inconclusive("oracle", context.expectations.problem)])]


def same_weights(context: Context) -> tuple[Oracle, Expectations]:
    """The original with its weights rounded as the artifact stores them, and its outputs."""
    is_rounded = context.artifact.precision is Precision.ROUNDED_WEIGHTS
    if not (is_rounded and (rounding := find_rounding(context.format, context.artifact.path))):
        return context.oracle(), context.expectations
    oracle = context.oracle(rounding)
    oracle.subject = as_folded(oracle.subject, context.baseline.analysis)
    return oracle, context.expect(oracle)


def tight_comparison(context: Context) -> Comparison:
    oracle, expectations = context.once(same_weights)
    is_quantised = quantises_activations(context)
    return Comparison(
        "against the original with its weights rounded the same way" if oracle.rounding else "against the original",
        context.candidate,
        expectations,
        tolerance_for(expectations, context.options),
        oracle=None if is_quantised else oracle,  # no allowance covers a rounding that flips
        exact=context.expectations if oracle.rounding or is_quantised else None,
    )


def tightly(context: Context) -> list[Result]:
    """Every value must be within the tolerance of the model's float type."""
    return [main_result(context, tight_comparison(context))]


def roughly(context: Context) -> list[Result]:
    """Each output as a whole must be within 25% RMS. This catches only gross faults, so a tight check must follow."""
    _, expectations = context.once(same_weights)
    name = "roughly against the original"
    return [main_result(context, Comparison(name, context.candidate, expectations, COARSE, exact=context.expectations))]


def has_float16_tolerance(context: Context) -> bool:
    return tolerance_for(context.expectations, context.options) == FLOAT16


def near_float16(context: Context) -> list[Result]:
    """Each output must be within 10% RMS of onnxruntime's, which rounds intermediate results to float16."""
    _, expectations = context.once(same_weights)
    name = "roughly against the original in float16"
    return [main_result(context, Comparison(name, context.candidate, expectations, _NEAR_FLOAT16))]


def with_float32_original(context: Context) -> list[Result]:
    """Every value must be within float32's tolerance of the original upcast to float32, as the artifact is."""
    context.worker.stop()  # the oracle needs its memory
    narrow, _ = context.once(same_weights)
    oracle = Oracle(in_float32(narrow.subject), narrow.scratch, narrow.options, narrow.rounding)
    name = "against the original in float32"
    comparison = Comparison(name, context.candidate, context.expect(oracle), FLOAT32, oracle, context.expectations)
    note = "onnxruntime's float16 rounding exceeds the tolerance, so it was compared with the original in float32"
    return [main_result(context, comparison, note)]


def main_result(context: Context, comparison: Comparison, *notes: str) -> Result:
    """Run every probe, the empty ones too. Later checks repeat the comparison without those."""
    known = comparison.expectations
    with_empty = replace(known, probes=[*known.probes, *known.empty_probes])
    result = run_comparison(replace(comparison, expectations=with_empty), context.say)
    return replace(result, comparison=comparison, is_main=True, notes=[*notes, *result.notes])
