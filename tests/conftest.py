import os
import sys

import pytest

from onnxtf_shapefix import BadInputError
from onnxtf_shapefix.system.javascript import require_javascript

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
pytest_plugins = ["pytester"]
collect_ignore = ["formats/test_litertlm.py"] if sys.version_info < (3, 12) else []  # Google's builder is not installed


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: in the tier to run while editing")
    config.addinivalue_line("markers", "older: run on Python 3.11 too, which gets older releases of onnx2tf and LiteRT")
    config.addinivalue_line("markers", "heavy: left out unless asked for, with -m heavy, which .ci/run does")
    config.addinivalue_line("markers", "slow: left out unless asked for, with -m slow")
    config.addinivalue_line("markers", "node: needs Node and the TF.js packages")
    config.addinivalue_line("markers", "browser: needs Chromium too")


def pytest_collection_modifyitems(config, items):
    """A slow test runs only when slow ones are asked for, whichever tier its file is in."""
    if "slow" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("node") or item.get_closest_marker("browser"):
        try:
            require_javascript("webgl" if item.get_closest_marker("browser") else None)
        except BadInputError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(params=["saved_model", "tflite", pytest.param("tfjs", marks=pytest.mark.node)])
def runtime(request):
    return request.param
