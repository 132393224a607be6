"""The probes of a model: sizes, values, and which path through it they take."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...analysis.dataflow import Flow
from ...analysis.roles import find_roles
from ...analysis.shapes.analysis import Analysis, analyse
from ...errors import BadInputError
from ...ir.interface_edits import find_input, unknown_name
from ...options import Options
from ...runtime.runner import Tensors
from ...system.resources import usable_memory
from .domains import find_domains
from .feeds import Padding, make_feed, read_feed, sizes_of
from .settings import find_settings
from .sizes import Choice, SizePlanner, Sizes

_PADDINGS: tuple[Padding, ...] = ("none", "right", "left")
_STATIC_INPUTS = 3
_SAMPLES = 4
# However much memory there is: past this, one probe takes minutes.
_MOST_BYTES = 6 << 30


class CoverageGoal(NamedTuple):
    """Something that the probes have to reach; the fields are those of results.Coverage."""

    kind: str
    name: str
    outcome: str

    def __str__(self) -> str:
        phrases = {
            "output": f"{self.outcome} in the output {self.name!r}",
            "branch": f"the {self.outcome} branch of {self.name!r}",
            "loop": f"the body of the loop {self.name!r}",
            "comparison": f"the {self.outcome} side of {self.name!r}",
            "size": f"a result of {self.name!r} that is {self.outcome}",
            "expert": f"expert {self.outcome} of the router {self.name!r}",
        }
        return phrases[self.kind]


@dataclass
class PlannedProbe:
    """The part of a probe that is planned."""

    sizes: Sizes
    label: str
    feed: Tensors
    past_bound: bool = False
    long_dim: str | None = None
    skipped: str = ""
    flags: dict[str, int] = field(default_factory=dict)
    length: int | None = None  # the entry of --lengths that it serves
    is_given: bool = False  # by the user, with --feed
    answers: Tensors = field(default_factory=dict)  # the true ones, where the user gave them
    is_padded: bool = False
    edge_inputs: list[str] = field(default_factory=list)  # the inputs that were given unusual values
    optional: bool = False  # it is left out if the original refuses it
    may_raise: bool = False  # an input is empty, so the artifact may refuse it, but must not answer wrongly


@dataclass
class Probe(PlannedProbe):
    evidence: str = "original"
    expected: Tensors | None = None
    refusal: str = ""
    undefined: Tensors = field(default_factory=dict)  # where an output has no defined value
    partial: bool = False  # only some outputs have an expected value
    last_positions: dict[str, int] = field(default_factory=dict)  # the axis of each output that is cut to its last row
    noisy: dict[str, bool] = field(default_factory=dict)  # outputs that random numbers reach, and whether in size too
    reaches: list[CoverageGoal] = field(default_factory=list)  # as far as that was looked into
    seconds: float = 0.0
    is_teacher_forced: bool = False  # the original was fed the artifact's intermediate values
    # By output, and measured only when they matter: see reference/sensitivity.py and reference/ties.py.
    sensitivity: dict[str, float] = field(default_factory=dict)
    quiet_sensitivity: dict[str, float] = field(default_factory=dict)
    ties: Tensors = field(default_factory=dict)
    tie_counts: dict[str, int] = field(default_factory=dict)
    tie_shapes: dict[str, list[list[int]]] = field(default_factory=dict)

    @property
    def volume(self) -> int:
        return math.prod(size + 1 for size in self.sizes.values())

    @property
    def may_be_ill_conditioned(self) -> bool:
        """Whether the original's own rounding errors may be beyond any allowance, so that the probe says nothing."""
        return bool(self.edge_inputs) or self.is_teacher_forced

    def as_expected(self, outputs: Tensors) -> Tensors:
        cut = {name: axis for name, axis in self.last_positions.items() if name in outputs and outputs[name].size}
        return outputs | {name: outputs[name].take([-1], axis) for name, axis in cut.items()}

    def unanswered(self) -> Probe:
        return Probe(**{planned.name: getattr(self, planned.name) for planned in fields(PlannedProbe)})

    def variation(self, label: str, feed: Tensors) -> Probe:
        """The same sizes with other values."""
        label = ", ".join(filter(None, [self.label, label]))
        return replace(self.unanswered(), label=label, feed=feed, long_dim=None, is_given=False, answers={})


