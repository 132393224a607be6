"""How each kind of artifact is judged. docs/validation.md has the same table.

The first strategy that applies is used. Its checks run in order, until one fails. If values differed, and its
fallback applies, that takes over; the report keeps the results of both. Then come the FURTHER_CHECKS.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from ..formats.job import Precision
from . import end_to_end, layerwise, litertlm
from .comparison import Result
from .context import Context, OwnProbes
from .coverage.summary import check_coverage
from .generation import check_generation
from .gpu import check_gpu
from .ill_conditioned import comparison as ill_conditioned
from .noise.statistics import check_noise
from .optimised import check_optimised
from .quantised import calibrated, fixed_routing, float16_file, integer_file
from .quantised.loss import check_loss
from .runners import check_other_runners
from .static import decoding, expected_outputs, probes
from .static.float_copies import repeat_in_litertjs
from .text_module import check_text_module

Check = Callable[[Context], list[Result]]  # no result means that it had nothing to do


@dataclass(frozen=True)
class OnCopy:
    """Judge a changed copy of the artifact, by the strategy that applies to the copy."""

    name: str
    make: Callable[[Context], AbstractContextManager[Context]]
    further_checks: Sequence[Check]


@dataclass(frozen=True)
class Strategy:
    name: str
    applies: Callable[[Context], bool]
    checks: Sequence[Check | OnCopy]
    fallback: Strategy | None = None


def _has(precision: Precision) -> Callable[[Context], bool]:
    return lambda context: context.artifact.precision is precision


def _always(context: Context) -> bool:
    return True


FURTHER_CHECKS: Sequence[Check] = (
    float16_file.check_float16_file,
    check_generation,
    check_other_runners,
    check_loss,
    decoding.check_decoding,
    check_text_module,
    check_gpu,
    check_optimised,
    check_noise,
    check_coverage,
)

_SEGMENTS = [ill_conditioned.compare_segments]
_ILL_CONDITIONED = Strategy("ill-conditioned model", ill_conditioned.explains_the_mismatch, _SEGMENTS)
_LAYERWISE = Strategy("layer by layer", _always, [end_to_end.roughly, layerwise.compare_layers], _ILL_CONDITIONED)
_UPCAST = Strategy("upcast to float32", _always, [end_to_end.near_float16, end_to_end.with_float32_original])

_FLOAT_WEIGHTS = "with the float weights put back"
# LiteRT's converter may fold a constant into a bias before the weights are rounded, which the oracle cannot repeat.
_UNROUNDED = Strategy(
    "float32 weights put back",
    _always,
    [
        float16_file.near_exact,
        integer_file.check_stored_weights,
        OnCopy(_FLOAT_WEIGHTS, integer_file.with_float_weights, [repeat_in_litertjs]),
    ],
    _ILL_CONDITIONED,
)

STRATEGIES = (
    Strategy(
        "LiteRT-LM bundle",
        litertlm.is_bundle,
        [
            OnCopy("in LiteRT's Interpreter", litertlm.as_static_folder, FURTHER_CHECKS),
            litertlm.check_text,
            litertlm.check_engine,
        ],
    ),
    Strategy("no oracle", end_to_end.has_no_oracle, [end_to_end.report_missing_oracle]),
    Strategy(
        "integer weights",
        _has(Precision.INTEGER_WEIGHTS),
        [
            integer_file.check_stored_weights,
            OnCopy(_FLOAT_WEIGHTS, integer_file.with_float_weights, [check_generation, repeat_in_litertjs]),
            fixed_routing.compare_kernels,
        ],
    ),
    Strategy(
        "calibrated activations",
        _has(Precision.CALIBRATED),
        [calibrated.roughly_in_range, calibrated.with_float_operators, calibrated.check_operators],
    ),
    Strategy(
        "another tool's integer file", _has(Precision.UNKNOWN_INTEGERS), [end_to_end.roughly, layerwise.compare_layers]
    ),
    Strategy("ill-conditioned phases", ill_conditioned.has_unstable_phases, _SEGMENTS),
    Strategy("quantised model", layerwise.quantises_activations, [end_to_end.tightly], _LAYERWISE),
    Strategy("float16 model", end_to_end.has_float16_tolerance, [end_to_end.tightly], _UPCAST),
    Strategy("float16 file", float16_file.has_source_weights, [end_to_end.tightly], _UNROUNDED),
    Strategy("float model", _always, [end_to_end.tightly], _ILL_CONDITIONED),
)

FIXED_SHAPE_PROBES = OwnProbes(probes.plan, expected_outputs.restrict_expected_outputs)
