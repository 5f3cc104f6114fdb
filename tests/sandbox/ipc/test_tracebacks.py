"""A traceback shows the user's frames, wherever their libraries lie."""

import runpy

import pytest
from kernelloop.sandbox.ipc.tracebacks import own_traceback


def test_a_virtual_environment_inside_the_folder_is_not_the_users_code(tmp_path):
    (library := tmp_path / "venv/lib/site-packages/library.py").parent.mkdir(parents=True)
    library.write_text("def descend(depth):\n    return descend(depth - 1) if depth else 1 / 0\n")
    (own := tmp_path / "models/own.py").parent.mkdir()
    own.write_text("descend(9)\n")
    with pytest.raises(ZeroDivisionError) as raised:
        runpy.run_path(str(own), runpy.run_path(str(library)))
    assert own_traceback(raised.value, tmp_path).splitlines() == [
        "models/own.py:1, in <module>",
        "    descend(9)",
        "ZeroDivisionError: division by zero",
    ]
