"""Put into words what a repair rests on, and how to settle it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

from ...results import Assumption
from .choices import Question

FEED_ADVICE = (
    "give the source model's answers at a shorter and a much longer size: "
    "--feed FILE.npz, with arrays named after the inputs and the outputs"
)
_SHOWN_READINGS = 2


def listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


def reading_flag(key: str, number: int) -> str:
    return f"--reading {shlex.quote(f'{key}={number}')}"


def list_assumptions(
    traced: Mapping[str, int], questions: Sequence[Question], confirmed: Sequence[Mapping[str, int]]
) -> list[Assumption]:
    """`confirmed` has the other sizes at which the repair gives the user's true answers."""
    groups: dict[tuple[object, ...], list[Question]] = {}
    for question in questions:
        if question.kind == "number" and not question.answered_by:
            groups.setdefault(("numbers",), []).append(question)
        elif not question.is_open:
            groups.setdefault((question.wording, question.taken, question.answered_by), []).append(question)
    return [*(_of_nodes(group, bool(confirmed)) for group in groups.values()), _of_lengths(traced, confirmed)]


def _of_lengths(traced: Mapping[str, int], confirmed: Sequence[Mapping[str, int]]) -> Assumption:
    statement = (
        f"sizes other than {'; '.join(map(listed, [traced, *confirmed]))} rest on the repair: a branch on the size in "
        "the source, or a factor that was folded into weights, leaves no trace"
    )
    if confirmed:
        return Assumption("lengths", statement, [], "All this agrees with the true answers of --feed.")
    return Assumption("lengths", statement, [], f"To settle all this, {FEED_ADVICE}.")


def _of_nodes(group: list[Question], is_confirmed: bool) -> Assumption:
    first, nodes = group[0], list(dict.fromkeys(question.node for question in group))
    statement = f"{first.op}, {first.frozen}: {first.readings[first.taken]}"
    if first.answered_by == "flag":
        return Assumption("reading", statement, nodes, "Chosen with --reading.")
    if first.answered_by == "answers":
        return Assumption("reading", statement, nodes, "Chosen by the true answers of --feed.")
    if first.kind == "number":
        numbers = dict.fromkeys(question.readings[0] for question in group)
        statement = f"these numbers do not depend on the size: {', '.join(numbers)}"
    others = list(enumerate(first.readings, 1))[1 : 1 + _SHOWN_READINGS]
    flags = "; ".join(f"{reading_flag(first.key, number)} for {text}" for number, text in others)
    return Assumption(first.kind, statement, nodes, f"Otherwise: {flags}" if flags and not is_confirmed else "")
