"""Where onnxruntime rounds, is wrong or lacks an operator, it runs a corrected copy of the model, with a note."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnx_graphsurgeon as gs

from ...ir.builder import Builder
from ...ir.model import Model, all_nodes, operand, producer
from ...ir.operators import MICROSOFT, key_of
from ...ir.rewrite import rewrite_nodes
from ...ir.weights import map_file
from ...onnx_io.exporter import save
from ...onnx_io.importer import proto_graphs
from ...onnx_io.reading import load
from ...onnx_io.skeleton import parse_skeleton
from ...passes.opsets import raise_opset, upgrade
from . import attention_corrections as attention
from . import definitions
from .exact_matmul import PRODUCTS, make_weights_unsigned, may_saturate
from .expert_definitions import has_plain_nibbles, has_third_layer, mixture_of_experts

_CAST_LIKE = 15  # the opset that the rewrites need
Rewrite = Callable[[Model, list[gs.Node]], None]


@dataclass(frozen=True)
class Correction:
    operators: Collection[tuple[str, str]]
    applies: Callable[[gs.Node], object]
    apply: Rewrite
    note: str  # for the report; `{}` stands for the operators. Empty where no result can change.

    def nodes(self, model: Model) -> list[gs.Node]:
        return [node for node in all_nodes(model.graph) if key_of(node) in self.operators and self.applies(node)]


def each(rewrite: Callable[[Builder, gs.Node], None]) -> Rewrite:
    """Turn the rewrite of one node into that of the chosen nodes of a model."""

    def apply(model: Model, nodes: list[gs.Node]) -> None:
        chosen = set(map(id, nodes))
        raise_opset(model, _CAST_LIKE)
        rewrite_nodes(model, lambda builder, node: rewrite(builder, node) if id(node) in chosen else None, "oracle")

    return apply


@cache
def is_older_than(*version: int) -> bool:
    import onnxruntime  # few models need it in the main process

    return tuple(map(int, onnxruntime.__version__.split(".")[:2])) < version


def _always(node: gs.Node) -> bool:
    return True


def _drop_accuracy_level(builder: Builder, node: gs.Node) -> None:
    del node.attrs["accuracy_level"]


def _hide_count(builder: Builder, node: gs.Node) -> None:
    """Pass TopK's k through a Reshape, which onnxruntime's shape inference does not look through."""
    node.inputs[1] = builder.op("Reshape", node.inputs[1], [-1])


def _has_padded_zero_points(node: gs.Node) -> bool:
    """Whether each row of them ends in unused bits, which older kernels read as the start of the next row."""
    scales, zeros = (operand(node, index) for index in (2, 3))
    if not isinstance(scales, gs.Constant) or not isinstance(zeros, gs.Constant) or zeros.values.dtype != "uint8":
        return False
    return bool(zeros.values.size * 8 > scales.values.size * node.attrs.get("bits", 4))


# By operator: the attributes that are newer than the pinned onnxruntime, at the values that change nothing.
# None stands for any value, where an earlier correction has applied the attribute or it has no effect on a result.
_NEWER_ATTRIBUTES: dict[str, dict[str, object]] = {
    "GroupQueryAttention": {
        "causal": 1, "sliding_window_cache": 0, "qk_norm_epsilon": None, "q_norm_epsilon": None, "k_norm_epsilon": None,
    },
    "CausalConvWithState": {
        "dilation": 1, "channels_last": 0, "state_window": 0, "state_update_capacity": 0, "state_channels_last": -1,
        "state_length": 0, "input_channel_offset": 0, "input_channels": 0,
    },
    "LinearAttention": {"state_window": 0},
    "MoE": {"swiglu_limit_after_activation": 0},
    "QMoE": {
        "swiglu_limit_after_activation": 0, "quant_type": "int", "weights_prepacked": None, "accuracy_level": None,
        "fc1_expert_weight_bits": 4, "fc2_expert_weight_bits": 4, "fc3_expert_weight_bits": 4,
    },
}  # fmt: skip


def _idle_attributes(node: gs.Node) -> list[str]:
    newer = _NEWER_ATTRIBUTES[node.op]
    return [name for name, value in node.attrs.items() if name in newer and newer[name] in (None, value)]


def _drop_idle_settings(builder: Builder, node: gs.Node) -> None:
    """Drop the newer attributes that change nothing, and the empty inputs at the end. An older schema refuses both."""
    for name in _idle_attributes(node):
        del node.attrs[name]
    while not node.inputs[-1].name:
        node.inputs.pop()


def _lacks_conv_kernel(node: gs.Node) -> bool:
    return is_older_than(1, 26) or node.attrs.get("dilation", 1) != 1 or bool(node.attrs.get("channels_last"))


def _lacks_attention_kernel(node: gs.Node) -> bool:
    """Before 1.32, the kernel's output has no room for more query heads than states."""
    return is_older_than(1, 26) or node.attrs["q_num_heads"] > node.attrs["kv_num_heads"]


