"""Write model.mjs and text.mjs: the modules of js/ joined into one file each, with the URLs of a model's files.

Each URL is spelled out as `new URL("./name", import.meta.url)`, by which a bundler finds the file and ships it.
"""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ..generation.settings import SETTINGS_FILE, TOKENIZER_FILE, TextSettings
from ..system.javascript import MODULE_FILE, SCRIPTS, TEXT_MODULE_FILE
from .text_files import write_text_files
from .tflite_static.manifest import MANIFEST_FILE, MODEL_FILE

PARTS = ("encoder", "decoder")
_LOADERS = {
    "litertjs": ("model/litert_model.mjs", "loadLitertModel"),
    "tfjs": ("model/tfjs_model.mjs", "loadTfjsModel"),
}
_IMPORT = re.compile(r'^import [^;]* from "([^"]+)";\n', re.MULTILINE)
_HEADER = "// Written by onnxtf-shapefix. It works in a page, in a worker and under Node; {types} describes it.\n"


def write_model_module(format: str, folder: Path, text: TextSettings | None) -> list[Path]:
    """Write the modules into a folder that has the model's files."""
    source, loader = _LOADERS[format]
    entry = f"export const load = (runtime, options) => {loader}(runtime, {_files(format, folder)}, options);"
    return [*_write_text_module(text, folder), *_write_module(folder / MODULE_FILE, [source], entry)]


def write_pair_module(format: str, folder: Path, text: TextSettings | None) -> list[Path]:
    """Write the modules into a folder whose encoder/ and decoder/ each have a model's files."""
    source, loader = _LOADERS[format]
    encoder, decoder = (sum(file.stat().st_size for file in (folder / part).iterdir()) for part in PARTS)
    parts = "".join(f"\n  {part}: {_files(format, folder / part, f'{part}/')}," for part in PARTS)
    files = f"{{{parts}\n  encoderShare: {encoder / (encoder + decoder):.3f},\n}}"
    entry = f"export const load = (runtime, options) => loadPair({loader}, runtime, {files}, options);"
    return [*_write_text_module(text, folder), *_write_module(folder / MODULE_FILE, [source, "model/pair.mjs"], entry)]


def _write_text_module(text: TextSettings | None, folder: Path) -> list[Path]:
    if text is None:
        return []
    files = f"{{ tokenizer: {_url(TOKENIZER_FILE)}, settings: {_url(SETTINGS_FILE)} }}"
    entry = f"export const loadText = (runtime, options) => loadTextModel(load, runtime, {files}, options);"
    imports = [f'import {{ load }} from "./{MODULE_FILE}";\n']
    module = _write_module(folder / TEXT_MODULE_FILE, ["text/text_model.mjs"], entry, imports)
    return [*write_text_files(text, folder), *module]


def _url(name: str) -> str:
    return f"new URL({json.dumps(f'./{name}')}, import.meta.url)"


def _files(format: str, folder: Path, prefix: str = "") -> str:
    """A model's files, as the object that its loader takes."""
    if format == "litertjs":
        return f"{{ manifest: {_url(prefix + MANIFEST_FILE)}, model: {_url(prefix + MODEL_FILE)} }}"
    shards = sorted(folder.glob("group1-shard*.bin"), key=lambda shard: (len(shard.name), shard.name))
    urls = "".join(f"\n    {_url(prefix + shard.name)}," for shard in shards)
    size = sum(shard.stat().st_size for shard in shards)
    return f"{{ model: {_url(prefix + 'model.json')}, bytes: {size}, shards: [{urls}\n  ] }}"


def _write_module(path: Path, sources: Sequence[str], entry: str, imports: Sequence[str] = ()) -> list[Path]:
    """Join these modules and those that they import. Their top-level names must all differ."""
    packages, bodies = list(imports), dict[Path, str]()

    def add(module: Path) -> None:
        if module in bodies:
            return
        code = module.read_text("utf-8")
        for found in _IMPORT.finditer(code):
            if found[1].startswith("."):
                add((module.parent / found[1]).resolve())
            else:
                packages.append(found[0])
        bodies[module] = re.sub(r"^export ", "", _IMPORT.sub("", code), flags=re.MULTILINE)

    for source in sources:
        add((SCRIPTS / source).resolve())
    types = path.with_suffix(".d.mts")
    head = _HEADER.format(types=types.name) + "".join(packages)
    path.write_text("\n".join([head, *bodies.values(), entry]) + "\n", "utf-8")
    return [Path(shutil.copyfile(SCRIPTS / "types" / types.name, types)), path]
