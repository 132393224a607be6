#!/usr/bin/env python3
"""Convert a decoder for LiteRT.js, and chat with it on the example page.

With messages, headless Chromium sends them and the answers are printed. Without, the page is served for your browser.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from onnxtf_shapefix.system.javascript import find_chromium

ROOT = Path(__file__).parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other flags go to onnxtf-shapefix.", allow_abbrev=False
    )
    parser.add_argument("model", type=Path, help="a model's folder, or a decoder with its tokenizer beside it")
    parser.add_argument("--say", action="append", default=[], metavar="MESSAGE")
    parser.add_argument("-o", dest="folder", type=Path, default=ROOT / "build/web")
    parser.add_argument("--screenshot", metavar="FILE.png")
    given, flags = parser.parse_known_args()
    os.environ.setdefault("NODE_PATH", str(ROOT / "node_modules"))
    conversion = ["-i", given.model, "-o", given.folder, "--to", "litertjs", *flags]
    if code := subprocess.call([sys.executable, "-m", "onnxtf_shapefix", *conversion]):
        return code
    page = ["node", ROOT / "scripts/drive_example.cjs", given.folder]
    if not given.say:
        return subprocess.call([*page, "--serve"])
    page += ["--screenshot", given.screenshot] if given.screenshot else []
    environment = os.environ | {"CHROME_PATH": find_chromium()}
    seen = json.loads(subprocess.check_output([*page, "--", *given.say], env=environment))
    print(seen["status"])
    for message, turn in zip(given.say, seen["turns"], strict=False):
        print(f"> {message}\n{turn['text']}\n({turn['status']})")
    return int(any(part["status"].startswith("Error") for part in (seen, *seen["turns"])))


if __name__ == "__main__":
    sys.exit(main())
