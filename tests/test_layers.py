"""Each package imports only from those listed before it, and no modules import each other."""

import ast
import re
from pathlib import Path

import networkx as nx
import pytest

ROOT = Path(__file__).parents[1]
PACKAGE = "ops_committor_xai"
LAYERS = [
    "utils",
    "kernels",
    "frames",
    "cvs",
    "data",
    "io",
    "models",
    "explain",
    "sampling",
    "analysis",
    "plotting",
    "systems",
    "workflows",
    "cli",
]
# The command line calls the public names, and the package's own __init__ lists them.
TOP_LEVEL_MODULES = {PACKAGE, f"{PACKAGE}.__main__"}


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULE_PATHS = {get_module_name(path): path for path in (ROOT / PACKAGE).rglob("*.py")}


def iter_imported_names(source, package):
    """Yield the dotted names in all import statements, at any depth, and in string literals."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                parents = package.rsplit(".", level - 1)[:1] if level else []
                base = ".".join(filter(None, [*parents, module]))
                yield from (f"{base}.{alias.name}" for alias in aliases)
            case ast.Constant(value=str(text)) if re.fullmatch(r"\w+(\.\w+)+", text):
                yield text if text.startswith(PACKAGE) else f"{PACKAGE}.{text}.?"


def find_imported_modules(source, package):
    modules = set()
    for name in iter_imported_names(source, package):
        parent = name.rpartition(".")[0]
        modules.update([module for module in (name, parent) if module in MODULE_PATHS][:1])
    return modules


@pytest.fixture(scope="module")
def import_graph():
    graph = nx.DiGraph()
    for module, path in MODULE_PATHS.items():
        if module not in TOP_LEVEL_MODULES:
            source = path.read_text(encoding="utf-8")
            imported = find_imported_modules(source, get_module_name(path.parent / "__init__.py"))
            graph.add_edges_from((module, target) for target in imported - {module})
    return graph


def get_layer_index(module):
    return LAYERS.index("cli" if module == PACKAGE else module.split(".")[1])


@pytest.mark.parametrize(
    "source",
    [
        "def f():\n    from ops_committor_xai.cli.main import main",
        "if TYPE_CHECKING:\n    import ops_committor_xai.cli.main",
        "from ops_committor_xai.cli import main",
        "from ..cli.main import main",
        "import_module('ops_committor_xai.cli.main')",
        "MODULES = {'entry point': 'cli.main'}",
    ],
)
def test_find_imported_modules_detects_hidden_imports(source):
    assert find_imported_modules(source, f"{PACKAGE}.utils") == {f"{PACKAGE}.cli.main"}


def test_packages_import_only_from_earlier_layers(import_graph):
    upward_imports = [
        f"{module} -> {target}"
        for module, target in import_graph.edges
        if get_layer_index(target) > get_layer_index(module)
    ]
    assert not upward_imports, "\n".join(upward_imports)


def test_modules_have_no_import_cycle(import_graph):
    cycles = [sorted(c) for c in nx.strongly_connected_components(import_graph) if len(c) > 1]
    assert not cycles, "\n".join(map(str, cycles))


def test_benchmarks_import_nothing_from_tests():
    imports = [
        f"{path.name}: {name}"
        for path in (ROOT / "benchmarks").rglob("*.py")
        for name in iter_imported_names(path.read_text(encoding="utf-8"), "benchmarks")
        if name.split(".")[0] == "tests"
    ]
    assert imports == []
