"""From a file and the options to the two models that everything else works on: the original and the fixed one."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_graphsurgeon as gs

from .analysis.decoder import find_decoder
from .analysis.shapes import expr as ex
from .analysis.shapes.analysis import Analysis, analyse
from .errors import BadInputError, ConversionError
from .formats import all_formats
from .formats.obstacles import find_obstacles, runtime_limits
from .ir import interface_edits
from .ir.decoder import DecoderSpec
from .ir.model import Model
from .model_folder.selection import ChosenGraphs, embeddings_beside, select_graphs
from .model_folder.sizes import open_axes, sizes_from_configs
from .onnx_io.exporter import clone
from .onnx_io.reading import load
from .options import Options
from .passes.expand import Expanded, expand_fused, expose_quantisers
from .passes.join_embeddings import join_embeddings
from .passes.opsets import upgrade
from .passes.shape_fix import fix_model
from .passes.unfreeze.repair import Repair
from .passes.whole_powers import multiply_out_powers
from .report.inspection import describe_model
from .results import Change, Inspection
from .search.frozen_candidates import repair_with_search
from .search.frozen_evidence import limit_to_evidence
from .validation.reference.oracle import Subject

_EMBEDDINGS = "inputs_embeds"


@dataclass
class Prepared:
    path: Path
    original: Model  # as in the file, but for a cut and a raised opset
    is_edited: bool  # cut, resized by -ois or joined to its embeddings, so the file is not the model meant
    model: Model  # with the sizes that were asked for, fused operators expanded, and frozen sizes freed
    analysis: Analysis
    repair: Repair
    inspection: Inspection
    expanded: Expanded

    @property
    def decoder(self) -> DecoderSpec | None:
        return find_decoder(self.analysis)

    @property
    def sources(self) -> Sequence[Path]:
        """The model's files, which are never changed."""
        return self.original.files

    def require_other_file(self, path: Path, flag: str) -> None:
        """A path that is to be written must not be a folder, nor one of the model's files."""
        if path.is_dir():
            raise BadInputError(f"{flag} {path} is a folder. Give a file name.")
        if path.exists() and any(path.samefile(source) for source in self.sources):
            raise BadInputError(f"{flag} {path} is the input model, which is never changed. Give another file name.")

    def fixed(self, options: Options) -> tuple[Model, list[Change]]:
        self.expanded.require_complete()
        self.repair.require_settled()
        model = clone(self.model)
        changes = [*self.expanded.changes, *self.repair.changes]
        if not {"pow", "power"}.isdisjoint(options.handler_options.get("replace_to_pseudo_operators", ())):
            changes += multiply_out_powers(model)
        return model, [*changes, *fix_model(model, options.last_token_logits)]


def select(path: Path, options: Options) -> ChosenGraphs:
    """The graph or graphs that -i stands for."""
    return select_graphs(path, options.variant, _wants_fixed_shapes(options))


def _wants_fixed_shapes(options: Options) -> bool:
    return any(format.has_fixed_shapes and format.requested_writers(options) for format in all_formats().values())


def prepare(path: Path, options: Options, sizes: Mapping[str, Sequence[int | None]] | None = None) -> Prepared:
    """Read and analyse a file, or the one graph of a model's folder. `sizes` add to those that its configs state."""
    selection = select(path, options)
    if selection.encoder:
        raise BadInputError(f"{path} has an encoder and a decoder. Give -i {selection.encoder} or {selection.main}.")
    path, notes = selection.main, list(selection.notes)
    original = load(path)
    upgrade(original)
    if embeddings := _join_embeddings_beside(original, path):
        notes.append(f"joined {embeddings.name} to it: it takes token ids, and reads {_EMBEDDINGS} where an id is -1")
    if _wants_fixed_shapes(options) and not (options.input_shapes or options.dynamic):
        stated = sizes_from_configs(original, path) | open_axes(original, sizes or {})
        options = replace(options, input_shapes=stated)
        notes += [f"{name} is fixed at the size that the model's other files state" for name in stated]
    expose_quantisers(original)
    if is_cut := bool(options.cut_inputs or options.cut_outputs):
        _cut(original, options)
    freed = interface_edits.parse_dynamic(original, options.dynamic)
    resized = interface_edits.resize_static_axes(original, options.input_shapes, freed)
    model = clone(original)
    interface_edits.fix_sizes(model, options.batch_size, options.input_shapes, freed)
    expanded = expand_fused(model)
    model, analysis, repair = repair_with_search(model, freed, options)
    if analysis.contradictions:
        advice = "Check -b and -ois." if options.batch_size or options.input_shapes else "Export the model again."
        if resized:
            flags = " ".join(f"--dynamic {shlex.quote(f'{name}:{axis}=size{axis}')}" for name, axis in resized)
            advice = f"Give -ois every input that has this size. If the graph holds the old size, add {flags}"
        raise BadInputError(f"no input can get through {analysis.contradictions[0]}. {advice}")
    is_edited = is_cut or bool(resized or embeddings)
    subject = Subject(None if is_edited else path, original, model, repair.traced)
    analysis = limit_to_evidence(subject, analysis, repair, options)
    inspection = describe_model(path, original.file_nodes, analysis, repair)
    inspection.notes[:0] = notes
    inspection.notes += expanded.notes
    inspection.obstacles = find_obstacles(analysis, expanded.refused)
    inspection.notes += runtime_limits(analysis, options.to)
    if any(name in options.input_shapes for name, _ in freed):
        inspection.notes.append(
            "an axis that --dynamic frees stays dynamic, and -ois adds a probe of its size; "
            "to make it static, give -ois the model that `fix` writes"
        )
    return Prepared(path, original, is_edited, model, analysis, repair, inspection, expanded)


def _join_embeddings_beside(decoder: Model, path: Path) -> Path | None:
    """Give a graph that takes only embeddings the lookup that its folder has for it. Returns that file."""
    names = {tensor.name for tensor in decoder.graph.inputs}
    if _EMBEDDINGS not in names or "input_ids" in names or not (file := embeddings_beside(path)):
        return None
    embedder = load(file)
    if len(embedder.graph.inputs) > 1:  # it also merges an image's features, and stays a model of its own
        return None
    upgrade(embedder)
    join_embeddings(decoder, embedder)
    return file


def _cut(model: Model, options: Options) -> None:
    expand_fused(standard := clone(model))  # its tensors keep their names
    analysis = analyse(standard)
    inputs, outputs = (
        interface_edits.find_tensors(model, names) for names in (options.cut_inputs, options.cut_outputs)
    )
    for tensor in (*inputs, *outputs):
        if tensor.inputs:
            _declare(analysis, tensor)
    interface_edits.cut(model, inputs, outputs)


def _declare(analysis: Analysis, tensor: gs.Variable) -> None:
    info = analysis.info(tensor)
    if info.shape is None or info.dtype is None:
        raise ConversionError(
            f"the model cannot be cut at {tensor.name!r}, whose rank or type is unknown. Cut elsewhere."
        )
    tensor.dtype = info.dtype
    tensor.shape = [dim if isinstance(dim, int) else str(dim) if ex.is_known(dim) else None for dim in info.shape]
