import ast
import subprocess
import sys
from pathlib import Path

import pytest
from kernelloop.cli.main import COMMANDS

ROOT = Path(__file__).parents[1]
MAY_IMPORT = {
    "problems": set(),
    "sandbox": {"problems"},
    "agent": {"problems", "sandbox"},
    "service": {"problems", "sandbox", "agent", "migrations"},
    "cli": {"problems", "sandbox", "agent", "service"},
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts)
        nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        imported |= {(node.module or node.names[0].name).split(".")[0] for node in nodes if node.level == depth}
    assert imported - {folder} <= MAY_IMPORT[folder]


def test_only_judges_and_runners_import_torch():
    packages = [path.parent for folder in MAY_IMPORT for path in (ROOT / folder).rglob("__init__.py")]
    # What is under agent/standalone is copied into candidates and exports, and never imported here.
    modules = [".".join(one.relative_to(ROOT).parts) for one in packages if "standalone" not in one.parts]
    modules += ["problems.catalog", "sandbox.verdict", "sandbox.evaluate", "agent.loop", "service.local"]
    modules += [f"cli.{path.stem}" for path in (ROOT / "cli").glob("[a-z]*.py")]
    script = "".join(f"import kernelloop.{name}\n" for name in modules) + "import sys; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)


def test_help_imports_nothing_slow():
    script = "".join(f"import kernelloop.cli.{module}\n" for module, _ in COMMANDS.values())
    script += "import sys; sys.exit(', '.join({'pydantic', 'httpx', 'sqlalchemy', 'jinja2'} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-P", "-c", script], check=True)
