"""Choose the graphs that are needed, each in the variant that suits the target."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import BadInputError
from .layout import FULL_PRECISION, GraphFile, Part, describe_file, graphs_in, is_model_folder, snapshot_of

# The closest to the trained weights come first. The 4-bit variants round only weights, and the 8-bit ones activations.
_BY_ACCURACY = (FULL_PRECISION, "O1", "O2", "O3", "optimized", "fp16", "q4", "quantized", "int8", "uint8", "q4f16")
# The static formats keep these variants' integers.
_FOR_DEVICES = ("q4", "quantized", "int8", "uint8", "q4f16")
_LARGE_BYTES = 500_000_000  # a quarter of LiteRT.js's heap
_ALIASES = {"q8": "quantized"}  # as transformers.js calls it


@dataclass(frozen=True)
class ChosenGraphs:
    main: Path
    encoder: Path | None = None  # if so, `main` is its decoder
    notes: Sequence[str] = ()


def select_graphs(path: Path, variant: str | None, for_devices: bool) -> ChosenGraphs:
    """The graphs of a model's folder. A file is taken as it is."""
    if not path.is_dir():
        if variant:
            raise BadInputError(f"--variant chooses among a folder's files, and {path} is no folder. Leave it out.")
        return ChosenGraphs(path)
    if not is_model_folder(path):
        raise BadInputError(
            f"{path} is a folder, but not one model's: it needs a config.json or genai_config.json, and a graph "
            "such as model.onnx or onnx/model.onnx. Give an .onnx file."
        )
    graphs = graphs_in(folder := snapshot_of(path))
    main, reason = _choose(_variants_of(graphs, Part.MAIN), variant, for_devices)
    taken, encoder = [main], None
    if encoders := _variants_of(graphs, Part.ENCODER):
        encoder = _nearest(encoders, main.variant)
        taken.insert(0, encoder)
    notes = [f"took {' and '.join(str(graph.path.relative_to(folder)) for graph in taken)}{reason}"]
    if others := sorted({graph.name for graph in graphs if graph.part is None and "with_past" not in graph.name}):
        notes.append(f"left out {', '.join(others)}; to convert one, give -i its file")
    return ChosenGraphs(main.path, encoder.path if encoder else None, notes)


def embeddings_beside(path: Path) -> Path | None:
    """The graph that turns tokens into this graph's input embeddings, if there is one."""
    graphs = graphs_in(path.parent)
    embeddings = [graph for graph in _variants_of(graphs, Part.EMBEDDINGS) if graph.path != path]
    return _nearest(embeddings, describe_file(path).variant).path if embeddings else None


def _variants_of(graphs: Sequence[GraphFile], part: Part) -> list[GraphFile]:
    """One file for each variant, under the best name that it has."""
    own = [graph for graph in graphs if graph.part is part]
    own.sort(key=lambda graph: part.value.index(graph.name) if graph.name in part.value else 0)
    return list({graph.variant: graph for graph in reversed(own)}.values())


def _in_order(graphs: Sequence[GraphFile], order: Sequence[str]) -> list[GraphFile]:
    """Unlisted variants come last. Of onnxruntime-genai's, those for the CPU have no operator that only a GPU runs."""
    ranks = {variant: rank for rank, variant in reversed(list(enumerate(order)))}
    return sorted(graphs, key=lambda g: (ranks.get(g.variant, len(order)), "cpu" not in g.variant, g.variant))


def _nearest(graphs: Sequence[GraphFile], variant: str) -> GraphFile:
    return _in_order(graphs, (variant, *_BY_ACCURACY))[0]


def _choose(graphs: Sequence[GraphFile], wanted: str | None, for_devices: bool) -> tuple[GraphFile, str]:
    """A variant, and the end of a sentence that says why."""
    ordered = _in_order(graphs, _BY_ACCURACY)
    best, names = ordered[0], [graph.variant for graph in ordered]
    if wanted:
        if not (found := [graph for graph in graphs if graph.variant in (wanted, _ALIASES.get(wanted))]):
            raise BadInputError(f"the folder has no variant {wanted!r}. Give --variant one of: {', '.join(names)}.")
        return found[0], ""
    if len(graphs) == 1:
        return best, ""
    chosen, reason = best, "as the most accurate variant"
    small = _in_order(graphs, _FOR_DEVICES)[0]
    if for_devices and small.variant in _FOR_DEVICES and small is not best and best.bytes > _LARGE_BYTES:
        chosen = small
        reason = f"since {best.variant} is {best.bytes / 1e6:.0f} MB, which is much for a page or a phone"
    return chosen, f", {reason}; --variant takes another: {', '.join(n for n in names if n != chosen.variant)}"
