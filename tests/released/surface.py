"""The public surface of the installed kernelloop, as lines of text that a later release must keep.

A line that starts with `needs` is something that callers must send, so a later release may add none to an old place.
"""

import asyncio
import inspect
import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import typer

import kernelloop

KERNELLOOP = [sys.executable, "-P", "-m", "kernelloop.cli.main"]
TESTS = Path(__file__).parents[1]
PROBLEM, CANDIDATE = TESTS / "samples/wasteful.py", TESTS / "samples/direct.py"


def kernelloop_in(folder, *arguments, env=None):
    env = os.environ | {"KERNELLOOP_HOME": str(folder / "home")} | (env or {})
    return subprocess.run([*KERNELLOOP, *map(str, arguments)], cwd=folder, env=env, capture_output=True, text=True)


def python_names():
    for name in kernelloop.__all__:
        thing = getattr(kernelloop, name)
        yield f"python {name}"
        if hasattr(thing, "model_json_schema"):
            yield from _schema_lines(f"python {name}", thing.model_json_schema(), sent=name != "Verdict")
        else:
            yield from _signature_lines(name, thing)
    for name, member in inspect.getmembers(kernelloop.Client):
        if not name.startswith("_"):
            yield f"python Client.{name}"
            yield from _signature_lines(f"Client.{name}", member) if callable(member) else ()


def commands():
    main = import_module("kernelloop.cli.main")
    for name in main.COMMANDS:
        module = main.module_of(name) if hasattr(main, "module_of") else f"commands.{name}"
        yield from _command_lines(name, typer.main.get_command(import_module(f"kernelloop.cli.{module}").app))


def routes(description):
    for path, operations in description["paths"].items():
        for method, operation in operations.items():
            place = f"route {method.upper()} {path}"
            yield place
            for parameter in operation.get("parameters", []):
                yield f"{place} {parameter['in']} {parameter['name']}"
                if parameter["required"]:
                    yield f"needs {place} :: {parameter['name']}"
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from _schema_lines(f"{place} body", content["schema"] | description, sent=True, depth=1)
            for status, response in operation["responses"].items():
                for content in response.get("content", {}).values():
                    yield from _schema_lines(f"{place} {status}", content["schema"] | description, depth=0)
    for name, schema in description["components"]["schemas"].items():
        yield from _schema_lines(f"schema {name}", schema | description, depth=1)


def mcp_tools(folder):
    from mcp import Client, StdioServerParameters

    async def listed():
        env = os.environ | {"KERNELLOOP_HOME": str(folder / "home")}
        async with Client(StdioServerParameters(command=KERNELLOOP[0], args=[*KERNELLOOP[1:], "mcp"], env=env)) as one:
            return (await one.list_tools()).tools

    for tool in asyncio.run(listed()):
        yield from _schema_lines(f"tool {tool.name}", tool.input_schema, sent=True)
        yield from _schema_lines(f"tool {tool.name} result", tool.output_schema or {})