class Scenario:
    """One setting of the model's flags. Each may select a branch with bounds and relations of its own."""

    def __init__(self, analysis: Analysis, flags: dict[str, int], options: Options) -> None:
        shapes, dtypes = analysis.dims.shapes, {tensor.name: tensor.dtype for tensor in analysis.model.graph.inputs}
        self.values = {name: np.full([1] * len(shapes[name]), value, dtypes[name]) for name, value in flags.items()}
        self.analysis = analyse(analysis.model, self.values) if flags else analysis
        self.flags, self.options = flags, options
        self.roles, self.planner = find_roles(self.analysis), SizePlanner(self.analysis)
        self.flow = Flow(self.analysis)
        self.domains = find_domains(self.flow, [name for name, role in self.roles.items() if role.kind == "reals"])
        self.state_fillers: list[Callable[[Tensors], None]] = []  # see reference/real_states.py

    def probe(self, choice: Choice, padding: Padding = "none", repeat: int = 0) -> Probe:
        sizes = self.planner.complete(choice.sizes)
        has_mask = any(role.kind in ("mask", "bias") for role in self.roles.values())
        notes = [
            choice.label,
            f"{padding}-padded" * (has_mask and padding != "none"),
            *(f"{k}={v}" for k, v in self.flags.items()),
        ]
        probe = Probe(sizes, ", ".join(filter(None, notes)), {}, choice.past_bound, choice.long_dim, flags=self.flags)
        probe.length, probe.optional, probe.is_padded = choice.length, choice.optional, has_mask and padding != "none"
        probe.skipped = self._reason_to_skip(choice, sizes)
        if probe.skipped:
            return probe
        # Seeded by the sizes, so a probe is the same whatever other probes there are.
        random = np.random.default_rng([self.options.seed, repeat, zlib.crc32(repr(sorted(sizes.items())).encode())])
        probe.feed = make_feed(
            self.analysis, self.roles, sizes, self.past(sizes), padding if has_mask else "none", random
        )
        for name, domain in self.domains.items():
            probe.feed[name] = np.asarray(domain(probe.feed[name]), probe.feed[name].dtype)
        for fill in self.state_fillers:
            fill(probe.feed)
        for name, value in self.options.value_hints.items():
            for key in probe.feed if name == "*" else [name]:
                if name != "*" or key not in self.options.value_hints:
                    probe.feed[key] = np.full_like(probe.feed[key], value)
        probe.feed |= self.values
        return probe

    def _reason_to_skip(self, choice: Choice, sizes: Sizes) -> str:
        needed, room = self.planner.memory_needed(choice.sizes), min(usable_memory() // 2, _MOST_BYTES)
        if needed > room or min(sizes.values(), default=0) < 0:
            return f"it would need about {needed / 1e9:.1f} GB, and probes get {room / 1e9:.1f}"
        is_optional = self.planner.lengths and not choice.is_requested
        if is_optional and (work := self.planner.work_needed(choice.sizes)) > self.planner.most_work:
            return f"it would compute about {work / 1e9:.1f} billion values; ask for it with --lengths or --dim"
        return ""

    def past(self, sizes: Sizes) -> int:
        """The length of the cache, if this path reads it."""
        read = {
            name
            for info in self.analysis.infos.values()
            if info.shape
            for name in map(str, info.shape)
            if " + " in name
        }
        return max(
            (sizes[name] for name in self.planner.caches if any(name in text.split(" + ") for text in read)), default=0
        )

    def probes(self, extra: list[Choice]) -> list[Probe]:
        options, planner = self.options, self.planner
        if options.lengths or options.dims:
            choices = planner.requested(options.lengths, options.dims) if planner.free else []
        else:
            choices = planner.automatic()
        if not planner.free:
            return [self.probe(Choice({}, f"input {i + 1}"), _PADDINGS[i], i) for i in range(_STATIC_INPUTS)]
        probes = [
            self.probe(choice, "none" if choice.long_dim else _PADDINGS[i % 3])
            for i, choice in enumerate([*choices, *extra])
        ]
        if any(role.kind in ("mask", "bias") for role in self.roles.values()) and not (options.lengths or options.dims):
            batched = planner.nearest(planner.with_companions(**dict.fromkeys(planner.batches, 3)))
            probes += [self.probe(Choice(batched, ""), padding) for padding in _PADDINGS if batched]
            probes += self._decoding_steps()
        if not (options.lengths or options.dims):
            probes += map(self.probe, planner.under_bounds())
        return probes

    def _decoding_steps(self) -> list[Probe]:
        """One new token for each of several padded rows: some decoders take a batch with a cache in no other way."""
        planner = self.planner
        wanted = dict.fromkeys(planner.free, 1) | dict.fromkeys(planner.batches, 3) | dict.fromkeys(planner.caches, 7)
        sizes = planner.nearest(wanted) if planner.caches & set(planner.free) and planner.batches else None
        return [self.probe(Choice(sizes, "a decoding step"), padding) for padding in _PADDINGS[1:]] if sizes else []


def scenarios(analysis: Analysis, options: Options) -> list[Scenario]:
    hinted = analysis.dims.shapes if "*" in options.value_hints else options.value_hints
    return [Scenario(analysis, flags, options) for flags in find_settings(Flow(analysis), hinted)]


def check_requests(analysis: Analysis, options: Options) -> None:
    for name in options.dims:
        if name not in analysis.dims.places:
            raise unknown_name("dynamic dim", name, analysis.dims.places)
    for name in (*options.shape_hints, *(name for name in options.value_hints if name != "*")):
        find_input(analysis.model, name)
    for name, shape in options.shape_hints.items():
        if len(shape) != len(analysis.dims.shapes[name]):
            raise BadInputError(f"-sh gives {name!r} {len(shape)} axes, but it has {len(analysis.dims.shapes[name])}.")
    for path in options.feeds:
        read_feed(Path(path), analysis)


def plan_probes(settings: list[Scenario], options: Options, traced: Sizes, samples: Sequence[Tensors]) -> list[Probe]:
    probes = []
    for scenario in settings:
        planner, extra = scenario.planner, []
        if hinted := sizes_of(scenario.analysis, {name: tuple(shape) for name, shape in options.shape_hints.items()}):
            extra.append(Choice(planner.with_companions(**hinted), "hinted", is_requested=True))
        if traced:
            sizes = planner.with_companions(**{name: size for name, size in traced.items() if name in planner.free})
            extra += [Choice(planner.nearest(sizes, list(traced)) or sizes, "as traced", is_requested=True)] * 3
        probes += scenario.probes(extra)
    probes += [_from_file(settings[0].analysis, Path(path)) for path in options.feeds]
    probes += [
        _from_sample(settings[0], feed, f"calibration sample {number}")
        for number, feed in enumerate(samples[:_SAMPLES], 1)
    ]
    return list({(tuple(probe.sizes.items()), probe.label): probe for probe in probes}.values())


def _sizes_in(analysis: Analysis, feed: Tensors) -> Sizes:
    return sizes_of(analysis, {name: values.shape for name, values in feed.items()})


def _from_sample(scenario: Scenario, sample: Tensors, label: str) -> Probe:
    """A probe from a calibration sample. The inputs that it lacks are made up."""
    sizes, planner = _sizes_in(scenario.analysis, sample), scenario.planner
    if len(sample) == len(scenario.roles):
        return Probe(sizes, label, sample)
    given = {name: size for name, size in sizes.items() if name in planner.free}
    wanted = planner.with_companions(**given)
    probe = scenario.probe(Choice(planner.nearest(wanted, list(given)) or wanted, label, is_requested=True))
    probe.feed = probe.feed and probe.feed | sample
    return probe


def _from_file(analysis: Analysis, path: Path) -> Probe:
    given = read_feed(path, analysis)
    sizes = _sizes_in(analysis, given.inputs)
    beyond = any(rule.is_upper_bound and not rule.holds(sizes) for rule in analysis.requirements)
    return Probe(sizes, str(path), given.inputs, past_bound=beyond, is_given=True, answers=given.answers)
