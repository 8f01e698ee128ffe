"""Finds the tests that use a private name of asynclog. All other tests are the contract.

It reads a test's source, with any scripts in its strings, and follows each fixture, helper and
constant that the source names. A name is a dotted path, such as `support.clock.JobClock`.
"""

import ast
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

TESTS = Path(__file__).parents[1]
API = re.findall(r"asynclog[\w.]+", (TESTS / "data/public-api.txt").read_text())
API += ["asynclog.__version__", "asynclog.__file__", "asynclog.cli.main"]  # main is the command
PUBLIC = {name.rsplit(".", cut)[0] for name in API for cut in range(4)}
PACKAGE = "".join(path.read_text() for path in TESTS.parent.glob("asynclog/**/*.py"))
PRIVATE_ATTRIBUTES = set(re.findall(r"(?:self\.|def |^ *)(_[^\W_]\w*)", PACKAGE, re.M))


def is_internal(item):
    """Tells whether anything that the pytest item may run uses a private name."""
    module = item.path.relative_to(TESTS).with_suffix("")
    places = [".".join(x.parts) for x in (module, *(up / "conftest" for up in module.parents))]
    test = f"{item.cls.__name__}.{item.originalname}" if item.cls else item.originalname
    names = [test, *item.fixturenames]
    todo, seen = {f"{place}.{name}" for place in places for name in names}, set()
    if "device" in names and not re.search("fake (kernel|events)", item.name):
        todo.remove("conftest.device")  # only its fake devices use private names
    while todo:
        seen.add(name := todo.pop())
        if name in PRIVATE_ATTRIBUTES or (name.startswith("asynclog.") and name not in PUBLIC):
            return True
        todo |= _used_by(name) - seen
    return False


@cache
def _used_by(name):
    """Gives the names that a definition in tests/ uses. A whole module uses all that it defines."""
    parts = name.split(".")
    for end in range(len(parts), 0, -1):
        path = TESTS.joinpath(*parts[:end])
        for file in filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py")):
            uses, rest = _uses_in(".".join(parts[:end]), file), parts[end:]
            keys = (rest[0], ".".join(rest)) if rest else list(uses)  # a class, and its test
            return set().union(*(uses[key] for key in keys))
    return set()


@cache
def _uses_in(module, file):
    """Maps each name at the top of a file to the names that its definition uses."""
    source, uses = file.read_text(), defaultdict(set)
    lines, own = source.splitlines(), set(re.findall(r"(?:self\.|def )(_\w+)(?: =|\()", source))

    def add(name, node):
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        text = "\n".join(lines[first - 1 : node.end_lineno])
        uses[name] |= {f"{module}.{x.id}" for x in ast.walk(node) if isinstance(x, ast.Name)}
        uses[name] |= set(re.findall(r"""(?:\.|attr\([^"]*")(_\w+)""", text)) - own
        uses[name] |= set(re.findall(r"\basynclog(?:\.\w+)+", text))
        uses[name] |= {f"conftest.{x}" for x in re.findall(r'getfixturevalue\("(\w+)', text)}
        for origin, imported in re.findall(r"from ([\w.]+) import \(?\s*([\w, *]+)", text):
            uses[name] |= {f"{origin}.{x.split()[0]}".rstrip(".*") for x in imported.split(", ")}

    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                uses[alias.asname or alias.name.split(".")[0]].add(origin + alias.name)
        elif isinstance(node, ast.ClassDef) and node.name.startswith("Test"):
            for member in (*node.decorator_list, *node.bases, *node.body):
                is_test = getattr(member, "name", "").startswith("test")
                add(f"{node.name}.{member.name}" if is_test else node.name, member)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            add(node.name, node)
        else:
            for each in ast.walk(node):
                if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
                    add(each.id, node)
    return uses
