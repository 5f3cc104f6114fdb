"""The `kernelloop` command.

So that `--help` is quick, a subcommand's module only declares it, and imports what does the work when it runs.
"""

import importlib
import io
import os
import signal
import sys

import typer

from kernelloop.errors import KernelloopError

COMMANDS = {
    "problems": "List, audit, start and import problems.",
    "bench": "Judge a KernelBench run folder, and print fast_p.",
    "doctor": "Check this machine, and say how to fix what is missing.",
    "check": "Judge one candidate against a problem.",
    "profile": "Rank the modules of a whole model by time, and make problems of them.",
    "optimize": "Search for a faster kernel, or a faster whole model.",
    "export": "Write a kernel to a folder that works without kernelloop.",
    "mcp": "Give a coding agent tools to write kernels.",
    "skill": "Install the pages on kernel techniques as a coding agent's skill.",
    "serve": "Serve the API and the dashboard, and judge what is submitted.",
    "verify": "Measure an attempt again, and record whether it held.",
    "attempts": "Dump and prune recorded attempts.",
    "tokens": "Make, list and revoke access tokens.",
}
"""The line of each in `--help`."""


def module_of(command: str) -> str:
    """The module that holds a command's `app`."""
    return f"commands.owner.{command}" if command in ("serve", "attempts", "tokens") else f"commands.{command}"


def main() -> None:
    if sys.getfilesystemencoding() == "ascii":
        # Names of files and arguments would be as unreadable as the output.
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    name, *arguments = sys.argv[1:] or ["--help"]
    if name not in COMMANDS:
        _overview()([name, *arguments], prog_name="kernelloop")
        return
    app = importlib.import_module(f".{module_of(name)}", __package__).app
    # Like Ctrl-C, so that a command stopped by a scheduler cancels its attempts and removes its scratch folders.
    # Not `mcp`, which would go on waiting for its standard input to close.
    if name != "mcp":
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(arguments, prog_name=f"kernelloop {name}")
    except KernelloopError as error:
        from rich.console import Console

        from .views.verdict import plain

        Console(stderr=True).print(plain(f"Error: {error}"), soft_wrap=True)
        sys.exit(3 if error.owner == "infrastructure" else 2)


def _overview() -> typer.Typer:
    app = typer.Typer(add_completion=False, rich_markup_mode=None)

    def show_version(asked: bool) -> None:
        if asked:
            from importlib.metadata import version

            print(version("kernelloop"))
            raise typer.Exit

    @app.callback(help="Turn a PyTorch reference into a faster kernel that you can trust.")
    def root(_: bool = typer.Option(False, "--version", callback=show_version, help="Show the version.")) -> None: ...

    for name, summary in COMMANDS.items():
        app.command(name, short_help=summary)(lambda: None)
    return app


if __name__ == "__main__":
    main()
