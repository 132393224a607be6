#!/usr/bin/env python3
"""Record a decoder's golden file, print its size, and check the model and each planted change against it.

    benchmark_golden.py [DECODER.onnx]

The default is pretrained GPT-2. Exits 0 only if the model passes and every change fails.
"""

from __future__ import annotations

import sys
import tempfile
import time
from pathlib import Path

from model_sources import obtain

from onnxtf_shapefix.testing import assert_matches_golden, write_golden

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from planted_changes import CHANGES, plant


def main() -> int:
    model = Path(sys.argv[1]) if len(sys.argv) > 1 else obtain("gpt2/decoder_model.onnx")
    missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        golden, start = Path(scratch, "golden.npz"), time.perf_counter()
        write_golden(model, golden)
        recorded = time.perf_counter()
        assert_matches_golden(golden, model)
        seconds = f"recorded in {recorded - start:.0f} s, checked in {time.perf_counter() - recorded:.0f} s"
        print(f"{golden.stat().st_size / 1e6:.2f} MB, {seconds}", flush=True)
        for change in CHANGES:
            try:
                assert_matches_golden(golden, plant(change, model, Path(scratch, "changed.onnx")))
            except AssertionError as error:
                print(f"\n{change}: {error}", flush=True)
            else:
                print(f"\n{change}: NOT CAUGHT", flush=True)
                missed += 1
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
