#!/usr/bin/env python3
"""Score stock onnx2tf on a conformance suite's dynamic models.

    onnx2tf_scores.py SUITE [PATTERN...]

An artifact counts if it is right at all of the case's probes. Renamed and channels-last tensors are
matched up as `validate` does, so onnx2tf is not marked down for those.
"""

from __future__ import annotations

import argparse
import fnmatch
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from onnxtf_shapefix.errors import WorkerError
from onnxtf_shapefix.formats import format_named
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.runtime.runner import Port, RemoteRunner
from onnxtf_shapefix.runtime.worker import Worker
from onnxtf_shapefix.validation.io_mapping import AdaptedRunner, InterfaceError

ROUTES = {"tflite": ["-n"], "saved_model": ["-n", "-tb", "tf_converter", "-osd"]}


def is_right(case: Path, kind: str, path: Path, scratch: Path) -> bool:
    probes: dict[str, dict[str, dict[str, np.ndarray]]] = {}
    with np.load(case / "probes.npz") as archive:
        for key in archive.files:
            index, side, name = key.split("/", 2)
            probes.setdefault(index, {}).setdefault(side, {})[name] = archive[key]

    def ports(side: str) -> dict[str, Port]:
        columns = {name: [probe[side][name] for probe in probes.values()] for name in probes["p0"][side]}
        return {
            name: Port(
                arrays[0].dtype.name,
                tuple(s[0] if len(set(s)) == 1 else None for s in zip(*(a.shape for a in arrays), strict=True)),
            )
            for name, arrays in columns.items()
        }

    worker = Worker(scratch)
    try:
        remote = RemoteRunner(worker, format_named(kind).runner, path, Options(timeout=60))
        runner = AdaptedRunner(remote, ports("in"), ports("out"), None, False)
        for probe in probes.values():
            outputs = runner.run(probe["in"])
            if not all(
                outputs[k].shape == v.shape and np.allclose(outputs[k], v, 1e-3, 3e-4) for k, v in probe["out"].items()
            ):
                return False
        return True
    except (WorkerError, InterfaceError, KeyError):
        return False
    finally:
        worker.stop()


def score(case: Path) -> list[str]:
    right = []
    for kind, flags in ROUTES.items():
        with tempfile.TemporaryDirectory() as folder:
            model, out = shutil.copyfile(case / "model.onnx", Path(folder, "model.onnx")), Path(folder, "saved_model")
            command = [sys.executable, "-m", "onnx2tf", "-i", model, *flags]
            try:
                subprocess.run(command, cwd=folder, capture_output=True, timeout=300)
            except subprocess.TimeoutExpired:
                continue
            path = out / ("model_float32.tflite" if kind == "tflite" else "saved_model.pb")
            if path.exists() and is_right(case, kind, path if kind == "tflite" else out, Path(folder)):
                right.append(kind)
    print(case.name, right, flush=True)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--jobs", type=int, default=2)
    args = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"  # it runs onnxsim by name
    cases = [
        case
        for case in sorted((args.suite / "cases").iterdir())
        if json.loads((case / "case.json").read_text())["kind"] == "dynamic"
        and any(fnmatch.fnmatch(case.name, p) for p in args.patterns)
    ]
    with ThreadPoolExecutor(args.jobs) as pool:
        totals = Counter(route for routes in pool.map(score, cases) for route in routes)
    for route, count in sorted(totals.items()):
        print(f"{route}: {count} of {len(cases)}")


if __name__ == "__main__":
    main()
