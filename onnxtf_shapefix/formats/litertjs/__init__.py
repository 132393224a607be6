"""The static format's two files, with the JavaScript module that serves them in LiteRT.js."""

from __future__ import annotations

from dataclasses import replace

from ...system.deferred import Deferred
from ...system.javascript import LITERT, MODULE_FILE, MODULE_FILES, require_javascript
from ..record import Usage, Writer, folder_holding
from ..tflite_static import FORMAT as STATIC

FOLDER = "litertjs"
_USAGE = """import * as litert from "@litertjs/core";

const { load } = await import(new URL($path + "/model.mjs", location.href));
const model = await load(litert);
const ones = (dtype, shape) => ({
    data: new (dtype === "float32" ? Float32Array : Int32Array)(shape.reduce((a, b) => a * b, 1)).fill(1), shape,
});
const outputs = await model.run({
$inputs
});
"""

FORMAT = replace(
    STATIC,
    name="litertjs",
    position=40,
    description="a LiteRT.js folder",
    writers=[Writer(Deferred("formats.litertjs.writer:write"))],
    runners={"LiteRT.js": Deferred("formats.litertjs.runner:LitertJsRunner")},
    detect=folder_holding(MODULE_FILE, FOLDER),
    files=tuple(f"{FOLDER}/{name}" for name in (*MODULE_FILES, "model.tflite", "manifest.json")),
    usage=Usage("javascript", _USAGE, '$name: ones("$dtype", $shape),', keeps_decoder_state=True),
    require_runtime=lambda options: require_javascript(options.browser, LITERT),
)
