import os

import pytest

from onnxtf_shapefix import BadInputError
from onnxtf_shapefix.system.javascript import require_javascript

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
QUICK_FILES = {"architecture", "conversion", "fix", "frozen", "inspect", "large", "options", "platform", "released"}
# What depends most on the releases of onnx2tf, TensorFlow and LiteRT, of which Python 3.11 gets older ones.
OLDER_FILES = {"compiled_model", "for_onnx2tf", "low_bit", "published", "safety", "static"}
HEAVY_FILES = {"edges", "locating", "noise", "onnx2tf_route", "quantised", "tfjs_bytes", "unstable"}
pytest_plugins = ["pytester"]


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: in the tier to run while editing")
    config.addinivalue_line("markers", "older: run on Python 3.11 too")
    config.addinivalue_line("markers", "heavy: left out unless asked for, with -m heavy, which .ci/run does")
    config.addinivalue_line("markers", "slow: left out unless asked for, with -m slow")
    config.addinivalue_line("markers", "node: needs Node and the TF.js packages")
    config.addinivalue_line("markers", "browser: needs Chromium too")


def pytest_collection_modifyitems(items):
    for item in items:
        for tier, files in {"quick": QUICK_FILES, "older": OLDER_FILES, "heavy": HEAVY_FILES}.items():
            if item.path.stem.removeprefix("test_") in files and not item.get_closest_marker("slow"):
                item.add_marker(tier)


def pytest_runtest_setup(item):
    if item.get_closest_marker("node") or item.get_closest_marker("browser"):
        try:
            require_javascript("webgl" if item.get_closest_marker("browser") else None)
        except BadInputError as error:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))


@pytest.fixture(params=["saved_model", "tflite", pytest.param("tfjs", marks=pytest.mark.node)])
def runtime(request):
    return request.param
