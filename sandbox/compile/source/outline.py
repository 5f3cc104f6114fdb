"""Guesses which instances of kernel templates the host code uses, so that nvcc need not wait for g++ to find out.

The outline is the host code less all that does not lead to a template's arguments. nvcc works the arguments out.
"""

from collections.abc import Iterator, Sequence

from .declarations import UNNAMED, Declaration, DeclarationKind, Macros
from .effort import Unsplittable, spend
from .launches import replacement_of
from .tokens import Token, closing, closing_angle, words_of

_PREFIX = "kernelloop_outline_"
_DECLARES_CONSTANT = {"constexpr", "const", "using"}


class Outline:
    """The host code, cut down to what instantiates kernel templates.

    Raises `Unsplittable` where that guess would plainly be wrong. The compilers find other wrong guesses.
    """

    def __init__(self, source: str, declarations: Sequence[Declaration], macros: Macros) -> None:
        self._source, self._all, self._macros = source, declarations, macros
        templates = [found for found in declarations if found.is_template and found.names]
        self._kernels = {found.names[0].text for found in templates if found.kind is DeclarationKind.KERNEL}
        self._leads = set(self._kernels)
        """Those, and the templates and macros that lead to them."""
        bodies = [(x.names[0].text, words_of(x.tokens)) for x in templates if x.kind is DeclarationKind.HOST]
        bodies += macros.bodies.items()
        while more := {name for name, words in bodies if words & self._leads} - self._leads:
            spend(len(bodies))
            self._leads |= more

    def text(self) -> str:
        """The outline as C++, to be put after the device code."""
        pieces = [f"static void* volatile {_PREFIX}kernel;"]
        for number, found in enumerate(self._all):
            pieces += (self._macro(token) for token in found.tokens if token.text == "#define" and token.parts)
            code = [token for token in found.tokens if token.kind != "directive"]
            if found.kind is not DeclarationKind.KERNEL and words_of(code) & self._leads:
                pieces.append(self._function(found, number))
        return "\n".join(filter(None, pieces))

    def _macro(self, define: Token) -> str:
        if (name := define.parts[0]).text not in self._leads:
            return ""
        body = replacement_of(define)
        head = self._slice(define.parts[: len(define.parts) - len(body)])
        return f"#undef {_PREFIX}{name.text}\n#define {_PREFIX}{head} {self._statements(body)}"

    def _function(self, found: Declaration, number: int) -> str:
        if found.kind is not DeclarationKind.HOST or not found.is_function:
            raise Unsplittable("a kernel template is named outside a function")
        if found.body is None:
            return ""
        head = f"void {_PREFIX}{number}()"
        if found.is_template:
            parameters = self._slice(found.tokens[: _arguments_end(found.tokens, 0) + 1])
            head = f"{parameters} void {_PREFIX}{found.names[0].text}()"
        opening = "".join(f"{'inline ' * (name == UNNAMED)}namespace {name} {{ " for name in found.scope)
        return f"{opening}{head} {self._statements(found.tokens[found.body :])}{'}' * len(found.scope)}"

    def _statements(self, tokens: Sequence[Token]) -> str:
        kept, needed = [], set[str]()
        for declared, text, own in reversed([*self._pieces(tokens)]):
            if declared is None or declared in needed:
                kept.append(text)
                needed |= self._macros.expand(words_of(own))
        if "scalar_t" in needed and any(word.startswith("AT_DISPATCH") for word in words_of(tokens)):
            raise Unsplittable("torch chooses a kernel template's arguments")
        return " ".join(reversed(kept))

    def _pieces(self, tokens: Sequence[Token]) -> Iterator[tuple[str | None, str, Sequence[Token]]]:
        """For each brace, constant and use of a lead: the name that it declares, its outline, and its tokens."""
        for index, token in enumerate(tokens):
            spend(1)
            if token.text in ("{", "}"):
                yield None, token.text, ()
            elif token.text == "constexpr" and index and tokens[index - 1].text == "if":
                raise Unsplittable("it has an if constexpr")
            elif token.text in _DECLARES_CONSTANT and (own := _constant_at(tokens, index)):
                yield own[[x.text for x in own].index("=") - 1].text, self._slice(own), own
            elif token.text in self._leads:
                yield None, *self._use(tokens, index)

    def _use(self, tokens: Sequence[Token], index: int) -> tuple[str, Sequence[Token]]:
        name, first = tokens[index].text, index
        if name in self._macros.bodies:
            has_arguments = name in self._macros.with_arguments and _text_at(tokens, index + 1) == "("
            own = tokens[index : (closing(tokens, index + 1) if has_arguments else index) + 1]
            return f"{_PREFIX}{self._slice(own)}", own
        while first > 1 and tokens[first - 1].text == "::" and tokens[first - 2].kind == "word":
            first -= 2
        own = tokens[index : _arguments_end(tokens, index) + 1]
        scope = "".join(token.text for token in tokens[first:index])
        if name in self._kernels:
            return f"{_PREFIX}kernel = (void*)&{scope}{self._slice(own)};", own
        return f"{scope}{_PREFIX}{self._slice(own)}();", own

    def _slice(self, tokens: Sequence[Token]) -> str:
        spend(len(tokens))
        return self._source[tokens[0].start : tokens[-1].end]


def _text_at(tokens: Sequence[Token], index: int) -> str:
    return tokens[index].text if index < len(tokens) else ""


def _arguments_end(tokens: Sequence[Token], name: int) -> int:
    if _text_at(tokens, name + 1) != "<" or not (end := closing_angle(tokens, name + 1)):
        raise Unsplittable("a template's arguments are deduced")
    return end


def _constant_at(tokens: Sequence[Token], index: int) -> Sequence[Token]:
    """A short statement such as `constexpr int TILE = 64;`, or else nothing."""
    texts = [token.text for token in tokens[index : index + 60]]
    texts = texts[: texts.index(";") + 1] if ";" in texts else []
    if "=" not in texts[2:5] or "{" in texts:
        return ()
    own = tokens[index : index + len(texts)]
    # Other values that are only `const` are mostly not known before the code runs.
    return () if texts[0] == "const" and words_of(own[texts.index("=") :]) else own
