"""A script, run confined: lists the names in preprocessed C++, by where they are declared. It errs towards too many."""

import json
import re
import sys

_DIRECTIVE = re.compile(r"^#(\w*) *(\w*)(\(?).*", re.MULTILINE)
_TOKEN = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\d[\w']*|[A-Za-z_]\w*|[{}();*]""")


def macros_in(text: str) -> dict[str, bool]:
    """The macros that are still defined at the end, and whether each takes arguments."""
    macros = {}
    for directive, name, parenthesis in _DIRECTIVE.findall(text):
        if directive == "define":
            macros[name] = bool(parenthesis)
        elif directive == "undef":
            macros.pop(name, None)
    return macros


def declared_in(tokens: list[str]) -> dict[str, set[str]]:
    names: dict[str, set[str]] = {"globals": set(), "scoped": set(), "hidden": set()}
    scopes, statement = ["globals"], []
    for index, token in enumerate(tokens):
        if token == "(":
            # `typedef void (*callback)(int)` declares a name inside parentheses.
            is_pointer = tokens[index + 1 : index + 2] == ["*"] and "typedef" in statement
            scopes.append(scopes[-1] if is_pointer else "hidden")
        elif token == "{":
            scopes.append(_scope_opened(scopes[-1], statement))
        elif token in ("}", ")"):
            scopes = scopes[:-1] or scopes
        else:
            names[scopes[-1]].add(token)
        if token in ("{", "}", ";"):
            statement = []
        else:
            statement.append(token)
    return names


def _scope_opened(outer: str, statement: list[str]) -> str:
    if outer == "hidden" or statement[-1:] in (['"C"'], ['"C++"']) or statement[-1:] == ["namespace"]:
        return outer
    if "namespace" in statement:
        return outer if "inline" in statement else "scoped"
    return outer if "enum" in statement and "class" not in statement else "hidden"


def main() -> None:
    text = sys.stdin.buffer.read().decode(errors="replace")
    macros = macros_in(text)
    names = declared_in(_TOKEN.findall(_DIRECTIVE.sub("", text)))
    kinds = {
        "macros": [name for name, called in macros.items() if not called],
        "call_macros": [name for name, called in macros.items() if called],
        "globals": names["globals"],
        "scoped": names["scoped"],
        "words": set().union(*names.values()),
    }
    json.dump({kind: sorted(filter(str.isidentifier, found)) for kind, found in kinds.items()}, sys.stdout)


if __name__ == "__main__":
    main()
