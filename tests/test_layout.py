import ast
import collections
import graphlib
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from kernelloop.cli.main import COMMANDS, module_of
from kernelloop.ops.table import files_for

ROOT = Path(__file__).parents[1]
LAYERS = ["runtime", "ops", "problems", "sandbox", "agent", "optimizer", "migrations", "service", "cli"]
# These are copied into candidates, captures and exports, or are problems as a user would write them.
CARRIED = {"builtin", "topics", "carried", "include"}


def module_name(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return parts[1:] if parts[0] == "kernelloop" else parts


FILES = [path for top in ["kernelloop", *LAYERS] for path in (ROOT / top).rglob("*") if "__pycache__" not in path.parts]
MODULES = {
    module_name(path): ast.parse(path.read_text())
    for path in FILES
    if path.suffix == ".py" and not CARRIED & set(path.relative_to(ROOT).parts)
}


def imports_of(module):
    """Those inside functions and under TYPE_CHECKING too."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.split(".")[0] == "kernelloop"):
            named = tuple(node.module.split(".")) if node.module else ()
            base = module[: -node.level] + named if node.level else named[1:]
            for alias in node.names:
                places = [(*base, alias.name), (*base, alias.name, "__init__"), base, (*base, "__init__")]
                yield next(place for place in places if place in MODULES)


def test_imports_run_one_way_between_the_top_folders():
    rank = {name: place for place, name in enumerate(LAYERS)} | {"__init__": len(LAYERS)}
    edges = [(module, other) for module in MODULES for other in imports_of(module)]
    assert len(edges) > 500 and [edge for edge in edges if rank.get(edge[1][0], -1) > rank.get(edge[0][0], -1)] == []


def test_no_imports_run_in_a_circle_between_files_or_folders():
    graph = collections.defaultdict(set)
    for module in MODULES:
        for other in set(imports_of(module)) - {module}:
            # Seen from the folder that holds both, a file or subfolder needs another.
            depth = next(place for place, (one, two) in enumerate(zip(module, other, strict=False), 1) if one != two)
            graph[".".join(module[:depth])].add(".".join(other[:depth]))
    graphlib.TopologicalSorter(graph).prepare()


def test_the_runtime_imports_nothing_else_of_ours():
    assert {other[0] for module in MODULES if module[0] == "runtime" for other in imports_of(module)} == {"runtime"}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_kernels_that_are_shipped_import_only_each_other(device):
    shipped = {module_name(ROOT / "ops" / name) for name in files_for(device) if name.endswith(".py")}
    assert len(shipped) > 10 and {other for module in shipped for other in imports_of(module)} <= shipped


def test_a_type_name_stands_for_one_thing():
    homes = collections.defaultdict(list)
    for module, tree in MODULES.items():
        for node in tree.body:
            match node:
                case ast.ClassDef(name) | ast.Assign([ast.Name(name)]) if name[0].isupper() and not name.isupper():
                    homes[name].append(module)
    assert {name: places for name, places in homes.items() if len(places) > 1} == {}


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert set(listed) == {".".join(["kernelloop", *module[:-1]]) for module in MODULES if module[-1] == "__init__"}


def imported_by(modules):
    script = "".join(f"import kernelloop.{name}\n" for name in modules) + "import sys; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-P", "-c", script], text=True).split())


@pytest.mark.slow
def test_only_judges_and_runners_import_torch():
    free = [module for module in MODULES if module[0] in ("agent", "service", "cli") or "__init__" in module[1:]]
    names = [".".join(module).removesuffix(".__init__") for module in free if not module[-1].startswith("cluster")]
    assert "torch" not in imported_by([*names, "sandbox.evaluate"])


def test_help_imports_nothing_slow():
    assert not {"pydantic", "httpx", "sqlalchemy", "jinja2"} & imported_by(
        f"cli.{module_of(name)}" for name in COMMANDS
    )


def test_only_the_settings_module_reads_our_variables():
    def names_one(tree):
        texts = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
        return any(re.fullmatch(r"KERNELLOOP_[A-Z_]+", str(text)) for text in texts)

    # A package must find the cache without kernelloop.
    assert [module for module, tree in MODULES.items() if names_one(tree)] == [
        ("settings",),
        ("runtime", "compile_cache"),
    ]
