"""The typed results of the package's functions. They hold plain data and import no runtime."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

REPORT_VERSION = 1
REPORT_NAME = "shapefix_report.json"
Verdict = Literal["passed", "failed", "unverified", "not validated"]
# refused: the original fails on this probe.  raised: past a bound the artifact fails too, as it should.
Status = Literal["match", "mismatch", "crash", "refused", "raised", "skipped"]
# values: some elements are out of tolerance.  overall: the output as a whole is.
Mismatch = Literal["missing", "shape", "dtype", "not finite", "values", "overall"]


@dataclass
class TensorSpec:
    name: str
    dtype: str
    shape: list[int | str] | None  # "?" for a dim that only run time knows
    purpose: str | None = None  # of a decoder's input: "tokens", "mask", "cache" and so on
    continues: str | None = None  # of a decoder's output: the cache whose next value it is


@dataclass
class Finding:
    """A Split, Reshape or Slice that depends on a dynamic dim."""

    node: str
    op: str
    expression: str


@dataclass
class FrozenNode:
    """A place where tracing turned a dim into a constant. More than one reading means that it is undecided."""

    node: str
    op: str
    frozen: str
    readings: list[str]


@dataclass
class Assumption:
    """Something that a result rests on, and that the model's file cannot prove."""

    kind: str  # "lengths", "window", "table", "formula", "number", "size" or "reading"
    statement: str
    nodes: list[str]  # none if it is about the whole model
    remedy: str  # how to settle it, or what has confirmed it


@dataclass
class Change:
    """What a rewrite did to a node, or why it left the node alone."""

    step: str
    node: str
    detail: str
    declined: bool = False


@dataclass
class Obstacle:
    """An operator, or a form of one, that cannot be converted to these formats."""

    operator: str
    nodes: list[str]
    formats: list[str]
    advice: str


@dataclass
class Inspection:
    model: str
    nodes: int
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    dims: list[str]
    bounds: list[str]
    relations: list[str]
    findings: list[Finding]
    frozen: list[FrozenNode] = field(default_factory=list)
    traced: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    version: int = REPORT_VERSION
    assumptions: list[Assumption] = field(default_factory=list)
    obstacles: list[Obstacle] = field(default_factory=list)


@dataclass
class OutputCheck:
    name: str
    problem: str | None = None
    error: float = 0.0  # the largest absolute difference
    rtol: float = 0.0
    atol: float = 0.0
    passing_atol: float = 0.0  # the least atol that passes, at this rtol
    undefined_positions: int = 0  # fully masked, so only required to be finite
    mismatch: Mismatch | None = None  # the kind of the problem
    share: float = 0.0  # the largest error as a share of that value's own tolerance: up to 1 passes
    ties: int = 0  # values that differ as the original's own do when its rounding changes
    relative_error: float | None = None  # RMS, as a fraction of the output, where that is what is limited
    relative_limit: float | None = None


@dataclass
class ProbeCheck:
    sizes: dict[str, int]
    label: str
    shapes: dict[str, list[int]]
    evidence: str
    status: Status
    message: str = ""
    outputs: list[OutputCheck] = field(default_factory=list)
    length: int | None = None  # the entry of --lengths that it was made for
    runner: str = ""  # named where it is not the format's usual one
    seconds: float = field(default=0.0, compare=False)  # wall time of one run of the artifact
    reference_seconds: float = field(default=0.0, compare=False)  # and of the original, in unoptimised onnxruntime


@dataclass(frozen=True)
class Objection:
    """A reason not to pass an artifact: a fault fails it, and a doubt leaves it unverified."""

    kind: Literal["fault", "doubt"]
    topic: str  # the check that raised it
    reason: str
    probe: int | None = None  # an index into the artifact's probes, if it concerns that one alone


@dataclass(frozen=True)
class Coverage:
    """One thing that the probes have to reach, and whether they did."""

    kind: Literal["output", "branch", "loop", "comparison", "size", "expert"]
    name: str  # of the output or the node
    case: str  # as in "then", "true" or "empty"
    reached: Literal["by probes", "cut out", "no"]


