"""The rules that keep the source easy to carry on."""

import ast
import graphlib
import shutil

import pytest

from bridge.wire import limits, messages
from bridge.wire.operations import BY_REQUEST
from codegen.__main__ import GENERATORS, stale
from tests.support.common import ROOT


def imports_in(folder):
    """What each module imports, also inside functions and under `TYPE_CHECKING`."""
    paths = {
        ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(
            ".__init__"
        ): path
        for path in folder.rglob("*.py")
    }

    def named(node):
        if isinstance(node, ast.Import):
            return [alias.name for alias in node.names]
        full = [f"{node.module}.{alias.name}" for alias in node.names]
        return [
            name if name in paths or name.endswith("._native") else node.module for name in full
        ]

    return {
        module: {
            name
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.Import | ast.ImportFrom)
            for name in named(node)
            if name in paths
        }
        for module, path in paths.items()
    }


def test_no_module_imports_itself_by_any_path():
    graph = imports_in(ROOT / "bridge")
    assert (
        {*graphlib.TopologicalSorter(graph).static_order()} == {*graph} > {"bridge.client.client"}
    )


def test_a_hidden_cycle_is_found(tmp_path):
    (folder := tmp_path / "package").mkdir()
    (folder / "a.py").write_text("if TYPE_CHECKING:\n    from package.b import B")
    (folder / "b.py").write_text("def later():\n    from package import a")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(imports_in(folder)).prepare()


def test_every_request_is_in_the_table_of_operations():
    assert set(messages.Request.__subclasses__()) == set(BY_REQUEST)


def test_no_generated_file_is_stale():
    assert stale() == []


def test_a_changed_fact_or_file_is_found(tmp_path, monkeypatch):
    for name in GENERATORS:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    (tmp_path / "protocol/schema.json").write_text("{}")
    monkeypatch.setattr(limits, "MAX_GROUPS", 32)
    assert stale(tmp_path) == ["protocol/schema.json", "native/generated/limits.hpp"]
