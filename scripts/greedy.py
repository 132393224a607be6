"""Greedy decoding in plain numpy, as a reference that shares no code with the product."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

Run = Callable[[dict[str, np.ndarray]], Mapping[str, Any]]


def open_onnx(path: Path) -> tuple[Run, dict[str, list[Any]]]:
    session = onnxruntime.InferenceSession(str(path))
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True)), {
        i.name: i.shape for i in session.get_inputs()
    }


def greedy(run: Run, inputs: Mapping[str, list[Any]], prompt: Sequence[int], count: int) -> list[int]:
    """Reads the whole text again at each step, with an empty cache if the model takes one."""
    ids = list(prompt)
    for _ in range(count):
        feed = {
            "input_ids": np.array([ids]),
            "attention_mask": np.ones((1, len(ids)), np.int64),
            "position_ids": np.arange(len(ids))[None],
        }
        feed |= {
            name: np.zeros((1, shape[1], 0, shape[3]), np.float32)
            for name, shape in inputs.items()
            if name.startswith("past")
        }
        ids.append(int(np.asarray(run({name: feed[name] for name in inputs})["logits"])[0, -1].argmax()))
    return ids[len(prompt) :]
