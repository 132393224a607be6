#!/usr/bin/env python3
"""Export the tiny models in models/, or a pretrained model by name, to ONNX.

Needs torch and transformers, which the product does not: see scripts/export-requirements.txt.

    export_models.py tiny -o models
    export_models.py decoder openai-community/gpt2 -o build/gpt2 [--cache] [--static 128]
    export_models.py encoder albert/albert-base-v2 -o build/albert [--static 128]
    export_models.py seq2seq google-t5/t5-small -o build/t5
    export_models.py image microsoft/resnet-50 -o build/resnet
    export_models.py random --layers 120 --width 64 -o build/deep
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

TEXT_AXES = {0: "batch_size", 1: "sequence_length"}
REFERENCE_LENGTHS = (1, 17, 128, 300)


class Traced(torch.nn.Module):
    """Gives a model the flat, positional signature that the exporter wants."""

    def __init__(self, model: Any, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model.eval(), call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def export(
    module: Traced,
    path: Path,
    inputs: dict[str, torch.Tensor],
    outputs: Sequence[str],
    axes: dict[str, dict[int, str]],
    opset: int,
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        torch.onnx.export(
            module.eval(), tuple(inputs.values()), str(path), input_names=list(inputs),
            output_names=list(outputs), dynamic_axes=axes, opset_version=opset, dynamo=False,
        )  # fmt: skip
    print(f"{path}: {path.stat().st_size / 1e6:.1f} MB")


def text_inputs(vocabulary: int, length: int, past: int = 0, batch: int = 2) -> dict[str, torch.Tensor]:
    return {
        "input_ids": torch.randint(0, vocabulary, (batch, length)),
        "attention_mask": torch.ones(batch, past + length, dtype=torch.int64),
    }


def cache_names(prefix: str, layers: int) -> list[str]:
    return [f"{prefix}.{layer}.{part}" for layer in range(layers) for part in ("key", "value")]


def export_decoder(model: Any, path: Path, opset: int) -> None:
    def call(model: Any, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        result = model(input_ids=ids, attention_mask=mask, use_cache=True)
        return result.logits, *(tensor for layer in result.past_key_values for tensor in layer)

    inputs = text_inputs(model.config.vocab_size, 16)
    present = cache_names("present", model.config.num_hidden_layers)
    axes = dict.fromkeys([*inputs, "logits"], TEXT_AXES)
    axes |= dict.fromkeys(present, {0: "batch_size", 2: "sequence_length"})
    export(Traced(model, call), path, inputs, ["logits", *present], axes, opset)


def export_cached_decoder(model: Any, path: Path, opset: int) -> None:
    def call(model: Any, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor) -> Any:
        cache = tuple(zip(past[::2], past[1::2], strict=True))
        result = model(input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
        return result.logits, *(tensor for layer in result.past_key_values for tensor in layer)

    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    past, present = (cache_names(prefix, config.num_hidden_layers) for prefix in ("past_key_values", "present"))
    inputs = text_inputs(config.vocab_size, 5, past=3) | {"position_ids": torch.arange(3, 8).expand(2, 5)}
    inputs |= {name: torch.randn(2, heads, 3, config.hidden_size // config.num_attention_heads) for name in past}
    axes = dict.fromkeys(["input_ids", "position_ids", "logits"], TEXT_AXES)
    axes["attention_mask"] = {0: "batch_size", 1: "total_length"}
    axes |= dict.fromkeys(past, {0: "batch_size", 2: "past_length"})
    axes |= dict.fromkeys(present, {0: "batch_size", 2: "total_length"})
    export(Traced(model, call), path, inputs, ["logits", *present], axes, opset)


def export_plain(model: Any, path: Path, output: str, opset: int, static: int | None = None) -> None:
    """One output and no cache. A static export comes with PyTorch's outputs at other lengths."""
    module = Traced(model, lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0])
    inputs = text_inputs(model.config.vocab_size, static or 16, batch=1 if static else 2)
    export(module, path, inputs, [output], {} if static else dict.fromkeys([*inputs, output], TEXT_AXES), opset)
    if static:
        reference = {}
        for length in REFERENCE_LENGTHS:
            feed = text_inputs(model.config.vocab_size, length, batch=1)
            with torch.no_grad():
                feed[output] = module(*feed.values())
            reference |= {f"{length}/{name}": value.numpy() for name, value in feed.items()}
        np.savez(path.with_name("pytorch.npz"), **reference)


