"""What is exported is promised: the record may grow, but each call that fits it must still work."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

from asynclog import SyncReport, Wait

RECORD = Path(__file__).parent / "data" / "public-api.txt"
INTEGRATIONS = ("lightning", "transformers", "accelerate")
MODULES = ["asynclog", "asynclog.sinks", *(f"asynclog.integrations.{x}" for x in INTEGRATIONS)]
SPECIAL = ("__init__", "__enter__", "__getitem__")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def describe(path, value):
    if not inspect.isclass(value):
        yield path + (signature(value) if callable(value) else "")
        return
    yield f"class {path}({', '.join(base.__name__ for base in value.__bases__)})"
    made_by_us = dataclasses.is_dataclass(value) or value.__name__ in ("Captured", "Epoch", "Sink")
    for name, member in {**inspect.get_annotations(value), **vars(value)}.items():
        if (name in SPECIAL or not name.startswith("_")) and not (
            made_by_us and name == "__init__"
        ):
            yield f"{path}.{name}" + (signature(member) if inspect.isfunction(member) else "")


def public_api():
    exported = {"find_syncs.Report.over": SyncReport.over, "find_syncs.Wait": Wait}
    for module in map(import_module, MODULES):
        exported |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    return [line for item in exported.items() for line in describe(*item)]


def test_names_and_signatures_are_as_recorded():
    assert sorted(public_api()) == sorted(RECORD.read_text().splitlines())
