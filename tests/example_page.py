"""Visit the example page in headless Chromium."""

import json
import os
import subprocess

from support import ROOT

from onnxtf_shapefix.system.javascript import find_chromium


def write_tokenizer(folder):
    """One token for each printable ASCII character, whose id is its code."""
    vocabulary = {chr(code + 256 if code <= 32 or code > 126 else code): code for code in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    parts = {"added_tokens": [], "normalizer": None, "pre_tokenizer": level, "post_processor": None, "decoder": level}
    (folder / "tokenizer.json").write_text(
        json.dumps(parts | {"model": {"type": "BPE", "vocab": vocabulary, "merges": []}})
    )


def visit(site, backend, count, *prompts):
    command = ["node", ROOT / "scripts/drive_example.cjs", site, "--backend", backend, "--count", str(count), *prompts]
    return json.loads(subprocess.check_output(command, env=os.environ | {"CHROME_PATH": find_chromium()}))
