"""Write a checkpoint with LFM2-350M's architecture and random weights, for onnxruntime-genai's builder.

python scripts/random_hybrid.py FOLDER       # with the builder's packages: torch and transformers
"""

import sys

import torch
from transformers import Lfm2Config, Lfm2ForCausalLM

ATTENTION_LAYERS = (2, 5, 8, 10, 12, 14)

if __name__ == "__main__":
    config = Lfm2Config(
        vocab_size=65536, hidden_size=1024, intermediate_size=4608, block_auto_adjust_ff_dim=False,
        num_hidden_layers=16, num_attention_heads=16, num_key_value_heads=8, max_position_embeddings=4096,
        layer_types=["full_attention" if layer in ATTENTION_LAYERS else "conv" for layer in range(16)],
    )  # fmt: skip
    torch.manual_seed(0)
    model = Lfm2ForCausalLM(config)
    model.save_pretrained(sys.argv[1])
    print(f"{model.num_parameters():,} parameters")
