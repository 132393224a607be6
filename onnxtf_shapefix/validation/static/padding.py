"""Find out whether an encoder's inputs may be padded, and its rows run one by one.

The original is put in the place of the signatures, so the answer is the model's own, whatever the weights' width.
A manifest allows neither until this has shown it, at every probe.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...analysis.roles import Role, special_ids
from ...errors import BadInputError, WorkerError
from ...formats.tflite_static.dispatch import choose_signature, has_own_padding, run_encoder
from ...formats.tflite_static.manifest import Manifest, Port, evaluate, read_manifest
from ...passes.specialise.text_end import mark_the_end
from ...runtime.runner import Tensors
from ..comparator import tolerance_for
from ..comparison import Result
from ..context import Context
from ..metrics import COARSE, compare
from ..probes.plan import Probe, Scenario
from ..quantisers import quantised_activations
from ..reference.expectations import Expectations
from ..reference.oracle import Oracle
from .names import signature_in

_HIDING_BIAS = -1e9


class _OriginalAtFixedSizes:
    def __init__(self, manifest: Manifest, oracle: Oracle, expectations: Expectations) -> None:
        self.manifest, self.oracle, self.ports = manifest, oracle, expectations.inputs

    def input_shapes(self, key: str) -> Mapping[str, Sequence[int]]:
        sizes = self.manifest.signatures[key]
        return {name: [evaluate(dim, sizes) for dim in port.shape or ()] for name, port in self.manifest.inputs.items()}

    def call(self, key: str, feed: Tensors) -> Tensors:
        with np.errstate(over="ignore"):
            typed = {name: values.astype(self.ports[name].dtype) for name, values in feed.items()}
        # A frozen original has no length to find the text's end on.
        source = "repaired" if self.oracle.edit else self.oracle.source_for(self.manifest.signatures[key])
        return self.oracle.run(typed, source)


def settle_padding(context: Context, manifest: Manifest, probes: list[Probe]) -> Manifest:
    """Writes what was shown into the artifact's manifest. Takes and gives it in the ONNX model's terms."""
    context.say("finding out whether inputs may be padded")
    scenario, longest = context.baseline.scenarios[0], list(manifest.signatures.values())[-1]
    batch = next((dim for dim in scenario.planner.batches if longest.get(dim) == 1), None)
    lengths = [dim for dim in longest if dim != batch]
    inside = [p for p in probes if not p.past_bound and all(p.sizes[dim] <= longest[dim] for dim in lengths)]
    expectations, attempts = context.baseline.expect(inside, context.oracle(), only_these=True), []
    marks = {name: port.padding for name, port in manifest.inputs.items() if port.padding}
    oracle = context.oracle().variant(None, mark_the_end) if marks else context.oracle()
    try:
        for inputs in _ways_to_pad(manifest, scenario, marks):
            hoped = replace(manifest, inputs=inputs, batch=batch, padded=lengths)
            attempts.append(_shown(context, hoped, expectations, oracle))
            if attempts[-1].padded == lengths:
                break
    finally:
        oracle.close()
    shown = max(attempts, key=lambda attempt: len(attempt.padded))
    stored, names = read_manifest(context.artifact.path), signature_in(context).inputs
    stored.batch, stored.padded = shown.batch, shown.padded
    for name, port in shown.inputs.items():
        stored.inputs[names[name]] = replace(stored.inputs[names[name]], padding=port.padding, usual=port.usual)
    stored.write(context.artifact.path)
    context.results.append(Result("padding", notes=_describe(shown, batch, lengths)))
    return shown


def _ways_to_pad(manifest: Manifest, scenario: Scenario, marks: Mapping[str, float]) -> Iterator[dict[str, Port]]:
    """Last, for texts that have no padding of their own.

    A masked token that sees no key, as in DeBERTa or past ModernBERT's window, averages over all, and so over ours too.
    """
    masks = {name: int(not role.inverted) for name, role in scenario.roles.items() if role.kind == "mask"}
    for usual in [{}, masks][: 1 + bool(masks)]:
        for paddings in _paddings(scenario, marks):
            yield {n: replace(port, padding=paddings[n], usual=usual.get(n)) for n, port in manifest.inputs.items()}


def _paddings(scenario: Scenario, marks: Mapping[str, float]) -> Iterator[dict[str, float]]:
    """What the inputs might be padded with, the likeliest first. A mask's polarity is only a guess."""
    roles, inputs = scenario.roles, scenario.analysis.model.graph.inputs
    fillers: list[dict[str, float]] = [{}]
    fillers += [
        {tensor.name: filler}
        for tensor in inputs
        if roles[tensor.name].kind == "ids"
        for filler in special_ids(scenario.analysis, tensor)
    ]
    for is_flipped in (False, True)[: 1 + any(role.kind == "mask" for role in roles.values())]:
        usual = {name: _padding(role, is_flipped) for name, role in roles.items()}
        yield from (usual | filler for filler in [*([dict(marks)] if marks else []), *fillers])


