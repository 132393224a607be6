"""A decoder in the form that people download. Run this file with a path to write it there."""

import json
import sys
from pathlib import Path

import numpy as np
import onnx
from fused_nodes import Random
from support import parse

# What onnxruntime-genai's builder writes, with the embedding tied to the last product. Each layer has a mark for `#`.
_CACHES = "float[batch, 1, past, depth] past_key#, float[batch, 1, past, depth] past_value#"
_PRESENT = "float[batch, 1, total, depth] present_key#, float[batch, 1, total, depth] present_value#"
_START = """<int64[1] one = {1}, int64 second = {1}, int64[2] flat = {512, 32}> {
    count = ReduceSum <keepdims = 0> (attention_mask, one)
    newest = Sub(count, one)
    last = Cast <to = 6> (newest)
    shape = Shape(attention_mask)
    length = Gather(shape, second)
    total = Cast <to = 6> (length)
    rows = Reshape(table, flat)
    x = com.microsoft.GatherBlockQuantized <bits = 4, block_size = 32> (rows, input_ids, table_scales)"""
_LAYER = """
    normed# = SimplifiedLayerNormalization(SOURCE, gain)
    qkv# = com.microsoft.MatMulNBits <K = 64, N = 128, bits = 4, block_size = 32, accuracy_level = 4>
        (normed#, w#, scales)
    y#, present_key#, present_value# = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1> (qkv#, "", "", past_key#, past_value#, last, total, cos, sin)
    z# = com.microsoft.SkipSimplifiedLayerNormalization(SOURCE, y#, gain)"""
_END = "logits = com.microsoft.MatMulNBits <K = 64, N = 512, bits = 4, block_size = 32> (SOURCE, table, table_scales) }"


def _text(marks):
    sources = ["x", *(f"z{mark}" for mark in marks)]
    caches, present = (", ".join(ports.replace("#", mark) for mark in marks) for ports in (_CACHES, _PRESENT))
    layers = (_LAYER.replace("#", mark).replace("SOURCE", source) for mark, source in zip(marks, sources, strict=False))
    return f"""g (int64[batch, seq] input_ids, int64[batch, total] attention_mask, {caches})
        => (float[batch, seq, 512] logits, {present})
        {_START} {"".join(layers)} {_END.replace("SOURCE", sources[-1])}"""


def write_built_decoder(path, layers=1, positions=40):
    random, angles, marks = Random(), Random()(positions, 16), ["", *(f"_{layer}" for layer in range(1, layers))]
    weights = {"table": random.below(256, 512, 2, 16, dtype=np.uint8)}
    weights |= {f"w{mark}": random.below(256, 128, 2, 16, dtype=np.uint8) for mark in marks}
    weights |= {"table_scales": random(512, 2) / 20, "scales": random(128, 2) / 30, "gain": 1 + random(64) / 9}
    model = parse(_text(marks), cos=np.cos(angles), sin=np.sin(angles), **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path)
    return path


def write_built_folder(folder, layers=1, positions=40):
    """The decoder with a config, and a tokenizer that has a token for each of the first 512 characters."""
    folder.mkdir()
    write_built_decoder(folder / "model.onnx", layers, positions)
    model = {"type": "BPE", "vocab": {chr(token): token for token in range(512)}, "merges": []}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "decoder": {"type": "Fuse"}, "model": model}))
    (folder / "config.json").write_text(json.dumps({"eos_token_id": 0}))
    return folder


if __name__ == "__main__":
    write_built_folder(Path(sys.argv[1]))
