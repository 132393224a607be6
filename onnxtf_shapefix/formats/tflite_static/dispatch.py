"""Run inputs of any size on fixed shapes: read the dims, run each row, pad, and cut back. model.mjs does the same."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np

from ...errors import BadInputError
from ...runtime.runner import Tensors
from .manifest import Manifest, ManifestPort, evaluate

Sizes = dict[str, int]


class Signatures(Protocol):
    """A loaded file."""

    def input_shapes(self, key: str) -> Mapping[str, Sequence[int]]: ...

    def call(self, key: str, feed: Tensors) -> Tensors: ...


def call_checked(manifest: Manifest, signatures: Signatures, key: str, known: Tensors) -> Tensors:
    """Call a signature with those of the known inputs that it takes. Raise if its check value does not come back."""
    check = manifest.check if manifest.check and manifest.check.input in signatures.input_shapes(key) else None
    known = known | {check.input: np.ones(1, np.float32)} if check else known
    if missing := [name for name in signatures.input_shapes(key) if name not in known]:
        raise BadInputError(f"the input {missing[0]!r} is missing.")
    outputs = signatures.call(key, {name: known[name] for name in signatures.input_shapes(key)})
    if check and outputs.pop(check.output).item() != 1:
        raise BadInputError("an index that the model computes from its inputs is out of range. Check their values.")
    return outputs


def read_sizes(manifest: Manifest, feed: Tensors, assumed: Mapping[str, int] = {}) -> Sizes:
    """The dims of these inputs, which must agree on them and meet the model's requirements."""
    sizes = dict(assumed)
    for name, values in feed.items():
        if name not in manifest.inputs:
            raise BadInputError(f"the model has no input {name!r}. It has: {', '.join(manifest.inputs)}.")
        pairs = zip(manifest.inputs[name].shape or (), values.shape, strict=False)
        sizes |= {dim: size for dim, size in pairs if isinstance(dim, str)}
    for name, values in feed.items():
        wanted = manifest.inputs[name].shape or []
        if values.ndim != len(wanted) or list(values.shape) != [evaluate(dim, sizes) for dim in wanted]:
            raise BadInputError(f"{name!r} has the shape {list(values.shape)}, which is not {wanted} with {sizes}.")
    for rule in manifest.requires:
        if (excess := evaluate(rule.excess, sizes)) < 0 or (rule.equality and excess):
            raise BadInputError(f"the model requires that {rule.text}, and was given {sizes}.")
    return sizes


def fit(values: np.ndarray, shape: Sequence[int], padding: float = 0) -> np.ndarray:
    """Padded or cut at the end of each axis."""
    if values.shape == tuple(shape):
        return values
    shared = tuple(slice(min(old, new)) for old, new in zip(values.shape, shape, strict=True))
    result = np.full(shape, padding, values.dtype)
    result[shared] = values[shared]
    return result


def padded(values: np.ndarray, port: ManifestPort, shape: Sequence[int]) -> np.ndarray:
    return fit(np.asarray(values, np.float32 if port.dtype == "float32" else np.int32), shape, port.padding)


def fit_inputs(manifest: Manifest, feed: Tensors, shapes: Mapping[str, Sequence[int]]) -> Tensors:
    """Those of the inputs that a signature takes, padded to its shapes."""
    return {name: padded(feed[name], manifest.inputs[name], shape) for name, shape in shapes.items() if name in feed}


def cut_back(values: np.ndarray, port: ManifestPort, sizes: Sizes) -> np.ndarray:
    dims = zip(port.shape or [None] * values.ndim, values.shape, strict=True)
    return np.asarray(fit(values, [given if dim is None else evaluate(dim, sizes) for dim, given in dims]), port.dtype)


def row_by_row(manifest: Manifest, feed: Tensors, sizes: Sizes, run: Callable[[Tensors, Sizes], Tensors]) -> Tensors:
    batch = manifest.batch
    if batch is None or sizes[batch] == 1:
        return run(feed, sizes)

    def row_of(name: str, row: int) -> np.ndarray:
        shape = manifest.inputs[name].shape or []
        return feed[name].take([row], shape.index(batch)) if batch in shape else feed[name]

    rows = [run({name: row_of(name, row) for name in feed}, sizes | {batch: 1}) for row in range(sizes[batch])]
    if not rows:
        raise BadInputError("the batch is empty.")
    shapes = {name: manifest.outputs[name].shape or [] for name in rows[0]}
    return {
        name: np.concatenate([row[name] for row in rows], shape.index(batch)) if batch in shape else rows[0][name]
        for name, shape in shapes.items()
    }


def choose_signature(manifest: Manifest, sizes: Sizes) -> str | None:
    def serves(own: Sizes) -> bool:
        return all(sizes[dim] == size or (sizes[dim] < size and dim in manifest.padded) for dim, size in own.items())

    return next((key for key, own in manifest.signatures.items() if serves(own)), None)


def run_encoder(manifest: Manifest, signatures: Signatures, feed: Tensors) -> Tensors:
    if missing := [name for name in manifest.inputs if name not in feed]:
        raise BadInputError(f"the input {missing[0]!r} is missing.")

    def run(row: Tensors, sizes: Sizes) -> Tensors:
        if (key := choose_signature(manifest, sizes)) is None:
            raise BadInputError(
                f"no signature takes {sizes}: they have {list(manifest.signatures.values())}, and "
                f"{', '.join(manifest.padded) or 'no dim'} may be padded. Convert again with --static-lengths."
            )
        has_own_padding = any(manifest.inputs[name].rules_out_padding(values) for name, values in row.items())
        if has_own_padding and any(sizes[d] != size for d, size in manifest.signatures[key].items()):
            raise BadInputError(
                f"this model takes a padded text only at the sizes {list(manifest.signatures.values())}. "
                "Give each text alone, without padding."
            )
        outputs = call_checked(manifest, signatures, key, fit_inputs(manifest, row, signatures.input_shapes(key)))
        return {name: cut_back(outputs[name], port, sizes) for name, port in manifest.outputs.items()}

    return row_by_row(manifest, feed, read_sizes(manifest, feed), run)
