"""Find Node, the npm packages and Chromium. Nothing here downloads anything."""

from __future__ import annotations

import os
import shlex
import shutil
from pathlib import Path

import platformdirs

from ..errors import BadInputError

SCRIPTS = Path(__file__).parents[1] / "js"
PACKAGES = {
    "@tensorflow/tfjs": "4.22.0",
    "@tensorflow/tfjs-backend-wasm": "4.22.0",
    "@tensorflow/tfjs-backend-webgpu": "4.22.0",
    "playwright-core": "1.66.1",
}


def package_home() -> Path:
    return platformdirs.user_data_path("onnxtf-shapefix")


def install_command() -> str:
    pinned = [f"{name}@{version}" for name, version in PACKAGES.items()]
    return shlex.join(["npm", "install", "--prefix", str(package_home()), *pinned])


def find_node() -> str:
    if node := shutil.which("node"):
        return node
    raise BadInputError(
        "checking a TF.js model needs Node.js 18 or later. "
        f"Install it, then run: {install_command()} (or pass --no-validate)"
    )


def find_packages(browser: str | None = None) -> Path:
    needed = ["@tensorflow/tfjs", "@tensorflow/tfjs-backend-wasm"]
    if browser:
        needed.append("playwright-core")
    if browser == "webgpu":
        needed.append("@tensorflow/tfjs-backend-webgpu")
    on_path = map(Path, filter(None, os.environ.get("NODE_PATH", "").split(os.pathsep)))
    for folder in (*on_path, package_home() / "node_modules", Path("node_modules")):
        if all((folder / name / "package.json").is_file() for name in needed):
            return folder.absolute()
    raise BadInputError(
        f"checking a TF.js model needs the npm packages {', '.join(needed)}. "
        f"Put their node_modules on NODE_PATH, or run: {install_command()}"
    )


def find_chromium() -> str:
    names = [os.environ.get("CHROME_PATH"), "chromium", "chromium-browser", "google-chrome", "google-chrome-stable"]
    for name in filter(None, names):
        if path := shutil.which(name):
            return path
    raise BadInputError("--browser needs Chromium or Chrome. Put it on PATH, or set CHROME_PATH to its executable.")


def require_javascript(browser: str | None) -> None:
    find_node()
    find_packages(browser)
    if browser:
        find_chromium()
