"""How far the original's own answers move when its weights and inputs change in their last bit.

Deep models amplify rounding errors a thousandfold on some inputs. No runtime can be held to less than that there.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from ...errors import WorkerError
from ...results import OutputCheck, ProbeCheck
from ..compare import FLOAT32, compare
from ..probes.planning import Probe
from .oracle import NoOracleError, Oracle

_TRIALS = 2
# Each sum rounds many times, where a trial changes each term once. LiteRT was measured at up to 10 times a trial.
_MULTIPLE = 16
# Whatever the trials say, the atol stays under 0.4% of the output's magnitude, so that a 1% error is always caught.
_MOST_GROWTH = 4e-3 / FLOAT32.share


def _nudged(values: np.ndarray, seed: int) -> np.ndarray:
    """Whole numbers stay: they may be masks, counts or indices."""
    if values.dtype != np.float32 or values.ndim == 0:
        return values
    flips = np.random.default_rng([seed, *values.flat[:4].view(np.uint32)]).integers(0, 2, values.shape, np.bool_)
    return (values.view(np.int32) ^ (flips & (np.rint(values) != values))).view(np.float32)


def _nudged_weight(oracle: Oracle, seed: int, constant: gs.Constant) -> np.ndarray:
    return _nudged(oracle.rounding(constant) if oracle.rounding else constant.values, seed)


def measure_sensitivity(probes: Sequence[Probe], oracle: Oracle) -> None:
    """Fills in each probe's `sensitivity`, unless it has one."""
    pending = [probe for probe in probes if probe.expected and not probe.sensitivity]
    for trial in range(_TRIALS if pending else 0):
        nudged = Oracle(oracle.subject, oracle.scratch, oracle.options, partial(_nudged_weight, oracle, trial))
        try:
            for probe in pending:
                feed = {name: _nudged(values, trial) for name, values in probe.feed.items()}
                outputs = nudged.as_delivered(nudged.run(feed, nudged.source_for(probe.sizes)))
                for name, expected in (probe.expected or {}).items():
                    moved = compare(name, outputs[name], expected, FLOAT32, undefined=probe.undefined.get(name)).error
                    probe.sensitivity[name] = max(moved, probe.sensitivity.get(name, 0))
        except (WorkerError, NoOracleError):
            return  # nothing more is allowed for
        finally:
            nudged.close()


def _is_near(output: OutputCheck) -> bool:
    return output.mismatch == "values" and output.atol < output.passing_atol <= _MOST_GROWTH * output.atol


def near_misses(results: Sequence[ProbeCheck]) -> list[int]:
    """The probes that failed, if rounding could explain every one of them."""
    failed = {index: probe for index, probe in enumerate(results) if probe.status in ("mismatch", "crash")}
    near = all(p.outputs and all(_is_near(o) for o in p.outputs if o.problem) for p in failed.values())
    return list(failed) if near else []


def allow_for_sensitivity(results: Sequence[ProbeCheck], probes: Sequence[Probe]) -> list[str]:
    """Returns notes on what it allowed."""
    allowed = 0
    for index in near_misses(results):
        result, sensitivity = results[index], probes[index].sensitivity
        wrong = {output.name: output for output in result.outputs if output.problem}
        limits = {name: min(_MULTIPLE * sensitivity.get(name, 0), _MOST_GROWTH * o.atol) for name, o in wrong.items()}
        if all(output.passing_atol <= limits[name] for name, output in wrong.items()):
            for name, output in wrong.items():
                output.mismatch, output.problem, output.atol = None, None, limits[name]
            result.status, result.message, allowed = "match", "the original amplifies rounding errors here", allowed + 1
    note = (
        f"at {allowed} of the probes the original itself moves when its weights change in their last bit, "
        f"so atol there is up to {_MULTIPLE} times that movement"
    )
    return [note] if allowed else []