@dataclass
class Quality:
    """How far a lower-precision artifact is from the full-precision original, on its first float output."""

    output: str
    top1_agreement: float
    kl_divergence: float
    max_error: float
    measured_on: str = "the probes' random inputs"
    cosine_similarity: float | None = None  # the mean over rows
    perplexity: float | None = None  # on the user's text
    reference_perplexity: float | None = None  # the original's, on the same text
    metric: Literal["KL divergence", "1 - cosine"] = "KL divergence"  # the one that suits the output
    loss: float = 0.0
    limit: float | None = None  # None where the rounding is the model's own, or --min-agreement decides

    @property
    def figure(self) -> str:
        """The one figure that suits the output, with its limit."""
        if self.metric == "KL divergence":
            return f"KL {self.kl_divergence:.2g}" + ("" if self.limit is None else f" (limit {self.limit:g})")
        return f"cosine {1 - self.loss:.4f}" + ("" if self.limit is None else f" (at least {1 - self.limit:g})")

    def __str__(self) -> str:
        text = f"{self.output}: {self.figure}, on {self.measured_on}"
        if self.perplexity and self.reference_perplexity:
            text += f"; perplexity {self.perplexity:.2f} against {self.reference_perplexity:.2f}"
        return text


@dataclass
class Generation:
    steps: int
    tokens: list[int]
    outcome: Literal["same", "near tie", "fault"]
    first_difference: int | None = None
    message: str = ""


@dataclass
class Fault:
    """The first ONNX node whose converted result is wrong, at the smallest failing sizes."""

    node: str
    op: str
    sizes: dict[str, int]
    expected_shape: list[int] | None
    actual_shape: list[int] | None
    problem: str
    reproducer: str


@dataclass
class CheckResult:
    """The outcome of one of the comparisons or other checks that an artifact went through."""

    name: str
    strategy: str  # empty for the checks that follow every strategy
    verdict: Verdict
    reason: str
    superseded: bool  # values differed and another strategy took over, so it does not count
    probes: list[ProbeCheck]  # empty where they are the artifact's own


@dataclass
class ArtifactCheck:
    format: str
    path: str
    verdict: Verdict
    reason: str = ""
    probes: list[ProbeCheck] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    quality: Quality | None = None
    generation: Generation | None = None
    fault: Fault | None = None
    size: int | None = None  # bytes on disk
    usage: str = ""  # code that calls it
    objections: list[Objection] = field(default_factory=list)  # all that the verdict rests on
    coverage: list[Coverage] = field(default_factory=list)
    checks: list[CheckResult] = field(default_factory=list)


@dataclass
class Report:
    inspection: Inspection
    artifacts: list[ArtifactCheck]
    changes: list[Change] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    seed: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    version: int = REPORT_VERSION
    stale: list[str] = field(default_factory=list)  # artifacts in the output folder that this run did not write
    onnx2tf_arguments: list[str] = field(default_factory=list)  # after `fix --for`: its flags, but for -i and -o
    set_aside: list[str] = field(default_factory=list)  # where other tools' files went, which were in the way
    encoder: Inspection | None = None  # of a pair; `inspection` is then the decoder's, and each artifact holds both

    @property
    def verdict(self) -> Verdict:
        verdicts = {artifact.verdict for artifact in self.artifacts}
        order: list[Verdict] = ["failed", "unverified", "not validated", "passed"]
        return next((verdict for verdict in order if verdict in verdicts), "unverified")

    @property
    def assumptions(self) -> list[Assumption]:
        return self.inspection.assumptions

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"


@dataclass
class FixResult:
    path: str
    nodes: int
    report: Report


@dataclass
class Outcome:
    """How the command ended for one model."""

    model: Path
    exit_code: int
    report: Report | None = None
    error: str = ""


class Stage(str):
    """A progress message that opens a stage, as opposed to a step within one."""
