"""One function per operator. Importing this package imports every module in it, which fills the table of operators."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f".{_module.name}", __name__)
