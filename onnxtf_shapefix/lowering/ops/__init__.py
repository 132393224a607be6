"""One function for each operator whose onnx2tf handler guesses the layout, needs static dims or errs at the edges.

Importing this package imports every module in it, which registers their lowerings.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