def export_seq2seq(name: str, folder: Path, opset: int) -> None:
    config = transformers.AutoConfig.from_pretrained(name)
    speech = hasattr(config, "num_mel_bins")
    auto = transformers.AutoModelForSpeechSeq2Seq if speech else transformers.AutoModelForSeq2SeqLM
    model = auto.from_pretrained(name, attn_implementation="eager")
    source_axes = {0: "batch_size", 1: "source_length"}
    if speech:
        inputs = {"input_features": torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
        axes = dict.fromkeys([*inputs, "last_hidden_state"], {0: "batch_size"})
    else:
        inputs = text_inputs(config.vocab_size, 16)
        axes = dict.fromkeys([*inputs, "last_hidden_state"], source_axes)
    encoder = Traced(model.get_encoder(), lambda model, *inputs: model(*inputs)[0])
    export(encoder, folder / "encoder_model.onnx", inputs, ["last_hidden_state"], axes, opset)

    def decode(model: Any, ids: torch.Tensor, hidden: torch.Tensor, mask: torch.Tensor | None = None) -> Any:
        return model(decoder_input_ids=ids, encoder_outputs=(hidden,), attention_mask=mask, use_cache=False).logits

    inputs = {"input_ids": torch.randint(0, 100, (2, 5)), "encoder_hidden_states": torch.randn(2, 16, config.d_model)}
    if not speech:
        inputs["encoder_attention_mask"] = torch.ones(2, 16, dtype=torch.int64)
    axes = dict.fromkeys(inputs, source_axes) | dict.fromkeys(["input_ids", "logits"], TEXT_AXES)
    export(Traced(model, decode), folder / "decoder_model.onnx", inputs, ["logits"], axes, opset)


def random_gpt2(layers: int, width: int, heads: int, positions: int, vocabulary: int, spread: float) -> Any:
    config = transformers.GPT2Config(
        n_layer=layers, n_embd=width, n_head=heads, n_positions=positions, vocab_size=vocabulary,
        initializer_range=spread, bos_token_id=0, eos_token_id=0, attn_implementation="eager",
    )  # fmt: skip
    return transformers.GPT2LMHeadModel(config)


def export_tiny(folder: Path) -> None:
    gpt2 = random_gpt2(layers=2, width=32, heads=4, positions=64, vocabulary=256, spread=0.2)
    export_decoder(gpt2, folder / "gpt2-tiny.onnx", 13)
    export_cached_decoder(gpt2, folder / "gpt2-tiny-cache.onnx", 14)
    module = Traced(gpt2, lambda model, ids, mask: model(input_ids=ids, attention_mask=mask)[0])
    export(module, folder / "gpt2-tiny-static.onnx", text_inputs(256, 8, batch=1), ["logits"], {}, 14)
    config = transformers.AlbertConfig(
        vocab_size=256, embedding_size=16, hidden_size=32, num_hidden_layers=2, num_attention_heads=4,
        intermediate_size=64, max_position_embeddings=48, initializer_range=0.2, attn_implementation="eager",
    )  # fmt: skip
    export_plain(transformers.AlbertModel(config), folder / "albert-tiny.onnx", "last_hidden_state", 17)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=["tiny", "decoder", "encoder", "seq2seq", "image", "random"])
    parser.add_argument("name", nargs="?", help="a Hugging Face model name")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--opset", type=int, default=14)
    parser.add_argument("--cache", action="store_true", help="take a KV cache as input")
    parser.add_argument("--static", type=int, metavar="LENGTH", help="declare no dynamic axis")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=64)
    args = parser.parse_args()
    torch.manual_seed(0)
    decoder_path = args.output / "decoder_model.onnx"
    if args.kind == "tiny":
        export_tiny(args.output)
    elif args.kind == "random" and args.static:
        sizes = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "num_hidden_layers": args.layers}
        config = transformers.BertConfig(4096, num_attention_heads=4, attn_implementation="eager", **sizes)
        export_plain(transformers.BertModel(config), args.output / "model.onnx", "hidden", args.opset, args.static)
    elif args.kind == "random":
        model = random_gpt2(args.layers, args.width, max(4, args.width // 64), 256, 4096, 0.02)
        export_decoder(model, decoder_path, args.opset)
    elif args.kind == "seq2seq":
        export_seq2seq(args.name, args.output, args.opset)
    elif args.kind == "image":
        module = Traced(transformers.AutoModelForImageClassification.from_pretrained(args.name), lambda m, x: m(x)[0])
        export(module, args.output / "model.onnx", {"image": torch.randn(1, 3, 224, 224)}, ["logits"], {}, args.opset)
    elif args.kind == "encoder":
        model = transformers.AutoModel.from_pretrained(args.name, attn_implementation="eager")
        export_plain(model, args.output / "model.onnx", "last_hidden_state", args.opset, args.static)
    else:
        config = transformers.AutoConfig.from_pretrained(args.name)
        config._attn_implementation = "eager"  # as an argument, transformers 4.28 rejects it
        model = transformers.AutoModelForCausalLM.from_pretrained(args.name, config=config).float()
        if args.static:
            export_plain(model, decoder_path, "logits", args.opset, args.static)
        else:
            (export_cached_decoder if args.cache else export_decoder)(model, decoder_path, args.opset)


if __name__ == "__main__":
    main()
