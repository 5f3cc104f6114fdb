"""The manual is true to the code: its links lead somewhere, its names exist, and its examples run."""

import ast
import contextlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_flags import flags_by_command
from service_harness import Served

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")]}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
KERNEL = """
class ModelNew(Model):
    def forward(self, x):
        return self.norm(x).clamp(min=0)
"""


def blocks(page, language):
    return [code for name, code in FENCE.findall(PAGES[ROOT / page]) if name == language]


def anchors(text):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\((?!http)([^)\s]+)\)", text)]
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = Path(os.path.normpath(page.parent / name)) if name else page
        if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
            broken.append((page.name, link))
    assert len(links) > 100 and broken == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in PAGES[ROOT / "README.md"]
    ] == []


def test_every_command_shown_exists_and_takes_its_flags():
    known, shown = flags_by_command(), []
    for page, text in PAGES.items():
        code = [line.removeprefix("$ ") for _, block in FENCE.findall(text) for line in block.splitlines()]
        code += re.findall(r"`([^`\n]+)`", FENCE.sub("", text))
        shown += [(page.name, re.sub(r"'.*?'|[#|].*", "", x).split()[1:]) for x in code if x.startswith("kernelloop ")]
    wrong = []
    for page, words in shown:
        flags = known.get(" ".join(words[:2])) or known.get(words[0])
        if flags is None or {word for word in words if word.startswith("--")} - flags:
            wrong.append((page, words))
    assert len(shown) > 50 and wrong == []


def test_the_variables_shown_are_those_that_are_read():
    read = set(re.findall(r'"(KERNELLOOP_[A-Z_]+)"', (ROOT / "kernelloop/settings.py").read_text()))
    assert set(re.findall(r"KERNELLOOP_[A-Z_]+", "".join(PAGES.values()))) == read


def test_the_table_of_warnings_has_those_that_the_judge_gives():
    source = "".join(path.read_text() for path in ROOT.glob("sandbox/**/*.py"))
    given = set(re.findall(r'(?:\.warn\(\s*|Notice\(code=)"(\w+)"', source))
    table = PAGES[ROOT / "docs/verdicts.md"].split("## Warnings")[1].split("## ")[0]
    listed = set(re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", table, re.MULTILINE))))
    assert len(given) > 20 and given - listed == set()
    assert {code for code in listed if f'"{code}"' not in source} == set()


def test_the_python_examples_parse():
    trees = [ast.parse(code) for page in PAGES for code in blocks(page, "python")]
    assert len(trees) > 5 and all(tree.body for tree in trees)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with contextlib.closing(Served(tmp_path_factory.mktemp("server"))) as served:
        yield served


@pytest.fixture
def as_user(served, tmp_path):
    """Runs a program in a folder that has the examples, with `kernelloop` on the path and the server's home."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    env = served.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def commands_of(guide, *left_out):
    """As one script, which stops at the first failure."""
    lines = [line[2:] for code in blocks(guide, "console") for line in code.splitlines() if line.startswith("$ ")]
    return "\n".join(["set -eo pipefail", *(line for line in lines if not line.startswith(left_out))])


@pytest.mark.slow
def test_the_python_api_on_the_example_problem(as_user, write):
    write("problem.py", blocks("docs/problems.md", "python")[0])
    write("kernel.py", KERNEL)
    check, client = (as_user(sys.executable, "-c", code) for code in blocks("docs/api.md", "python"))
    assert float(check) > 0 and client.splitlines()[-2:] == [str(["correct"] * 4), "4"]


@pytest.mark.slow
def test_the_guide_to_a_kernel(as_user, tmp_path):
    printed = as_user("bash", "-c", commands_of("docs/guide-agent.md", "claude "))
    assert "correct" in printed.splitlines() and (tmp_path / "fast_norm/manifest.json").is_file()
    assert (tmp_path / ".claude/skills/kernelloop/SKILL.md").is_file()


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_guide_to_a_server(as_user, served):
    script = commands_of("docs/guide-server.md", "kernelloop serve").replace("http://127.0.0.1:8000", served.url)
    printed = as_user("bash", "-c", script)
    assert printed.splitlines().count("correct") == 2 and "Revoked ada." in printed
    assert len(served.http.get("/v1/attempts?submitter=ada").json()["items"]) == 2
