"""Reads and searches the pages, and installs them as a skill."""

import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kernelloop.errors import ProblemError

from ...problems.source.catalog import standalone
from ..brief import RuleFacts
from ..prompts.rendering import Prompts, render_file

TOPICS = Path(__file__).with_name("topics")
_MOST_FOUND = 3


@dataclass(frozen=True)
class Topic:
    name: str
    text: str
    problem: str
    kernel: str

    @property
    def title(self) -> str:
        return self.text.partition("\n")[0].removeprefix("# ")

    @property
    def page(self) -> str:
        return render_file(Path(__file__).with_name("page.md.j2"), topic=self)


@cache
def topics() -> dict[str, Topic]:
    return {
        folder.name: Topic(
            folder.name,
            (folder / "page.md").read_text(encoding="utf-8"),
            (folder / "problem.py").read_text(encoding="utf-8"),
            standalone(folder / "kernel.py"),
        )
        for folder in sorted(path.parent for path in TOPICS.glob("*/page.md"))
    }


def look_up(query: str) -> str:
    """The best page with its example, and the names of the next best."""
    named = query.strip().strip("`").lower()
    found = [topics()[named]] if named in topics() else _search(query)
    if not found:
        return "\n".join(
            ["No page matches. The pages are:" if named else "The pages are:", *map(_line, topics().values())]
        )
    return "\n".join([found[0].page, *(["Also of use:"] if found[1:] else []), *map(_line, found[1:])])


def install_skill(skills: Path) -> Path:
    """Replaces an earlier copy's files, and no others."""
    files = {f"references/{name}.md": topic.page for name, topic in topics().items()}
    rules = Prompts().render("rules.md.j2", rules=RuleFacts())
    files["SKILL.md"] = render_file(Path(__file__).with_name("skill.md.j2"), topics=topics().values(), rules=rules)
    folder = skills.expanduser() / "kernelloop"
    try:
        (folder / "references").mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise ProblemError(f"Cannot write {error.filename or folder}: {error.strerror}.") from None
    return folder


def _line(topic: Topic) -> str:
    return f"- `{topic.name}`: {topic.title}"


def _search(query: str) -> list[Topic]:
    words = re.findall(r"[^\W_]+", query[:1000].encode(errors="replace").decode())
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute("CREATE VIRTUAL TABLE pages USING fts5(name, title, text, tokenize = porter)")
        index.executemany("INSERT INTO pages VALUES (?, ?, ?)", [(x.name, x.title, x.text) for x in topics().values()])
        ranked = "SELECT name FROM pages WHERE pages MATCH ? ORDER BY bm25(pages, 5, 3, 1) LIMIT ?"
        rows = index.execute(ranked, (" OR ".join(f'"{word}"' for word in words), _MOST_FOUND)) if words else []
        return [topics()[name] for (name,) in rows]
