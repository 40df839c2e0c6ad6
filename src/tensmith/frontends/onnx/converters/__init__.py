"""Converters, which translate attributes and opsets into calls of `ops`. Importing this registers every module's."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
