"""The static format's files, in forms that WebGPU takes, and the modules that run them."""

from __future__ import annotations

from dataclasses import replace

from ...passes.specialise.convention import Convention
from ..javascript_module import write_model_module
from ..job import Artifact, Job
from ..tflite_static.writer import write_folder
from . import FOLDER


def write(job: Job) -> list[Artifact]:
    artifact = write_folder(
        job, "litertjs", job.folder / FOLDER, Convention(for_browser=True, has_check=True, returns_whole_caches=False)
    )
    modules = write_model_module("litertjs", artifact.path, job.text)
    return [replace(artifact, files=(*modules, *artifact.files))]
