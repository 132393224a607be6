"""The one record of a format. Each folder here has one, called FORMAT, and imports nothing heavy to make it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..ir.capabilities import Can
from ..options import Options
from ..system.deferred import Deferred
from ..system.javascript import MODULE_FILE


@dataclass(frozen=True)
class Writer:
    function: Deferred  # from a Job to its Artifacts
    option: str | None = None  # the switch that asks for it; without one, --to does
    through_protobuf: bool = False  # so the weights must stay under 2 GB


@dataclass(frozen=True)
class Usage:
    """Code that calls an artifact. `$path` is its quoted path, and `$inputs` one line for each input."""

    language: Literal["python", "javascript"]
    template: str
    input_line: str  # with $name and $keyword (both quoted), $shape and $dtype
    keeps_decoder_state: bool = False  # so a cached decoder is given no cache, mask or positions
    fill: Callable[[Path], Mapping[str, str]] = lambda path: {}  # further words of the template, from the artifact


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    position: int  # formats are written and listed in this order
    description: str
    writers: Sequence[Writer]
    # Each way in which its users run it, the usual one first: a class made from the path and the options.
    runners: Mapping[str, Deferred]
    detect: Callable[[Path], Path | None]  # what to load, if the path holds this format
    capabilities: Can | None  # None if it is not made through TensorFlow
    require_runtime: Callable[[Options], None] = lambda options: None  # raises unless it can be run here
    require_writer: Callable[[], None] = lambda: None  # raises unless it can be written here
    usage: Usage | None = None
    runs_in_tensorflow: bool = False
    exact_writer: Deferred | None = None  # writes one artifact at full precision, where the first writer does more
    rounds_weights: Callable[[Options], bool] = lambda options: False
    rounded_weights: Deferred | None = None  # from an artifact's path to the weights that it stores in fewer bits
    has_integer_kernels: Deferred | None = None  # from an artifact's path to whether it rounds activations too
    stand_in: str | None = None  # the format with its kernels that runs pieces of a model, if it cannot itself
    open_decoder: Deferred | None = None  # from a path to a decoder with reset(inputs) and feed(ids), if it has its own
    has_fixed_shapes: bool = False  # so it takes only the sizes that its manifest lists
    holds_pairs: bool = True  # an encoder and its decoder
    files: Sequence[str] = ()  # globs in the output folder, if an artifact is several files
    onnx2tf_writes_it: bool = False  # so a file in its place is likely onnx2tf's, and is moved aside

    @property
    def runner(self) -> Deferred:
        return next(iter(self.runners.values()))

    @property
    def write_exactly(self) -> Deferred:
        return self.exact_writer or self.writers[0].function

    @property
    def has_modules(self) -> bool:
        """Whether an artifact has a model.mjs, and with it its own copy of the tokenizer."""
        return any(Path(pattern).name == MODULE_FILE for pattern in self.files)

    @property
    def narrows_types(self) -> bool:
        return self.capabilities is not None and Can.ANY_INTERFACE_TYPE not in self.capabilities

    def requested_writers(self, options: Options) -> list[Writer]:
        return [w for w in self.writers if (getattr(options, w.option) if w.option else self.name in options.to)]


def file_ending(suffix: str) -> Callable[[Path], Path | None]:
    return lambda path: path if path.suffix == suffix and path.is_file() else None


def folder_holding(marker: str, subfolder: str = "") -> Callable[[Path], Path | None]:
    """The path may be the marker file, its folder, or the output folder around that."""

    def detect(path: Path) -> Path | None:
        folders = [path.parent] if path.name == marker else [path, path / subfolder]
        return next((folder for folder in folders if (folder / marker).is_file()), None)

    return detect
