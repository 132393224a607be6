"""Join a folder's embed_tokens model to the decoder that takes its outputs.

    before   input_ids -> embed_tokens -> inputs_embeds        inputs_embeds -> decoder
    after    Where(input_ids == -1, inputs_embeds, embed_tokens(input_ids)) -> decoder

So a caller can still pass embeddings of its own, such as an image's, at the places where it gives the id -1.
"""

from __future__ import annotations

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from ..errors import BadInputError, ConversionError
from ..ir.builder import Builder
from ..ir.model import Model, all_constants, all_graphs, all_nodes, describe
from ..ir.rewrite import redirect

OWN_EMBEDDING = -1
# The opsets at which an operator changed its meaning, and kept its attributes.
_REDEFINED = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21, "RoiAlign": 16}


def join_embeddings(decoder: Model, embedder: Model) -> None:
    """Put the embedder's graph before the decoder's, in place. Its outputs feed the inputs of the same names."""
    graph, front = decoder.graph, embedder.graph
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    made = {tensor.name: tensor for tensor in front.outputs if tensor.name in inputs}
    main = next((name for name in made if len(inputs[name].shape or ()) == 3), None)
    if main is None or len(front.inputs) != 1 or len(front.inputs[0].shape or ()) != 2:
        raise BadInputError(
            f"the embedding model must take token ids alone, and give an input of the decoder ({', '.join(inputs)}). "
            "Convert the decoder's file by itself."
        )
    _merge_opsets(decoder, embedder)
    _rename_into(decoder, embedder)
    [ids], given = front.inputs, inputs[main]
    ids.shape = list(given.shape or ())[:2]
    before, after = Builder(decoder, "embeddings"), Builder(decoder, "embeddings")
    is_given = before.op("Equal", ids, np.array(OWN_EMBEDDING, ids.dtype))
    redirect(embedder, {ids.name: before.op("Where", is_given, np.array(0, ids.dtype), ids)})
    results: dict[str, gs.Tensor] = {
        name: after.cast(after.value(tensor, tensor.dtype), inputs[name].dtype).tensor for name, tensor in made.items()
    }
    results[main] = after.op("Where", after.unsqueeze(is_given, 2), given, results[main])
    redirect(decoder, results)
    graph.nodes = [*before.nodes, *front.nodes, *after.nodes, *graph.nodes]
    graph.inputs = [ids, *(tensor for tensor in graph.inputs if tensor is given or tensor.name not in made)]
    graph.cleanup()
    decoder.files += embedder.files
    decoder.file_nodes += embedder.file_nodes


def _rename_into(model: Model, other: Model) -> None:
    """Give the other model's nodes and tensors names that are free in `model`."""
    nodes = list(all_nodes(other.graph))
    inputs = [tensor for graph in all_graphs(other.graph) for tensor in graph.inputs]
    for tensor in (*inputs, *all_constants(other.graph), *(t for node in nodes for t in node.outputs if t.name)):
        tensor.name = model.tensor_names.claim(tensor.name)
    for node in nodes:
        node.name = model.node_names.claim(node.name)


def _merge_opsets(model: Model, other: Model) -> None:
    """Give `model` the later of the two opsets, if the nodes of the earlier one mean the same in it."""
    earlier, later = sorted((model, other), key=lambda own: own.opset)
    for node in all_nodes(earlier.graph) if earlier.opset < later.opset else ():
        if node.domain or not onnx.defs.has(node.op, later.opset):
            continue
        changed_at = 18 if node.op == "Split" and len(node.inputs) == 1 else _REDEFINED.get(node.op, 0)
        attributes = onnx.defs.get_schema(node.op, later.opset).attributes
        if earlier.opset < changed_at <= later.opset or not node.attrs.keys() <= attributes.keys():
            raise ConversionError(
                f"the decoder and its embedding model have the opsets {model.opset} and {other.opset}, in which "
                f"{describe(node)} differs. Raise the lower one with onnx.version_converter."
            )
    model.opset = later.opset
    model.header.ir_version = max(model.header.ir_version, other.header.ir_version)
    domains = {entry.domain for entry in model.header.opset_import}
    model.header.opset_import.extend(entry for entry in other.header.opset_import if entry.domain not in domains)
