"""The pytest options. Loaded by pytest wherever this package is installed, so it imports nothing heavy."""

from __future__ import annotations

import os
import sys
from typing import Any

CACHE_VARIABLE = "ONNXTF_SHAPEFIX_CACHE"
is_updating = False  # whether the test that is running records its golden files


def pytest_addoption(parser: Any) -> None:
    parser.addoption(
        "--shapefix-cache", metavar="DIR", help="where converted models are kept (default: pytest's cache)"
    )
    parser.addoption("--shapefix-update", action="store_true", help="record golden files instead of checking them")


def pytest_runtest_setup(item: Any) -> None:
    """Pass the options on. Conversions are kept with the project, where --cache-clear removes them."""
    global is_updating
    config = item.config
    is_updating = config.getoption("--shapefix-update")
    if chosen := config.getoption("--shapefix-cache"):
        os.environ[CACHE_VARIABLE] = str(config.invocation_params.dir / chosen)
    elif CACHE_VARIABLE not in os.environ and hasattr(config, "cache") and f"{__package__}.testing" in sys.modules:
        os.environ[CACHE_VARIABLE] = str(config.cache.mkdir("onnxtf-shapefix"))
