"""Repeat the main comparison in the other ways that users run the format, such as LiteRT's CompiledModel."""

from __future__ import annotations

from dataclasses import replace

from ..runtime.runner import NotInstalledError
from .comparator import run_comparison, with_cheaper_probes
from .comparison import Result
from .context import Context
from .verdict import has_failure


def check_other_runners(context: Context) -> list[Result]:
    return [_repeat(context, name) for name in list(context.format.runners)[1:]]


def _repeat(context: Context, name: str) -> Result:
    comparison = replace(
        with_cheaper_probes(context.comparison),
        name=f"under {name}",
        candidate=replace(context.candidate, runner=context.format.runners[name]),
    )
    try:
        result = run_comparison(comparison, lambda message: context.options.say(f"{name}: {message}"), name)
    except NotInstalledError as error:
        return Result(f"{comparison.name} (not run)", notes=[f"not run under {name}: {error}"])
    if has_failure(result.objections):
        return replace(result, notes=[], objections=[found for found in result.objections if found.kind == "fault"])
    matched = sum(probe.status == "match" for probe in result.probes)
    return replace(result, objections=[], notes=[f"{matched} probes matched under {name} too"])
