"""Find a folder's graphs, in the layouts of Optimum, transformers.js, sentence-transformers and onnxruntime-genai."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from ..generation.settings import ConfigFiles

FULL_PRECISION = "fp32"  # the variant with no suffix
_GENAI_CONFIG = "genai_config.json"
_CONFIGS = ("config.json", _GENAI_CONFIG)
_SUFFIX = re.compile(r"[_.-](fp16|bf16|q\d+(f16)?|u?int\d+|bnb4|quantized|optimized|O[1-4]|qu?int8_\w+)$")


class Part(Enum):
    """What a graph is for. Each value lists the names that exporters give it, the best first."""

    MAIN = ("decoder_model_merged", "model", "decoder_model")
    ENCODER = ("encoder_model",)
    EMBEDDINGS = ("embed_tokens",)


_GENAI_SECTIONS = {"decoder": Part.MAIN, "encoder": Part.ENCODER, "embedding": Part.EMBEDDINGS}


@dataclass(frozen=True)
class GraphFile:
    path: Path
    name: str  # without the variant's suffix
    variant: str
    part: Part | None  # None for a graph that text does not need, such as a vision encoder

    @property
    def bytes(self) -> int:
        """With the weights that lie beside it."""
        data = (file for file in self.path.parent.iterdir() if file.name.startswith(self.path.name))
        return sum(file.stat().st_size for file in data if file.exists())


def is_model_folder(path: Path) -> bool:
    """True for a folder that holds one model with its config, and not a number of unrelated ones."""
    folder = snapshot_of(path)
    has_config = folder.is_dir() and any(ConfigFiles(folder).find(name) for name in _CONFIGS)
    return has_config and any(graph.part is Part.MAIN for graph in graphs_in(folder))


def snapshot_of(folder: Path) -> Path:
    """The files of a repository in a Hugging Face cache; any other folder as it is."""
    snapshots = sorted(folder.glob("snapshots/*/"))
    if not snapshots:
        return folder
    reference = folder / "refs/main"
    commit = reference.read_text().strip() if reference.is_file() else ""
    return max(snapshots, key=lambda snapshot: (snapshot.name == commit, snapshot.stat().st_mtime))


def graphs_in(folder: Path) -> list[GraphFile]:
    if genai := list(_genai_graphs(folder, FULL_PRECISION)):
        return genai
    homes = [home for home in (folder / "onnx", folder) if home.is_dir()]
    graphs = [
        describe_file(file) for home in homes for file in sorted(home.iterdir()) if file.suffix.lower() == ".onnx"
    ]
    if not graphs:  # onnxruntime-genai's repositories have a sub-folder for each variant
        nested = sorted(config.parent for config in folder.rglob(_GENAI_CONFIG))
        return [graph for home in nested for graph in _genai_graphs(home, home.name)]
    if len({graph.name for graph in graphs}) == 1:
        return [GraphFile(graph.path, graph.name, graph.variant, Part.MAIN) for graph in graphs]
    return graphs


def describe_file(path: Path) -> GraphFile:
    suffix = _SUFFIX.search(path.stem)
    name, variant = (path.stem[: suffix.start()], suffix[1]) if suffix else (path.stem, FULL_PRECISION)
    return GraphFile(path, name, variant, next((part for part in Part if name in part.value), None))


def _genai_graphs(folder: Path, variant: str) -> Iterator[GraphFile]:
    config = ConfigFiles(folder).json(_GENAI_CONFIG) if (folder / _GENAI_CONFIG).is_file() else {}
    model = config.get("model") if isinstance(config, dict) else None
    for section, part in _GENAI_SECTIONS.items():
        entry = model.get(section) if isinstance(model, dict) else None
        name = entry.get("filename") if isinstance(entry, dict) else None
        # Only the last part of the name counts, so that a config cannot point outside its folder.
        if isinstance(name, str) and (path := folder / Path(name).name).is_file():
            yield GraphFile(path, part.value[0], variant, part)
