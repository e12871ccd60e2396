"""Private names stay in compat/, and imports point one way."""

import ast
import re
from pathlib import Path

import pytest

import lightning_offload

ROOT = Path(lightning_offload.__file__).parent
SOURCES = {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text()) for path in ROOT.rglob("*.py")}
# Each may import from itself and from those on later lines.
LAYERS = [
    "__init__ cli",
    "integrations",
    "engine",
    "distributed",
    "optim",
    "activations",
    "runtime",
    "storage",
    "planning",
    "bucket scaler gradient_math shadow",
    "compat",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}


def imports(path):
    """Yield the full name of all that a module imports, at whatever place in it."""
    for node in ast.walk(SOURCES[path]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def naming(pattern):
    """Return the modules that import such a name or use it in their code."""

    def names(path):
        nodes = (node for node in ast.walk(SOURCES[path]) if isinstance(node, ast.Attribute | ast.Name))
        return [*imports(path), *map(ast.unparse, nodes)]

    return {path for path in SOURCES if any(re.search(pattern, name) for name in names(path))}


def layer_of(path):
    return re.match(r"\w+", path)[0]


def test_only_compat_names_what_is_private_to_torch():
    assert set(map(layer_of, naming(r"^(torch|Tensor|nn)(\.(?!ops\b)\w+)*\._[A-Za-z]"))) == {"compat"}


@pytest.mark.parametrize("name", ["_getframe", "walk_stack", "currentframe", r"inspect\.stack", r"unittest\.mock"])
def test_no_module_looks_at_its_callers_or_mocks(name):
    assert naming(rf"\b{name}\b") == set()


def test_imports_point_down():
    pairs = {
        (path, name.split(".")[1])
        for path in SOURCES
        for name in imports(path)
        if name.startswith("lightning_offload.")
    }
    assert ("engine/engine.py", "runtime") in pairs
    # A name that is no layer's comes from the package's own __init__.
    upward = [(path, target) for path, target in pairs if DEPTH.get(target, 0) < DEPTH[layer_of(path)]]
    assert upward == []


@pytest.mark.parametrize(
    ("package", "unknown"), [("common", "trainer|fabric|deepspeed"), ("fabric", "trainer|deepspeed")]
)
def test_imports_point_down_among_the_integrations(package, unknown):
    users = naming(rf"^lightning_offload\.integrations\.({unknown})\b")
    assert users and not [path for path in users if path.startswith(f"integrations/{package}/")]


def test_no_module_imports_a_private_name_but_compat():
    users = {path for path in SOURCES if any(re.search(r"(^|\.)_[A-Za-z]", name) for name in imports(path))}
    assert set(map(layer_of, users)) == {"compat"}


def test_the_core_imports_nothing_from_lightning():
    users = naming(r"^(lightning|pytorch_lightning|lightning_fabric)\.")
    assert {path for path in users if DEPTH[layer_of(path)] > DEPTH["integrations"]} == {"compat/lightning.py"}
