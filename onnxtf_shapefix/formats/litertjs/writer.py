"""The static format's files, in forms that WebGPU takes, and model.mjs."""

from __future__ import annotations

import shutil
from dataclasses import replace

from ...system.javascript import SCRIPTS
from ..job import Artifact, Job
from ..tflite_static.writer import write_folder
from . import FOLDER, MODULE_FILE


def write(job: Job) -> list[Artifact]:
    # On wasm, LiteRT's kernel for 4 bits takes several times as long as that for 8.
    artifact = write_folder(job, "litertjs", job.folder / FOLDER, for_gpu=True, fastest_width="int8")
    module = shutil.copyfile(SCRIPTS / MODULE_FILE, artifact.path / MODULE_FILE)
    return [replace(artifact, files=(module, *artifact.files))]
