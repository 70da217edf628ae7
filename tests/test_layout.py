"""The package's shape: which way imports run, and what every public name comes with."""

import ast
import inspect
import pathlib

import pytest

import jaxdist

PACKAGE = pathlib.Path(jaxdist.__file__).parent
# From the top. A part may import only from the floors below its own.
FLOORS = [
    "demo",
    "links",
    "training host islands",
    "cluster lock_free",
    "asynchronous",
    "checkpoint",
    "workers",
    "inspection job",
    "algorithms",
    "lockstep",
    "exchange fragments copies",
    "rule clock data freezing",
    "codecs sparse staleness extras iterables batch_statistics",
    "state kernel",
    "base",
]
FLOOR = {part: height for height, parts in enumerate(reversed(FLOORS)) for part in parts.split()}
DRIVERS = {"lockstep", "asynchronous", "lock_free", "cluster", "checkpoint", "islands"}


def nodes(kind):
    for path in PACKAGE.rglob("*.py"):
        if path != PACKAGE / "__init__.py":
            part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
            yield from (
                (part, n) for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, kind)
            )


def imports():
    for part, node in nodes(ast.Import | ast.ImportFrom):
        for alias in node.names:
            name = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            assert not getattr(node, "level", 0) and "._src" not in name
            if name.split(".")[0] == "jaxdist" and part != "demo":
                yield part, name.split(".")[1]


def test_imports_run_downwards():
    pairs = set(imports())
    assert {(a, b) for a, b in pairs if a != b and FLOOR[b] >= FLOOR[a]} == set()
    assert {a for a, _ in pairs} == set(FLOOR) - {"demo"}


def test_drivers_import_no_algorithm():
    assert {a for a, b in imports() if b == "algorithms"} & DRIVERS == set()


@pytest.mark.parametrize("hook", ["meet", "commit", "receive"])
def test_only_the_exchange_calls(hook):
    callers = [
        part
        for part, call in nodes(ast.Call)
        if getattr(call.func, "attr", None) == hook and ast.unparse(call.func.value) != "super()"
    ]
    assert callers == ["exchange"]


def test_every_public_name_has_an_example():
    modules = [
        jaxdist,
        jaxdist.codecs,
        jaxdist.staleness,
        jaxdist.host,
        jaxdist.checkpoint,
        jaxdist.links,
    ]
    public = [getattr(module, name) for module in modules for name in module.__all__]
    assert [x for x in public if not inspect.ismodule(x) and ">>> " not in x.__doc__] == []
