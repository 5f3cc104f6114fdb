"""Whether an error on the fast path is one that stock would give too. When in doubt, it is not."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from .diagnostics import CompilerError, parse_errors
from .source.split import Split, Unit

_MISSING_NAME = [
    r"'(?P<name>\w+)' was not declared in this scope",
    r"'(?P<scope>[\w:]+::)?(?P<name>\w+)' has not been declared",
    r"'(?P<name>\w+)' is not a (member of|namespace-name) ?(?P<scope>')?",
    r"'(?P<name>\w+)' (in namespace '(?P<scope>[\w:]+)' )?does not name a (template )?type",
    r"there are no arguments to '(?P<name>\w+)' that depend on a template parameter",
    r'identifier "(?P<name>\w+)" is undefined',
    r'(namespace "(?P<scope>[\w:]+)"|the global scope) has no (actual )?member "(?P<name>\w+)"',
]
# Wrong whichever headers are present, and whichever compiler reads it.
_CERTAIN = re.compile(
    r"expected (a |an )?['\"].+|expected an? (expression|declaration|identifier)|unrecognized token|extra text after"
    r"|expected (primary-expression|unqualified-id|initializer|declaration) before (?!'[>)]' token)"
    r"|stray '.+' in program|missing (terminating|closing) .+|invalid suffix|unable to find numeric literal"
    r"|.+ has no member named '|class \".+\" has no member|request for member '|expression must (have|be) "
    r"|too (few|many) arguments (to|in) function|redeclaration of|conflicting declaration|redefinition of"
    r"|\".+\" has already been (declared|defined)|assignment of read-only|lvalue required|invalid conversion from"
    r"|cannot convert '|could not convert '|invalid initialization of reference|cannot bind non-const"
    r"|argument of type \".+\" is incompatible|a value of type \".+\" cannot be|invalid operands of types"
    r"|invalid types '.+' for array subscript|.+ cannot be used as a function|call of overloaded '(min|max)\("
    r"|more than one instance of overloaded function|calling a __(host|device)__ function|narrowing conversion"
    r"|no matching function for call to '(at::Tensor::|min\(|max\(|dim3::)|static assertion failed"
    r"|no instance of overloaded function \"(min|max|atomic\w+|__\w+|nvcuda::.+)\"|a reference of type"
    r"|(no suitable|more than one) (constructor|conversion|user-defined).+\"(const )?(__half|__nv_bfloat16|float\d)"
    r"|the address of .+ cannot be taken|return value type does not match|return-statement with"
    r"|macro \".+\" (passed|requires) \d+ arguments|unterminated argument list|no match for 'operator\[\]'"
)
# g++ sees fewer conversions between torch's and CUDA's 16-bit types than nvcc does.
_DIFFERS_IN_GCC = re.compile(r"c10::(Half|BFloat16).*__(half|nv_bfloat)|__(half|nv_bfloat).*c10::(Half|BFloat16)")
_OPENS_A_LIBRARY = re.compile(r"\bnamespace\s+(::)?(std|at|c10|torch|py|pybind11|cuda|thrust|cub)\b")
_OURS = re.compile(r"kernelloop|pybind11|IListRef|c10::List|IValue|incomplete type|torch::autograd")
_ASSEMBLER = re.compile(
    r"(ptxas|nvcc) .*(error|fatal)|\S*(cc1plus|c\+\+|g\+\+|gcc): (fatal )?error: (unrecognized|bad)"
)

Cause = Literal["headers", "split"]
Supplier = Callable[[str, bool], Cause | None]
"""What may have kept a name from the compiler, if stock could know it. The flag says it may be in a namespace."""


@dataclass(frozen=True)
class Doubt:
    about: Cause
    reason: str


def doubt_about(
    log: str, files: Mapping[str, str], supplier: Supplier, split: tuple[Split, Unit] | None = None
) -> Doubt | None:
    """None if the first error is certainly the candidate's. `files` are the candidate's own."""
    errors = parse_errors(log)
    if not errors:
        return Doubt("split" if split else "headers", "the compiler failed without a message that we know")
    error = errors[0]
    reason = error.message[:160]
    if _ASSEMBLER.match(error.message) or re.search(r": No such file or directory$", error.message):
        return None
    own = [line for file, line in error.places if file in files]
    if lacking := re.search(r"kernelloop lacks (\w+)", log):
        return Doubt("headers", f"the lean headers lack {lacking[1]}")
    if not own or _OURS.search(error.message) or (error.places[0][0] not in files and "native/" in error.places[0][0]):
        return Doubt("headers", reason)
    if missing := _missing_name(error):
        name, qualified = missing
        if split and name in split[1].dropped_names:
            return Doubt("split", reason)
        if cause := supplier(name, qualified or any(map(_OPENS_A_LIBRARY.search, files.values()))):
            return Doubt(cause, reason)
        return None if not split or split[0].in_function_body(own[-1]) else Doubt("split", reason)
    if split and (_DIFFERS_IN_GCC.search(error.message) or not split[0].in_function_body(own[-1])):
        return Doubt("split", reason)
    if _CERTAIN.match(error.message):
        return None
    return Doubt("split" if split else "headers", reason)


def _missing_name(error: CompilerError) -> tuple[str, bool] | None:
    for pattern in _MISSING_NAME:
        if found := re.match(pattern, error.message):
            return found["name"], bool(found.groupdict().get("scope"))
    return None