def outputs(folder):
    """Exit codes and JSON fields, from really running each command."""
    lines = []

    def run(label, *arguments):
        done = kernelloop_in(folder, *arguments)
        printed = json.loads(done.stdout.splitlines()[-1])
        outcome = [printed[key] for key in ("status", "code", "ending") if printed.get(key)]
        lines.append(f"output {label}: exits {done.returncode} {' '.join(outcome)}".strip())
        lines.extend(_field_lines(f"output {label}: ", printed))
        return printed

    (folder / "wrong.py").write_text(CANDIDATE.read_text().replace("return", "return 1 +"))
    (folder / "empty.py").write_text("")
    (folder / "level1").mkdir()
    (folder / "level1/1_wasteful.py").write_text(PROBLEM.read_text())
    (folder / "level_1_problem_1_sample_0_kernel.py").write_text(CANDIDATE.read_text())
    cpu = ["--device", "cpu", "--json"]
    attempt = run("check", "check", PROBLEM, CANDIDATE, *cpu)["attempt"]
    run("check, wrong", "check", PROBLEM, "wrong.py", *cpu)
    run("check, empty", "check", PROBLEM, "empty.py", *cpu)
    run("check, no problem", "check", "nothing", CANDIDATE, *cpu)
    run("check, no server", "check", PROBLEM, CANDIDATE, "--server", "http://127.0.0.1:1", *cpu)
    run("check, only built", "check", PROBLEM, CANDIDATE, "--stop-after", "build", *cpu)
    run("export", "export", attempt, "--json")
    run("optimize", "optimize", PROBLEM, "--from", CANDIDATE, "--attempts", "1", "--eager-only", *cpu)
    run("optimize, no problem", "optimize", "nothing", *cpu)
    run("problems import", "problems", "import", PROBLEM, "--name", "mine", "--json")
    run("problems list", "problems", "list", "--json")
    run("problems audit", "problems", "audit", "mine", *cpu)
    run("bench", "bench", ".", "--kernelbench", ".", *cpu)
    # Whether these succeed depends on the machine.
    for label, *arguments in (["verify", attempt, "--json"], ["doctor", "--json"], ["attempts", "dump"]):
        printed = json.loads(kernelloop_in(folder, label, *arguments).stdout.splitlines()[-1])
        lines.extend(_field_lines(f"output {label}: ", printed))
    return lines


def broken_promises(released, current):
    """What is gone, and what is newly required in a place that was there before."""
    released, current = set(released), set(current)
    gone = {line for line in released - current if not line.startswith("needs ")}
    gone = {line for line in gone if ".checker_version = " not in line}  # That one is meant to rise.
    required = {line for line in current - released if line.startswith("needs ")}
    return sorted(gone | {line for line in required if line.removeprefix("needs ").partition(" :: ")[0] in released})


def _signature_lines(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"python {name} takes {parameter.name}{position}"
        if parameter.default is not parameter.empty:
            yield f"python {name} {parameter.name} = {parameter.default!r}"
        elif parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"needs python {name} :: {parameter.name}"


def _command_lines(name, command):
    yield f"command {name}"
    for own, child in getattr(command, "commands", {}).items():
        yield from _command_lines(f"{name} {own}", child)
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        is_argument = parameter in arguments
        for spelling in (
            [f"#{arguments.index(parameter)}"] if is_argument else parameter.opts + parameter.secondary_opts
        ):
            kind = "flag" if getattr(parameter, "is_flag", False) else "many" if parameter.multiple else "value"
            yield f"command {name} {spelling} {kind}"
            if parameter.required:
                yield f"needs command {name} :: {spelling}"
            elif parameter.default is not None and spelling != "--timeout":  # Its default is that of `Options`.
                yield f"command {name} {spelling} = {parameter.default!r}"


def _schema_lines(place, schema, *, sent=False, depth=3, root=None):
    root = root or schema
    if reference := schema.get("$ref"):
        if not depth:
            yield f"{place} is {reference.rpartition('/')[2]}"
            return
        schema = root
        for key in reference.split("/")[1:]:
            schema = schema[key]
    yield place
    yield from (f"{place} is {schema[key]}" for key in ("type", "const") if key in schema)
    yield from (f"{place} may be {value!r}" for value in schema.get("enum", []))
    if schema.get("default") is not None and not isinstance(schema["default"], dict):
        yield f"{place} = {schema['default']!r}"
    yield from (f"needs {place} :: {name}" for name in schema.get("required", []) if sent)
    inner = [(place, each, depth) for each in schema.get("anyOf", [])]
    inner += [(f"{place}[]", schema.get(key), depth) for key in ("items", "additionalProperties")]
    inner += [(f"{place}.{name}", each, max(depth - 1, 0)) for name, each in schema.get("properties", {}).items()]
    for name, each, left in inner:
        if isinstance(each, dict):
            yield from _schema_lines(name, each, sent=sent, depth=left, root=root)


def _field_lines(place, printed):
    """Two levels of a list's items. Deeper objects are those of the REST schema."""
    for key, value in printed.items():
        yield f"{place}{key}"
        if key in ("attempts", "problems", "findings") and isinstance(value, list) and value:
            yield from (f"{place}{key}[].{inner}" for inner in value[0])
