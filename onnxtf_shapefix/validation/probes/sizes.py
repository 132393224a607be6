"""Choose the sizes to probe at: where conversions go wrong, within what the model allows."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...analysis.roles import batch_dims, empty_dims
from ...analysis.shapes import expr as ex
from ...analysis.shapes.analysis import Analysis
from ...analysis.shapes.facts import Constraint
from ...ir.model import all_nodes
from .cost import CostModel

Sizes = dict[str, int]
_SHORT = (2, 3, 7, 8, 13, 16, 31)
_BATCHES = (2, 1, 3, 2, 1, 5)
_COMPANIONS = (5, 3, 11, 6, 9)  # for the other dims, while one is long
_LONG = 257
_LARGE_BATCHES = (_LONG, 67, 17)
_JOINT_LIMIT = 128  # up to here, all dims grow together
_STATIC_LIMIT = 1024
_LONGEST = 8192
_CHEAP_BYTES = 1 << 29
# A probe may compute this many values, which takes a second or two, or else so many times those of a long one.
_CHEAP_WORK = 500_000_000
_TIMES_A_LONG_PROBE = 16
_SEARCH = 1 << 16
_STEPWISE = {"Loop", "Scan", "LSTM", "GRU", "RNN"}


@dataclass(frozen=True)
class Choice:
    sizes: Sizes
    label: str
    past_bound: bool = False
    long_dim: str | None = None
    length: int | None = None  # the entry of --lengths that it serves
    optional: bool = False  # the original is expected to refuse it
    is_requested: bool = False  # by the user, so it is run however long it takes

    @property
    def is_ordinary(self) -> bool:
        return not (self.past_bound or self.long_dim)


class SizePlanner:
    def __init__(self, analysis: Analysis, more_rules: Sequence[Constraint] = ()) -> None:
        self.analysis = analysis
        self.dependent = analysis.dependent_dims()
        self.free = [name for name in analysis.dims.places if name not in self.dependent]
        self.batches = [name for name in self.free if name in batch_dims(analysis)]
        self.lengths = [name for name in self.free if name not in self.batches]
        self.caches = set[str]().union(*(empty_dims(analysis, tensor) for tensor in analysis.model.graph.inputs))
        rules = dict.fromkeys([*analysis.requirements, *analysis.relations, *more_rules])
        excesses = [(ex.substitute(rule.excess, self.dependent), rule.equality) for rule in rules]
        self.rules = [Constraint(excess, equality) for excess, equality in excesses if isinstance(excess, ex.Expr)]

    def complete(self, sizes: Mapping[str, int]) -> Sizes:
        values = dict(sizes) | {
            name: ex.substitute(formula, sizes) for name, formula in self.dependent.items() if name not in sizes
        }
        return {name: size for name in self.analysis.dims.places if isinstance(size := values.get(name), int)}

    def floor(self, name: str) -> int:
        return 0 if name in self.caches else 1

    def allowed(self, sizes: Mapping[str, int]) -> bool:
        return all(rule.holds(sizes) for rule in self.rules)

    def nearest(self, wanted: Mapping[str, int], keep: Sequence[str] = ()) -> Sizes | None:
        """The closest sizes that the model allows. Dims in `keep` move last."""
        sizes = {name: self._nearest_alone(name, wanted[name]) for name in self.free}
        for name in sorted(self.free, key=lambda name: (name in keep, name in self.batches)):
            broken = [rule for rule in self.rules if not rule.holds(sizes) and name in ex.symbols(rule.excess)]
            involved = [rule for rule in self.rules if rule.holds(sizes) or rule in broken]
            for size in self._around(name, sizes[name], 1024 if broken else 0):
                if all(rule.holds(sizes | {name: size}) for rule in involved):
                    sizes[name] = size
                    break
        return sizes if self.allowed(sizes) else None

    def _around(self, name: str, size: int, distance: int) -> Iterator[int]:
        nearby = (size + sign * step for step in range(distance + 1) for sign in (1, -1))
        return (candidate for candidate in nearby if candidate >= self.floor(name))

    def _nearest_alone(self, name: str, size: int) -> int:
        own = [rule for rule in self.rules if ex.symbols(rule.excess) == {name}]
        low, high = self.analysis.facts.interval(ex.symbol(name))
        size = int(min(max(size, low), high))
        return next((n for n in self._around(name, size, 2048) if all(rule.holds({name: n}) for rule in own)), size)

    def smallest(self) -> Sizes:
        wanted = {name: self.floor(name) for name in self.free}
        return self.nearest(wanted) or wanted

    def with_companions(self, **given: int) -> Sizes:
        """Small sizes, all different, for the dims that are not given."""
        least, others = self.smallest(), itertools.cycle(_COMPANIONS)
        return {name: least[name] + (0 if name in self.batches else next(others) - 1) for name in self.free} | given

    def automatic(self) -> list[Choice]:
        least = self.smallest()
        short = {name: self._candidates(name, least[name]) for name in self.lengths}
        wanted = [(least, "shortest", "")]
        for turn in range(max([len(_BATCHES) * bool(self.batches), *(len(sizes) for sizes, _ in short.values())])):
            sizes = {name: _BATCHES[(turn + index) % len(_BATCHES)] for index, name in enumerate(self.batches)}
            # Each dim walks its list from a different start, so that independent dims differ.
            sizes |= {name: values[(turn + 2 * i) % len(values)] for i, (name, (values, _)) in enumerate(short.items())}
            wanted.append((sizes, "", ""))
        for name in self.lengths:
            if len(self.lengths) > 1:  # an empty cache with a prompt, one token with a filled cache
                wanted.append(
                    (
                        self.with_companions(**{name: least[name]}, **dict.fromkeys(self.batches, 2)),
                        f"shortest {name}",
                        name,
                    )
                )
            wanted += [(self.with_companions(**{name: size}), label, name) for size, label in short[name][1].items()]
        for name in self.batches:
            static = [size for size in self._static_dims() if size <= 64][:2]
            wanted += [(self.with_companions(**{name: size}), "batch equals a static dim", name) for size in static]
            wanted += [
                (self.with_companions(**{name: size}), "near a threshold", name)
                for size in self._thresholds(name)
                if 5 < size <= _JOINT_LIMIT
            ]
        found = [(self.nearest(sizes, [name]), label) for sizes, label, name in wanted]
        choices = [Choice(sizes, label) for sizes, label in found if sizes is not None]
        return [
            *_distinct([*choices, *self._long(least), *self._far()]),
            *self._large_batches(least),
            *self.past_bounds(),
        ]

    def _large_batches(self, least: Sizes) -> list[Choice]:
        """A large batch and then a usual one. Runtimes keep memory plans, and one for length 1 must not outlive it."""
        choices = []
        if self.batches and not self.lengths:  # its only axis may be a sequence after all
            large = (self.nearest(dict.fromkeys(self.batches, size)) for size in _LARGE_BATCHES)
            cheap = (sizes for sizes in large if sizes and self.work_needed(sizes) < _CHEAP_WORK // 10)
            return [Choice(sizes, "large batch") for sizes in itertools.islice(cheap, 1)]
        for turn, name in enumerate(self.lengths if self.batches else ()):
            wide = self.with_companions(**{name: least[name]}, **dict.fromkeys(self.batches, 67 + turn))
            usual = self.with_companions(**{name: least[name] + 3}, **dict.fromkeys(self.batches, 2))
            found = [(self.nearest(wide, [name]), "large batch"), (self.nearest(usual), "after a large batch")]
            choices += [
                Choice(sizes, label) for sizes, label in found if sizes and self.memory_needed(sizes) < _CHEAP_BYTES
            ]
        return choices

    def requested(self, lengths: Sequence[int], dims: Mapping[str, Sequence[int]]) -> list[Choice]:
        """Exactly these sizes. Dims that are not mentioned still vary."""
        lists = {name: lengths for name in self.lengths if lengths and name not in self.caches} | dict(dims)
        if lengths and not lists:
            lists = dict.fromkeys(self.free, lengths)
        choices = []
        for turn in range(max(2, *map(len, lists.values()))):
            given = {
                name: values[(turn + i * (name not in dims)) % len(values)]
                for i, (name, values) in enumerate(lists.items())
            }
            large = max(given.values()) > _JOINT_LIMIT and turn > 1
            rest = dict.fromkeys(self.batches, 1 if large else _BATCHES[turn % 2])
            rest |= {name: (self.floor(name), *_COMPANIONS)[(turn + i) % 6] for i, name in enumerate(self.lengths)}
            sizes = (self.nearest(rest | given, list(given)) or rest) | given
            beyond = any(rule.is_upper_bound and not rule.holds(sizes) for rule in self.rules)
            length = lengths[turn % len(lengths)] if lengths else None
            choices.append(
                Choice(sizes, f"length {length}" if lengths else "requested", beyond, length=length, is_requested=True)
            )
        return _distinct(choices)

    def _candidates(self, name: str, least: int) -> tuple[list[int], dict[int, str]]:
        """Short sizes to try together with other dims', and long ones to try alone."""
        special = dict.fromkeys(self._static_dims(), "equals a static dim") | dict.fromkeys(
            self._thresholds(name), "near a threshold"
        )
        # A model that needs 400 samples has nothing to say about 7.
        plain = [least + size - 1 for size in _SHORT] + ([2 * least + 1, 3 * least + 2] if least > 8 else [])
        high = self.analysis.facts.interval(ex.symbol(name))[1]
        special = {size: label for size, label in special.items() if least <= size <= min(high, _LONGEST)}
        short = sorted({*plain, *(size for size in special if size <= _JOINT_LIMIT)})
        return short, {size: label for size, label in special.items() if size > _JOINT_LIMIT}

    def _static_dims(self) -> list[int]:
        """Heads, head size, width and the like: the static dims that dynamic tensors have most often."""
        counts: Counter[int] = Counter()
        for info in self.analysis.infos.values():
            if info.shape and info.constant is None and not all(isinstance(dim, int) for dim in info.shape):
                counts.update(dim for dim in info.shape if isinstance(dim, int) and 1 < dim <= _STATIC_LIMIT)
        return [size for size, _ in counts.most_common(8)]

    def _thresholds(self, name: str) -> list[int]:
        base, sizes = self.with_companions(), list[int]()
        others = {other: size for other, size in base.items() if other != name}
        scopes = [self.analysis.facts, *self.analysis.graph_facts.values()]
        for threshold in sorted({t for facts in scopes for t in facts.thresholds}, key=str):
            try:
                excess = ex.substitute(ex.substitute(threshold, self.dependent), others)
            except ZeroDivisionError:
                continue
            if (crossing := _first_change(excess, name)) is not None:
                sizes += [crossing - 1, crossing, crossing + 1]
        return list(dict.fromkeys(sizes))[:24]

    def _limit(self, name: str, sizes: Sizes) -> int | None:
        """The first size of this dim that a bound forbids."""
        others = {other: size for other, size in sizes.items() if other != name}
        limits = [_first_change(ex.substitute(rule.excess, others), name) for rule in self.rules if rule.is_upper_bound]
        return min((limit for limit in limits if limit is not None), default=None)

    def _long(self, least: Sizes) -> list[Choice]:
        choices = []
        for name in self.lengths:
            limit = self._limit(name, base := self.with_companions())
            long = _long_size(least[name])
            # A bound that is out of reach is still listed, so that the report shows it as skipped.
            sizes = (
                {long: "long"}
                if limit is None
                else {limit - 1: "at the bound"} | ({long: "long"} if limit > 8 * long else {})
            )
            if limit and self.work_needed(base | {name: limit - 1}) > self.most_work:
                cheap = self._longest_cheap(name, long, limit)
                sizes |= {cheap: "long"} if cheap > 2 * long else {}
            for size, label in sizes.items():
                if (found := self.nearest(base | {name: size}, [name])) is not None:
                    choices.append(Choice(found, label, long_dim=name if limit is None or label != "long" else None))
        return choices

    def _far(self) -> list[Choice]:
        """Past a distant threshold, such as the 30 seconds to which speech is cut, where that is quick to run."""
        if any(node.op in _STEPWISE for node in all_nodes(self.analysis.model.graph)):
            return []
        far = {name: max(self._thresholds(name), default=0) for name in self.lengths}
        wanted = [self.with_companions(**{name: size}) for name, size in far.items() if size > _LONGEST]
        cheap = [sizes for sizes in wanted if self.allowed(sizes) and self.memory_needed(sizes) < _CHEAP_BYTES]
        return [Choice(sizes, "past a distant threshold") for sizes in cheap]

    def past_bounds(self) -> list[Choice]:
        base = self.nearest(self.with_companions()) or self.smallest()
        limits = {name: self._limit(name, base) for name in self.free}
        return [
            Choice(base | {name: limit}, "past the bound", True) for name, limit in limits.items() if limit is not None
        ]

    def under_bounds(self) -> list[Choice]:
        """One under each least size. Should the original take that after all, an artifact has to as well."""
        least, usual = self.smallest(), self.nearest(self.with_companions()) or self.smallest()
        wanted = [usual | {name: least[name] - 1} for name in self.free if least[name] > self.floor(name)]
        exact = [rule for rule in self.rules if rule.equality]
        return [
            Choice(sizes, "under the bound", optional=True) for sizes in wanted if all(r.holds(sizes) for r in exact)
        ]

    @cached_property
    def _cost(self) -> CostModel:
        return CostModel(self.analysis)

    def memory_needed(self, sizes: Sizes) -> int:
        return self._cost.peak_bytes(self.complete(sizes))

    def work_needed(self, sizes: Sizes) -> int:
        return self._cost.values_computed(self.complete(sizes))

    @cached_property
    def most_work(self) -> int:
        """The most values that a probe may compute, unless the user asked for it."""
        least = self.smallest()
        long = (self.with_companions(**{name: _long_size(least[name])}) for name in self.lengths)
        return max([_CHEAP_WORK, *(_TIMES_A_LONG_PROBE * self.work_needed(sizes) for sizes in long)])

    def _longest_cheap(self, name: str, low: int, high: int) -> int:
        base = self.with_companions()
        return low + bisect.bisect(range(low + 1, high), _CHEAP_WORK, key=lambda n: self.work_needed(base | {name: n}))


def _long_size(least: int) -> int:
    return max(_LONG, 8 * least + 1)


def _first_change(excess: ex.Dim, name: str) -> int | None:
    """The least size at which `excess >= 0` changes its truth, found by bisection."""
    if ex.symbols(excess) != {name}:
        return None

    def truth(size: int) -> bool:
        return Constraint(excess, False).holds({name: size})  # type: ignore[arg-type]

    low, high = 1, _SEARCH << 8
    if truth(low) == truth(high):
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if truth(middle) == truth(low) else (low, middle)
    return high


def _distinct(choices: list[Choice]) -> list[Choice]:
    """One for each set of sizes; the later label is the more telling."""
    return list({tuple(sorted(choice.sizes.items())): choice for choice in choices}.values())