def _padding(role: Role, is_flipped: bool) -> float:
    return _HIDING_BIAS if role.kind == "bias" else int(role.kind == "mask" and role.inverted != is_flipped)


def _shown(context: Context, hoped: Manifest, expectations: Expectations, oracle: Oracle) -> Manifest:
    """What is hoped for, less each dim on which a probe went wrong or none was tried."""
    signatures = _OriginalAtFixedSizes(hoped, oracle, expectations)
    is_rough = bool(quantised_activations(context.baseline.analysis))  # its scales are taken over the padding too
    tolerance = COARSE if is_rough else tolerance_for(expectations, context.options)

    def stretched(probe: Probe) -> set[str]:
        key = choose_signature(hoped, probe.sizes | ({hoped.batch: 1} if hoped.batch else {}))
        return {dim for dim, size in hoped.signatures.get(key or "", {}).items() if probe.sizes[dim] != size}

    def matches(probe: Probe) -> bool:
        try:
            outputs = run_encoder(hoped, signatures, probe.feed)
        except (WorkerError, BadInputError):
            return False
        return not any(
            compare(
                name, outputs[name].astype(values.dtype), values, tolerance,
                expectations.scales.get(name, 0), probe.undefined.get(name),
            ).problem
            for name, values in (probe.expected or {}).items()
        )  # fmt: skip

    right, wrong = set[str](), set[str]()
    for probe in sorted(expectations.probes, key=lambda probe: (len(stretched(probe)), probe.volume)):
        if not probe.expected or not (dims := stretched(probe)) or dims & wrong:
            continue
        if dims - {hoped.batch} and has_own_padding(hoped, probe.feed):
            continue
        if matches(probe):
            right |= dims
        else:
            wrong |= dims - {hoped.batch} or dims
    allowed = right - wrong
    return replace(
        hoped, batch=hoped.batch if hoped.batch in allowed else None, padded=[d for d in hoped.padded if d in allowed]
    )


def _describe(shown: Manifest, batch: str | None, lengths: list[str]) -> list[str]:
    notes = []
    for dim in lengths:
        sizes = [own[dim] for own in shown.signatures.values()]
        if dim in shown.padded:
            notes.append(
                f"it serves any {dim} up to {sizes[-1]}: padding was shown not to change the original's results"
            )
        else:
            notes.append(
                f"it serves only the exact sizes {dim} = {', '.join(map(str, sizes))}: padding was not shown to "
                "leave the original's results unchanged. --static-lengths and -ois choose the sizes"
            )
    if any(port.usual is not None for port in shown.inputs.values()):
        notes.append(
            "a text with padding of its own is taken at a signature's size only: more would change its results"
        )
    if batch and not shown.batch:
        notes.append(f"it serves only {batch} = 1: rows were not shown to be independent. -b fixes another size")
    return notes
