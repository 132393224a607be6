"""Loaded by pytest in every project that has this package installed, so it imports nothing heavy."""

from __future__ import annotations

import os
import sys
from typing import Any

CACHE_VARIABLE = "ONNXTF_SHAPEFIX_CACHE"


def pytest_addoption(parser: Any) -> None:
    parser.addoption(
        "--shapefix-cache", metavar="DIR", help="where converted models are kept (default: pytest's cache)"
    )


def pytest_runtest_setup(item: Any) -> None:
    """Keeps conversions with the project, where --cache-clear removes them."""
    config = item.config
    if chosen := config.getoption("--shapefix-cache"):
        os.environ[CACHE_VARIABLE] = str(config.invocation_params.dir / chosen)
    elif CACHE_VARIABLE not in os.environ and hasattr(config, "cache") and f"{__package__}.testing" in sys.modules:
        os.environ[CACHE_VARIABLE] = str(config.cache.mkdir("onnxtf-shapefix"))
