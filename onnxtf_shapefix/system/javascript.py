"""Find Node, the npm packages and Chromium. Nothing here downloads anything."""

from __future__ import annotations

import os
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from ..errors import BadInputError

SCRIPTS = Path(__file__).parents[1] / "js"
MODULE_FILE, TEXT_MODULE_FILE = "model.mjs", "text.mjs"
# What a folder for JavaScript may have besides its model.
MODULE_FILES = (MODULE_FILE, "model.d.mts", TEXT_MODULE_FILE, "text.d.mts", "tokenizer.json", "text.json")
PACKAGES = {
    "@huggingface/jinja": "0.5.13",
    "@huggingface/tokenizers": "0.2.0",
    "@litertjs/core": "2.5.3",
    "@tensorflow/tfjs": "4.22.0",
    "@tensorflow/tfjs-backend-wasm": "4.22.0",
    "@tensorflow/tfjs-backend-webgpu": "4.22.0",
    "playwright-core": "1.66.1",
}


@dataclass(frozen=True)
class Runtime:
    name: str
    script: str  # in SCRIPTS; it starts the runtime
    packages: tuple[str, ...]
    backends: Mapping[str, tuple[str, ...]]  # what --browser may be, and the further packages that each needs


TFJS = Runtime(
    "TF.js", "tfjs.cjs", ("@tensorflow/tfjs", "@tensorflow/tfjs-backend-wasm"),
    {"wasm": (), "webgl": (), "webgpu": ("@tensorflow/tfjs-backend-webgpu",), "cpu": ()},
)  # fmt: skip
LITERT = Runtime("LiteRT.js", "litert.cjs", ("@litertjs/core",), {"wasm": (), "webgpu": ()})
TEXT = Runtime("text.mjs", "tokenize.cjs", ("@huggingface/jinja", "@huggingface/tokenizers"), {})


def package_home() -> Path:
    return platformdirs.user_data_path("onnxtf-shapefix")


def install_command() -> str:
    pinned = [f"{name}@{version}" for name, version in PACKAGES.items()]
    return shlex.join(["npm", "install", "--prefix", str(package_home()), *pinned])


def find_node() -> str:
    if node := shutil.which("node"):
        return node
    raise BadInputError(
        "checking a model for the browser needs Node.js 18 or later. "
        f"Install it, then run: {install_command()} (or pass --no-validate)"
    )


def find_packages(browser: str | None = None, runtime: Runtime = TFJS) -> Path:
    if browser and browser not in runtime.backends:
        raise BadInputError(f"{runtime.name} has no {browser} backend. Give --browser {' or '.join(runtime.backends)}.")
    needed = [*runtime.packages, *(("playwright-core", *runtime.backends[browser]) if browser else ())]
    on_path = map(Path, filter(None, os.environ.get("NODE_PATH", "").split(os.pathsep)))
    for folder in (*on_path, package_home() / "node_modules", Path("node_modules")):
        if all((folder / name / "package.json").is_file() for name in needed):
            return folder.absolute()
    raise BadInputError(
        f"checking a model for {runtime.name} needs the npm packages {', '.join(needed)}. "
        f"Put their node_modules on NODE_PATH, or run: {install_command()}"
    )


def find_chromium() -> str:
    names = [os.environ.get("CHROME_PATH"), "chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
    for name in filter(None, names):
        if path := shutil.which(name):
            return path
    raise BadInputError("--browser needs Chromium or Chrome. Put it on PATH, or set CHROME_PATH to its executable.")


def require_javascript(browser: str | None, runtime: Runtime = TFJS) -> None:
    find_node()
    find_packages(browser, runtime)
    if browser:
        find_chromium()
