"""Runs the installed `kernelloop` command as a user would, and names the samples that these tests give it."""

import os
import subprocess
import sys
from pathlib import Path

KERNELLOOP = [sys.executable, "-P", "-m", "kernelloop.cli.main"]
TESTS = Path(__file__).parents[1]
PROBLEM, CANDIDATE = TESTS / "samples/wasteful.py", TESTS / "samples/direct.py"


def kernelloop_in(folder, *arguments, env=None):
    env = os.environ | {"KERNELLOOP_HOME": str(folder / "home")} | (env or {})
    return subprocess.run([*KERNELLOOP, *map(str, arguments)], cwd=folder, env=env, capture_output=True, text=True)
