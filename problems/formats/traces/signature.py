"""The order of a definition's inputs and outputs. Tools that sort JSON keys lose it, and the reference still has it."""

import ast

from kernelloop.errors import ProblemError

from .schema import Definition, TensorSpec


def in_order_of_reference(definition: Definition, reference: ast.Module, path: str) -> Definition:
    """With its inputs as `run` takes them, and its outputs as `run` returns them, wherever the names tell."""
    runs = [node for node in reference.body if isinstance(node, ast.FunctionDef) and node.name == "run"]
    if not runs:
        return definition
    inputs, outputs = _inputs(definition.inputs, runs[-1].args, path), _outputs(definition.outputs, runs[-1])
    return definition.model_copy(update={"inputs": inputs, "outputs": outputs})


def _inputs(specs: dict[str, TensorSpec], arguments: ast.arguments, path: str) -> dict[str, TensorSpec]:
    names = [each.arg for each in (*arguments.posonlyargs, *arguments.args)]
    if set(names[: len(specs)]) == set(specs):
        return {name: specs[name] for name in names[: len(specs)]}
    is_misplaced = any(name != given and name in specs for name, given in zip(names, specs, strict=False))
    is_too_many = len(specs) > len(names) and not arguments.vararg
    if is_misplaced or is_too_many or len(specs) < len(names) - len(arguments.defaults):
        takes, given = (", ".join(each)[:300] for each in (names, specs))
        raise ProblemError(f"{path}: its reference is run({takes}), and its inputs are {given}. They must match.")
    return specs


def _outputs(specs: dict[str, TensorSpec], run: ast.FunctionDef) -> dict[str, TensorSpec]:
    """By a last line such as `return output.to(dtype), lse`, in which each value names another output."""
    match run.body[-1]:
        case ast.Return(ast.Tuple(values) | ast.List(values)):
            names = [_first_name(value) for value in values]
            if sorted(names) == sorted(specs):
                return {name: specs[name] for name in names}
    return specs


def _first_name(value: ast.expr) -> str:
    while isinstance(value, ast.Call | ast.Attribute):
        value = value.func if isinstance(value, ast.Call) else value.value
    return value.id if isinstance(value, ast.Name) else ""
