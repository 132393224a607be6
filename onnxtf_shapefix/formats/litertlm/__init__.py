"""A bundle for Google's LiteRT-LM engine: a static decoder with its tokenizer, stop tokens and chat template."""

from __future__ import annotations

import importlib.util
import json
import shlex
import sys
from pathlib import Path

from ...errors import BadInputError
from ...system.deferred import Deferred
from ..record import Format, Usage, Writer
from ..tflite_static import CAPABILITIES

SUFFIX = ".litertlm"
_USAGE = """import litert_lm

# The bundle says in which precision litert_lm.Backend.GPU() runs it.
with litert_lm.Engine($path, backend=litert_lm.Backend.CPU()) as engine:
    with engine.create_conversation(max_output_tokens=32) as conversation:
        print(conversation.send_message("What is the capital of France?"))
# From a shell in its folder, after pip install litert-lm:
#   litert-lm run $file --prompt "What is the capital of France?"
"""


def require_extra() -> None:
    if sys.version_info < (3, 12):
        raise BadInputError(
            "a LiteRT-LM bundle needs Python 3.12 or later: on 3.11, onnx2tf pins a protobuf that is too old for "
            "Google's builder. Install this tool with a newer Python."
        )
    if not all(map(importlib.util.find_spec, ("litert_lm", "litert_lm_builder", "jinja2", "tokenizers"))):
        raise BadInputError(
            "a LiteRT-LM bundle needs the extra `litertlm`. Run: pip install 'onnxtf-shapefix[litertlm]'"
        )


def _detect(path: Path) -> Path | None:
    """The path may be the bundle, or an output folder that holds one."""
    found = [file for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.suffix == SUFFIX]
    return found[0] if len(found) == 1 and found[0].is_file() else None


def _shell_word(bundle: Path) -> dict[str, str]:
    return {"file": shlex.quote(json.dumps(bundle.name, ensure_ascii=False)[1:-1])}  # no line break ends the comment


FORMAT = Format(
    name="litertlm",
    position=43,
    description=f"a {SUFFIX} bundle",
    writers=[Writer(Deferred("formats.litertlm.writer:write"))],
    runners={"LiteRT-LM": Deferred("formats.litertlm.engine:CpuEngine")},
    detect=_detect,
    capabilities=CAPABILITIES,
    require_runtime=lambda options: require_extra(),
    require_writer=require_extra,
    usage=Usage("python", _USAGE, "", fill=_shell_word),
    stand_in="tflite",
    rounds_weights=lambda options: "float16" in options.weights,
    has_fixed_shapes=True,
    holds_pairs=False,
)
