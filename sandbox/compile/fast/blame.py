"""Whether an error on the fast path is one that stock would give too. When in doubt, it is not."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from ..diagnostics import CompilerError, parse_errors
from ..source.split import Split, Unit
from ..toolchain.compilers import NATIVE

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
    r"|a __global__ function |a (host|__device__) function call cannot be configured"
    r"|macro \".+\" (passed|requires) \d+ arguments|unterminated argument list|no match for 'operator\[\]'"
)
# g++ sees fewer conversions between torch's and CUDA's 16-bit types than nvcc does.
_DIFFERS_IN_GCC = re.compile(r"c10::(Half|BFloat16).*__(half|nv_bfloat)|__(half|nv_bfloat).*c10::(Half|BFloat16)")
_OPENS_A_LIBRARY = re.compile(r"\bnamespace\s+(::)?(std|at|c10|torch|py|pybind11|cuda|thrust|cub)\b")
_LIBRARY = re.compile(r"::|\b(AT|C10|TORCH|PYBIND11|CUDA)_|\bPy[A-Z_]|\b(cu|CU)[a-zA-Z]|incomplete|class or namespace")
_OURS = re.compile(
    r"kernelloop|pybind11|brace-enclosed|::index|IListRef|c10::List|IValue|incomplete type|torch::autograd"
)
_CERTAIN_ANYWHERE = re.compile(
    r"(ptxas|nvcc) .*(error|fatal)|\S*(cc1plus|c\+\+|g\+\+|gcc): (fatal )?error: (unrecognized|bad)"
    r"|.*: No such file or directory$|redefinition of 'void\* PyInit_"
    r"|no matching function for call to 'wrap_pybind_function\(<unresolved overloaded"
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
    """Why the first error might be the fast path's fault, or None if it is certainly the candidate's.

    `files` are the candidate's own.
    """
    default: Cause = "split" if split else "headers"
    if lacking := re.search(r"#error kernelloop lacks (\w+)", log):
        return Doubt("headers", f"the lean headers lack {lacking[1]}")
    errors = parse_errors(log)
    if not errors:
        return Doubt(default, "the compiler failed without a message that we know")
    error = errors[0]
    if _CERTAIN_ANYWHERE.match(error.message):
        return None
    cause = _cause(error, files, supplier, split)
    return cause and Doubt(cause, error.message[:160])


def _cause(
    error: CompilerError, files: Mapping[str, str], supplier: Supplier, split: tuple[Split, Unit] | None
) -> Cause | None:
    own = [(file, line) for file, line in error.places if file in files]
    if "kernelloop::device_only" in error.message:
        return "split"
    if not own or _OURS.search(error.message) or error.places[0][0].startswith(str(NATIVE)):
        return "headers"
    opens_a_library = any(map(_OPENS_A_LIBRARY.search, files.values()))
    missing = _missing_name(error)
    if missing and split and missing[0] in split[1].dropped_names:
        return "split"
    if missing and (cause := supplier(missing[0], missing[1] or opens_a_library)):
        return cause
    if split and (_DIFFERS_IN_GCC.search(error.message) or not any(split[0].in_function_body(n) for _, n in own)):
        return "split"
    if missing or _CERTAIN.match(error.message):
        return None
    # The compiler is stock's own, and neither the message nor the line involves a header that we left out.
    lines = [text for file, line in own for text in files[file].split("\n")[line - 1 : line]]
    involved = opens_a_library or _LIBRARY.search(" ".join([error.message, *error.details, *lines]))
    if not (split and split[1] is split[0].host) and len(own) == len(error.places) and not involved:
        return None
    return "split" if split else "headers"


def _missing_name(error: CompilerError) -> tuple[str, bool] | None:
    for pattern in _MISSING_NAME:
        if found := re.match(pattern, error.message):
            return found["name"], bool(found.groupdict().get("scope"))
    return None
