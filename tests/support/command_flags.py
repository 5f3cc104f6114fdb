"""The commands of `kernelloop`, and the flags that each takes."""

from importlib import import_module

import typer
from kernelloop.cli.main import COMMANDS, module_of


def flags_by_command():
    """A subcommand is listed under its full name, such as `tokens create`."""
    found = {}

    def add(name, command):
        found[name] = {flag for each in command.params for flag in each.opts + each.secondary_opts} | {"--help"}
        for own, child in getattr(command, "commands", {}).items():
            add(f"{name} {own}", child)

    for name in COMMANDS:
        add(name, typer.main.get_command(import_module(f"kernelloop.cli.{module_of(name)}").app))
    return found
