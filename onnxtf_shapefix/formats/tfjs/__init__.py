"""A TF.js graph model."""

from __future__ import annotations

from ...ir.capabilities import Can
from ...system.deferred import Deferred
from ...system.javascript import MODULE_FILES, require_javascript
from ..record import Format, Usage, Writer, folder_holding

CAPABILITIES = (
    Can.SATURATING_SIGMOID
    | Can.ERF
    | Can.RUN_TIME_SIZES
    | Can.INVERSE_AND_HYPERBOLIC
    | Can.KEEP_TILES
    | Can.FAST_SELECT
    | Can.LATE_SIZES
    | Can.ROOTS_AT_THE_ENDS
    | Can.ONE_COLUMN_CONVOLUTIONS
)

_USAGE = """const model = await tf.loadGraphModel($path + "/model.json");
const outputs = await model.executeAsync({
$inputs
});
"""

FORMAT = Format(
    name="tfjs",
    position=30,
    description="a TF.js folder",
    writers=[Writer(Deferred("formats.tfjs.writer:write"))],
    runners={"TF.js": Deferred("formats.tfjs.runner:TfjsRunner")},
    detect=folder_holding("model.json", "tfjs"),
    usage=Usage("javascript", _USAGE, '$name: tf.ones($shape, "$dtype"),'),
    capabilities=CAPABILITIES,
    require_runtime=lambda options: require_javascript(options.browser),
    rounds_weights=lambda options: options.tfjs_weights != "float32",
    rounded_weights=Deferred("formats.tfjs.stored_weights:reduced_weights"),
    files=("tfjs/model.json", "tfjs/group1-shard*of*.bin", *(f"tfjs/{name}" for name in MODULE_FILES)),
)