def _lacks_expert_kernel(node: gs.Node) -> bool:
    activation = node.attrs.get("activation_type", "relu")
    is_interleaved = activation == "swiglu" and node.attrs.get("swiglu_fusion") == 1
    is_known = is_interleaved or activation in ("relu", "gelu", "silu", "identity")
    is_newer = has_third_layer(node) or node.attrs.get("swiglu_limit_after_activation")
    return is_older_than(1, 26) or not is_known or bool(is_newer)


def _microsoft(*ops: str) -> list[tuple[str, str]]:
    return [(MICROSOFT, op) for op in ops]


_GROUPED, _STANDARD = _microsoft("GroupQueryAttention"), [("", "Attention")]
_OWN_FORM = "{} was compared with the oracle's own form of it, written apart from the converter's; "
_LACKING = _OWN_FORM + "onnxruntime, as onnx2tf pins it, cannot run it on a CPU"
# In the order in which they are applied.
CORRECTIONS = [
    Correction(
        PRODUCTS,
        may_saturate,
        make_weights_unsigned,
        "int8 products were compared with exact sums; on some x86 processors onnxruntime's saturate",
    ),
    Correction(
        _microsoft("MatMulNBits", "QMoE"),
        lambda node: node.attrs.get("accuracy_level", 0) > 1,
        each(_drop_accuracy_level),
        "{} was compared with exact products; its accuracy_level lets onnxruntime round the activations",
    ),
    Correction(
        [("", "TopK")],
        lambda node: len(node.inputs) > 1 and producer(node.inputs[1], "Gather"),
        each(_hide_count),
        "TopK's k was reshaped for the comparison; onnxruntime may take one gathered from a static shape for a scalar",
    ),
    Correction(
        [("", "DFT")],
        lambda node: node.attrs.get("inverse") and node.attrs.get("onesided"),
        each(definitions.inverse_real_dft),
        "the inverse real DFT was compared with the complex one of the mirrored spectrum; "
        "onnxruntime 1.26 has no inverse real transform",
    ),
    Correction(
        _microsoft("DynamicQuantizeLSTM"),
        _always,
        each(definitions.quantised_lstm),
        "DynamicQuantizeLSTM was compared as an LSTM on its 8-bit weights; onnxruntime also rounds its input and state",
    ),
    Correction(
        _microsoft("QLinearSoftmax"),
        _always,
        each(definitions.quantised_softmax),
        _OWN_FORM + "onnxruntime's overflows to 0 over an axis of one element",
    ),
    Correction(
        _microsoft("GatherBlockQuantized"),
        _has_padded_zero_points,
        each(definitions.gather_block_quantized),
        _OWN_FORM + "onnxruntime before 1.32 misreads these zero points",
    ),
    Correction(_microsoft("CausalConvWithState"), _lacks_conv_kernel, each(definitions.causal_conv), _LACKING),
    Correction(_microsoft("LinearAttention"), _lacks_attention_kernel, each(definitions.linear_attention), _LACKING),
    Correction(_microsoft("LinearAttentionGate"), _always, each(definitions.linear_attention_gate), _LACKING),
    Correction(_microsoft("GatedRMSNorm"), _always, each(definitions.gated_rms_norm), _LACKING),
    Correction(_microsoft("GatedAdd"), lambda node: not operand(node, 3), each(definitions.gated_add), _LACKING),
    Correction(_microsoft("MRotaryEmbedding"), _always, each(definitions.multimodal_rotary_embedding), _LACKING),
    Correction(_microsoft("MoE", "QMoE"), _lacks_expert_kernel, each(mixture_of_experts), _LACKING),
    Correction(
        _microsoft("QMoE"),
        lambda node: not has_plain_nibbles(node),
        each(mixture_of_experts),
        _OWN_FORM + "onnxruntime's kernels may round the activations, or misread the zero points",
    ),
    Correction(
        _GROUPED,
        attention.has_norms,
        each(attention.normalise_apart),
        "GroupQueryAttention's query and key norms were compared with separate nodes; no CPU kernel has them",
    ),
    Correction(
        _GROUPED,
        lambda node: node.attrs.get("causal", 1) == 0,
        each(attention.attend_both_ways),
        _LACKING.format("GroupQueryAttention with causal=0"),
    ),
    Correction(
        _GROUPED,
        lambda node: node.attrs.get("sliding_window_cache"),
        each(attention.unroll_window),
        "GroupQueryAttention's sliding_window_cache was compared with a window on a cache of the full length",
    ),
    Correction(
        _GROUPED,
        _always,
        each(attention.hide_padding),
        "GroupQueryAttention was given a mask for a prompt's padding, where onnxruntime may read memory it never wrote",
    ),
    Correction(
        _GROUPED,
        lambda node: node.attrs.get("local_window_size", -1) > 0 and attention.window_is_too_wide(),
        each(attention.narrow_window),
        "this onnxruntime sees one token more than GroupQueryAttention's local_window_size, and was given one less",
    ),
    Correction(
        _STANDARD,
        lambda node: is_older_than(1, 26) or attention.departs_from_definition(node),  # those mix up grouped heads
        each(attention.standard_attention),
        _OWN_FORM + "onnxruntime before 1.32 departs from its definition in onnx 1.24",
    ),
    Correction(
        _STANDARD,
        attention.has_mask,
        each(attention.zero_blind_queries),
        "Attention was compared with zeros where a query sees no key, as onnx 1.24 defines it",
    ),
    Correction(
        _microsoft(*_NEWER_ATTRIBUTES),
        lambda node: _idle_attributes(node) or not node.inputs[-1].name,
        each(_drop_idle_settings),
        "",
    ),
]


def corrected(path: Path) -> tuple[Path, tuple[str, ...]]:
    """Return the file itself or a corrected temporary copy, and a note on each correction."""
    graphs = proto_graphs(parse_skeleton(memoryview(map_file(path))).graph)
    present = {node.op_type for graph in graphs for node in graph.node}
    if not any(op in present for correction in CORRECTIONS for _, op in correction.operators):
        return path, ()
    model = load(path)
    if not any(correction.nodes(model) for correction in CORRECTIONS):
        return path, ()
    upgrade(model)
    corrected_operators: dict[str, list[str]] = {}  # by note
    for correction in CORRECTIONS:
        if nodes := correction.nodes(model):
            corrected_operators.setdefault(correction.note, []).append(nodes[0].op)
            correction.apply(model, nodes)
    model.graph.cleanup()
    copy = Path(tempfile.mkdtemp()) / "model.onnx"
    save(model, copy, external=True)
    notes = (note.format(_each_of(ops)) for note, ops in corrected_operators.items() if note)
    return copy, tuple(notes)


def _each_of(ops: list[str]) -> str:
    return ops[0] if len(ops) == 1 else f"each of {', '.join(ops[:-1])} and {ops[-1]}"
