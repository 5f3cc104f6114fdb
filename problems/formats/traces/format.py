"""A definition and its workloads. They are stored as they came, beside a `problem.py` that reads them."""

import json
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from kernelloop.errors import ProblemError

from ...blobs import Content, FileSet, content_of
from ...spec import Problem, ProblemSettings
from ...text import clean_source, decode_source
from ..base import ProblemFormat
from ..files import ProblemFiles, syntax_tree
from ..imports import global_names
from .schema import Definition, MatchRule, TraceWorkload, size_of
from .signature import in_order_of_reference

if TYPE_CHECKING:
    from ...task import Task

DEFINITION, WORKLOADS, CASES = "definition.json", "workload.jsonl", "cases.json"
_CARRIED = Path(__file__).with_name("carried")
_MOST_WORKLOADS = 1000


class TraceFormat(ProblemFormat):
    name = "trace"
    harness_files = ("trace_support/",)

    def recognize(self, found: ProblemFiles) -> Problem | None:
        is_flashinfer = (found.chosen or "").startswith("definitions/")
        if not is_flashinfer and (found.chosen is not None or DEFINITION not in found.files):
            return None
        path = found.chosen or DEFINITION
        listing = f"workloads/{path.partition('/')[2]}l" if is_flashinfer else WORKLOADS
        if listing not in found.files:
            raise ProblemError(f"{path} has no workloads: {listing} is missing.")
        text = decode_source(found.files[path])
        definition = _parsed(Definition, text, path)
        reference = clean_source(definition.reference)
        if "run" not in global_names(tree := syntax_tree("reference.py", reference)):
            raise ProblemError(f"The reference in {path} does not define `run`.", "missing_function")
        definition = in_order_of_reference(definition, tree, path)
        lines = _workload_lines(decode_source(found.files[listing]), listing)
        files: dict[str, Content] = {DEFINITION: text.encode(), "reference.py": reference.encode()}
        files[WORKLOADS] = "".join(f"{line}\n" for line in lines.values()).encode()
        cases = []
        for place, line in lines.items():
            workload = _parsed(TraceWorkload, line, place)
            try:
                cases.append(_case(definition, workload, is_flashinfer=is_flashinfer))
            except ValueError as error:
                raise ProblemError(f"{place}: {error}.") from None
            files |= {x.path: _blob(found, x.path, place) for x in workload.inputs.values() if x.type == "safetensors"}
        files = {str(PurePosixPath(name)).lstrip("/"): content for name, content in files.items()}
        facts = definition.model_dump(include={"name", "op_type", "custom_inputs_entrypoint"})
        files[CASES] = json.dumps(facts | {"is_flashinfer": is_flashinfer, "cases": cases}).encode()
        files |= {f"trace_support/{each.name}": each.read_bytes() for each in _CARRIED.glob("*.py")}
        files["problem.py"] = files.pop("trace_support/problem.py")
        return Problem(name=found.name, format=self.name, files=FileSet(files))

    def load_task(self, problem: Problem, folder: Path, settings: ProblemSettings) -> "Task":
        from ..kernelbench.task import KernelBenchTask

        if settings.precision or settings.sizes:
            raise ProblemError("A definition's workloads fix its sizes and dtypes. Edit those instead.", "bad_option")
        task = KernelBenchTask(folder / problem.entry, settings)
        # Its own rule lets a share of the elements be wrong. A user's bound holds for every one.
        task.checker = None if settings.tolerances else task.checker
        return task

    def summary(self, problem: Problem) -> str:
        definition = _parsed(Definition, problem.files.get(DEFINITION, b"").decode(errors="replace"), DEFINITION)
        return (definition.description or definition.name).strip().partition("\n")[0]


def _parsed(kind: Any, text: str, place: str) -> Any:
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        raise ProblemError(
            f"{place}: {'.'.join(map(str, first['loc']))[:200]} {first['msg']}.".replace(":  ", ": ")
        ) from None


def _workload_lines(text: str, path: str) -> dict[str, str]:
    """By where each stands. flashinfer-bench wraps a workload in a trace."""
    found = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                whole = json.loads(line)
                found[f"{path}, line {number}"] = json.dumps(whole.get("workload", whole))
        except (ValueError, AttributeError, RecursionError):
            raise ProblemError(f"{path}, line {number}: it is not a JSON object.") from None
    if not 0 < len(found) <= _MOST_WORKLOADS:
        raise ProblemError(f"{path} must hold 1 to {_MOST_WORKLOADS} workloads.")
    return found


def _case(definition: Definition, workload: TraceWorkload, *, is_flashinfer: bool) -> dict[str, Any]:
    axes = definition.axis_values(workload.axes)
    inputs, outputs = (
        {name: dict(x) | {"shape": x.shape and [size_of(each, axes) for each in x.shape]} for name, x in specs.items()}
        for specs in (definition.inputs, definition.outputs)
    )
    for name, spec in inputs.items():
        spec |= dict(workload.inputs[name]) if name in workload.inputs else {"type": "random"}
    is_low_bit = definition.op_type == "moe" or "moe_fp8_block_scale" in definition.name
    their_rule = MatchRule(required_matched_ratio=0.95 if is_low_bit else 1.0)
    rule = their_rule if is_flashinfer else workload.tolerance
    return {"given": workload.axes, "axes": axes, "inputs": inputs, "outputs": outputs, "rule": dict(rule)}


def _blob(found: ProblemFiles, path: str, place: str) -> Content:
    """As in their loaders, the path may begin with folders that lie above the set's."""
    parts = PurePosixPath(path.lstrip("/")).parts
    endings = ["/".join(parts[start:]) for start in range(len(parts))] if ".." not in parts else []
    if not path.endswith(".safetensors") or not (name := next((x for x in endings if x in found.files), None)):
        raise ProblemError(f"{place}: {path[:200]} is missing. FLASHINFER_TRACE_DIR can name the folder that holds it.")
    return content_of(found.files, name)
