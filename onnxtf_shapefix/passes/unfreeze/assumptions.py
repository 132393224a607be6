"""Put into words what a repair rests on, and how to settle it."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence

from ...results import Assumption
from .ambiguities import Ambiguity, Assumed, ChosenBy

FEED_ADVICE = (
    "give the source model's outputs at a shorter and a much longer size: "
    "--feed FILE.npz, with arrays named after the inputs and the outputs"
)
_SHOWN_CANDIDATES = 2


def listed(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in sizes.items())


def reading_flag(key: str, number: int) -> str:
    return f"--reading {shlex.quote(f'{key}={number}')}"


def list_assumptions(
    traced: Mapping[str, int], ambiguities: Sequence[Ambiguity], confirmed: Sequence[Mapping[str, int]]
) -> list[Assumption]:
    """One entry for each ambiguity. `confirmed` has the sizes at which the repair gives the outputs of --feed."""
    return [*(_of_nodes(group, bool(confirmed)) for group in _grouped(ambiguities)), _of_lengths(traced, confirmed)]


def list_evidence(
    ambiguities: Sequence[Ambiguity], evidence: Mapping[str, str], limits: Mapping[str, int]
) -> list[Assumption]:
    """For a model that is limited to the sizes that evidence covers: the choices made, and how far each dim goes."""
    chosen = [_of_nodes(group, True) for group in _grouped(ambiguities) if group[0].chosen_by]
    covered = [
        f"{dim} <= {limits[dim]}, by {source}" if dim in limits else f"any {dim}, by {source}"
        for dim, source in evidence.items()
    ]
    remedy = "A larger size raises an error. To allow it, add a --feed with the source model's outputs at that size."
    return [*chosen, Assumption("lengths", f"evidence covers {'; '.join(covered)}", [], remedy if limits else "")]


def _grouped(ambiguities: Sequence[Ambiguity]) -> list[list[Ambiguity]]:
    """The decided ambiguities, each with its like in the other layers."""
    groups: dict[tuple[object, ...], list[Ambiguity]] = {}
    for ambiguity in ambiguities:
        if ambiguity.assumed is Assumed.NUMBER and not ambiguity.chosen_by:
            groups.setdefault(("numbers",), []).append(ambiguity)
        elif not ambiguity.is_undecided:
            groups.setdefault((ambiguity.signature, ambiguity.chosen, ambiguity.chosen_by), []).append(ambiguity)
    return list(groups.values())


def _of_lengths(traced: Mapping[str, int], confirmed: Sequence[Mapping[str, int]]) -> Assumption:
    statement = (
        f"sizes other than {'; '.join(map(listed, [traced, *confirmed]))} rest on the repair: a branch on the size in "
        "the source, or a factor that was folded into weights, leaves no trace"
    )
    if confirmed:
        return Assumption("lengths", statement, [], "All this agrees with the expected outputs of --feed.")
    return Assumption("lengths", statement, [], f"To settle all this, {FEED_ADVICE}.")


def _of_nodes(group: list[Ambiguity], is_confirmed: bool) -> Assumption:
    first, nodes = group[0], list(dict.fromkeys(ambiguity.node for ambiguity in group))
    statement = f"{first.op}, {first.frozen}: {first.candidates[first.chosen]}"
    if first.chosen_by is ChosenBy.FLAG:
        return Assumption("reading", statement, nodes, "Chosen with --reading.")
    if first.assumed is None or first.chosen_by:
        return Assumption("reading", statement, nodes, "Chosen by the expected outputs of --feed.")
    if first.assumed is Assumed.NUMBER:
        numbers = dict.fromkeys(ambiguity.candidates[0] for ambiguity in group)
        statement = f"these numbers do not depend on the size: {', '.join(numbers)}"
    others = list(enumerate(first.candidates, 1))[1 : 1 + _SHOWN_CANDIDATES]
    flags = "; ".join(f"{reading_flag(first.key, number)} for {text}" for number, text in others)
    return Assumption(
        first.assumed.value, statement, nodes, f"Otherwise: {flags}" if flags and not is_confirmed else ""
    )
