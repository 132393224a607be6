"""Present an artifact under the ONNX model's names and axis order."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from ..ir.signature import Signature, artifact_names, to_channels_last
from ..runtime.runner import Port, Runner, Tensors


class InterfaceError(Exception):
    """The artifact's inputs or outputs are not the model's."""


def _plain(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", re.sub(r"^(serving_default_|wa/)|(:|__)\d+$", "", name).lower())


def _fits(ours: Port, theirs: Port, moved: bool) -> bool:
    if ours.shape is None or theirs.shape is None:
        return not moved
    if len(ours.shape) != len(theirs.shape) or (moved and len(ours.shape) < 3):
        return False
    shape = [ours.shape[axis] for axis in to_channels_last(len(ours.shape))] if moved else ours.shape
    return all(a is None or b is None or a == b for a, b in zip(shape, theirs.shape, strict=True))


def _is_moved(ours: Port, theirs: Port) -> bool:
    """Channels-last only where the declared dims say so: the same static dims at the moved places."""
    if not _fits(ours, theirs, True) or ours.shape == theirs.shape or ours.shape is None:
        return False
    return (
        not _fits(ours, theirs, False)
        or tuple(ours.shape[axis] for axis in to_channels_last(len(ours.shape))) == theirs.shape
    )


def _match(side: str, ours: Mapping[str, Port], theirs: Mapping[str, Port]) -> dict[str, str]:
    """By name, then by name without punctuation, then by a type and shape that only one of those left has."""
    mapped, matched = artifact_names(ours), dict[str, str]()
    tests = [
        lambda a, b: b == mapped[a],
        lambda a, b: a == b,
        lambda a, b: _plain(a) == _plain(b),
        lambda a, b: (
            theirs[b].dtype in (ours[a].dtype, "", "int32")
            and (_fits(ours[a], theirs[b], False) or _fits(ours[a], theirs[b], True))
        ),
    ]
    for test in tests:
        left, free = [a for a in ours if a not in matched], [b for b in theirs if b not in matched.values()]
        pairs = [(a, b) for a in left for b in free if test(a, b)]
        matched |= {a: b for a, b in pairs if sum(a == x or b == y for x, y in pairs) == 1}
    if missing := [name for name in ours if name not in matched]:
        raise InterfaceError(f"no {side} can be told to be {missing[0]!r} among {sorted(theirs)}")
    return matched


def _by_position(ours: Mapping[str, Port], theirs: Mapping[str, Port]) -> dict[str, str]:
    """onnx2tf's command calls a SavedModel's outputs output_0, output_1 and so on, in the model's order."""
    numbered = {name: f"output_{position}" for position, name in enumerate(ours)}
    return numbered if set(theirs) == set(numbered.values()) and set(theirs) != set(ours) else {}


class AdaptedRunner:
    """With a signature the artifact must be exactly that; without, it is someone else's, and is matched up."""

    def __init__(
        self,
        runner: Runner,
        inputs: Mapping[str, Port],
        outputs: Mapping[str, Port],
        signature: Signature | None,
        narrow: bool,
    ) -> None:
        self.runner, self.narrow, self.notes = runner, narrow, list[str]()
        theirs, self.vectors = runner.interface, set[str]()
        if signature is None:
            numbered = _by_position(outputs, theirs.outputs)
            names = _match("input", inputs, theirs.inputs), numbered or _match("output", outputs, theirs.outputs)
            sides = zip(names, (inputs, outputs), (theirs.inputs, theirs.outputs), strict=True)
            moved = {a for found, ours, other in sides for a, b in found.items() if _is_moved(ours[a], other[b])}
            signature = Signature(*names, frozenset(moved))
            renamed = signature.renamed.items()
            self.notes += [f"took its {new!r} for {old!r}" for old, new in renamed if old not in numbered]
            if numbered:
                pairs = ", ".join(f"{new} for {old!r}" for old, new in numbered.items())
                self.notes.append(f"its outputs are only numbered, so they were matched by position: {pairs}")
            self.vectors = {
                name
                for name, port in inputs.items()
                if port.shape == () and len(theirs.inputs[signature.inputs[name]].shape or ()) == 1
            }
            self.notes += [f"passed the scalar {name!r} as a vector of one" for name in sorted(self.vectors)]
            self.notes += [f"took {name!r} to be channels-last" for name in sorted(moved)]
        self.signature, self.dtypes = signature, {name: port.dtype for name, port in outputs.items()}
        if set(signature.inputs.values()) != set(theirs.inputs):
            raise InterfaceError(f"its inputs are {sorted(theirs.inputs)}, not {sorted(signature.inputs.values())}")
        for name, port in inputs.items():
            if (dtype := theirs.inputs[signature.inputs[name]].dtype) != self._carried(np.dtype(port.dtype)).name:
                raise InterfaceError(f"its input {name!r} is {dtype}, not {port.dtype}")

    def _carried(self, dtype: np.dtype) -> np.dtype:
        """TF.js has only float32, int32 and bool."""
        return (
            np.dtype({"f": np.float32, "i": np.int32, "u": np.int32}.get(dtype.kind, dtype)) if self.narrow else dtype
        )

    def run(self, feed: Tensors) -> Tensors:
        signature, sent = self.signature, {}
        for name, values in feed.items():
            values = values.transpose(to_channels_last(values.ndim)) if name in signature.channels_last else values
            values = values.reshape(1) if name in self.vectors else values
            sent[signature.inputs[name]] = np.asarray(values, self._carried(values.dtype), order="C")
        received, results = self.runner.run(sent), {}
        for name, theirs in signature.outputs.items():
            if theirs not in received:
                continue
            values = received[theirs]
            if name in signature.channels_last and values.ndim > 2:
                values = np.moveaxis(values, -1, 1)
            if (
                self.narrow
                and self.dtypes[name] != "None"
                and values.dtype == self._carried(np.dtype(self.dtypes[name]))
            ):
                values = values.astype(self.dtypes[name], copy=False)
            results[name] = values
        return results
