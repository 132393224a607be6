"""A LiteRT file with a signature of fixed shapes for each length, and a manifest that says how to use them."""

from __future__ import annotations

from ...ir.capabilities import Can
from ...system.deferred import Deferred
from ..record import Format, Usage, Writer, folder_holding
from ..tflite import CAPABILITIES as DYNAMIC_CAPABILITIES
from .gpu_usage import GPU_USAGE, gpu_words
from .manifest import MANIFEST_FILE

CAPABILITIES = DYNAMIC_CAPABILITIES & ~(Can.INT64 | Can.ANY_INTERFACE_TYPE | Can.RUN_TIME_SIZES)
FOLDER = "static"
_USAGE = """import numpy as np
from ai_edge_litert.interpreter import Interpreter

interpreter = Interpreter($path + "/model.tflite")
for key in interpreter.get_signature_list():  # manifest.json says which sizes each serves
    run = interpreter.get_signature_runner(key)
    outputs = run(**{name: np.ones(port["shape"], port["dtype"]) for name, port in run.get_input_details().items()})
"""

FORMAT = Format(
    name="tflite_static",
    position=41,
    description="a folder with a static .tflite file and its manifest",
    writers=[
        Writer(Deferred("formats.tflite_static.writer:write")),
        Writer(Deferred("formats.tflite_static.writer:write_for_gpu_delegate"), "gpu_delegate"),
        Writer(Deferred("formats.tflite_static.writer:write_for_gpu_delegate"), "check_gpu_delegate"),
    ],
    runners={"Interpreter": Deferred("formats.tflite_static.runner:StaticRunner")},
    detect=folder_holding(MANIFEST_FILE, FOLDER),
    capabilities=CAPABILITIES,
    usage=Usage("python", _USAGE + GPU_USAGE, "", fill=gpu_words),
    files=(f"{FOLDER}/model.tflite", f"{FOLDER}/{MANIFEST_FILE}"),
    stand_in="tflite",
    rounds_weights=lambda options: "float16" in options.weights,
    rounded_weights=Deferred("formats.tflite_static.stored_weights:halved_weights"),
    has_integer_kernels=Deferred("formats.tflite_static.stored_weights:has_quantised_tensors"),
    open_decoder=Deferred("formats.tflite_static.runner:open_decoder"),
    has_fixed_shapes=True,
)
