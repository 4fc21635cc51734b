"""The benchmarks and the conformance checks need packages that `make test` lacks, so a rename breaks them unseen."""

import ast
import importlib

import pytest

from tests.support.commands import ROOT

SCRIPTS = sorted(
    path for folder in ("benchmarks", "examples", "tests/conformance") for path in ROOT.glob(f"{folder}/*.py")
)
OURS = ("pyllama", "pyllama_tools", "include_api", "benchmarks", "tests")


def exists(module, name):
    """A module that needs an absent package of someone else's is taken on trust."""
    try:
        if not hasattr(importlib.import_module(module), name):
            importlib.import_module(f"{module}.{name}")
    except ModuleNotFoundError as error:
        return error.name.partition(".")[0] not in OURS
    return True


def missing(source):
    """The names that it imports from our modules, or reads as their attributes, and that are not there."""
    nodes, used, bound = list(ast.walk(ast.parse(source))), set(), {}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and not node.level:
            used |= {(node.module, one.name) for one in node.names if one.name != "*"}
        elif isinstance(node, ast.Import):
            bound |= {one.asname or one.name: one.name for one in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in bound:
            used.add((bound[node.value.id], node.attr))
    return {
        f"{module}.{name}" for module, name in used if module.partition(".")[0] in OURS and not exists(module, name)
    }


@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_script_uses_only_names_that_exist(path):
    assert missing(path.read_text(encoding="utf-8")) == set()


def test_a_name_that_is_gone_is_found():
    source = (
        "import include_api as api\nfrom pyllama.ggml import Graph, Gone\nfrom pyllama.gone import x\napi.llama_gone"
    )
    assert missing(source) == {"pyllama.ggml.Gone", "pyllama.gone.x", "include_api.llama_gone"}
