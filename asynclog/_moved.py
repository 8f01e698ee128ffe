"""Keeps importable the module paths that users' pickles name, after their classes have moved."""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

# Old module -> (new module, {old name: new name}).
_MOVED = {
    "batch": ("core.batch", {name: name for name in ("Batch", "Row")}),
    "media": (
        "core.media",
        {name: name for name in ("Config", "Histogram", "Image", "Media", "Text")},
    ),
    "troubles": ("runtime.diagnostics", {"Troubles": "Diagnostics"}),  # an opened sink holds one
}


def register_old_modules() -> None:
    """Add a stand-in for each old module, which imports the new one on first use."""
    for old in _MOVED:
        module = ModuleType(f"asynclog.{old}")
        vars(module)["__getattr__"] = partial(_find, old)
        sys.modules[module.__name__] = module
        setattr(sys.modules["asynclog"], old, module)


def _find(old: str, name: str) -> object:
    new, names = _MOVED[old]
    if name not in names:
        raise AttributeError(f"module 'asynclog.{old}' has no attribute {name!r}")
    return getattr(import_module(f"asynclog.{new}"), names[name])
