"""A script, run confined: builds the request in `request.json` with torch's own code, and does not load it."""

import json
import os
import subprocess
import sys
from pathlib import Path


def main() -> None:
    from torch.utils import cpp_extension

    request = json.loads(Path("request.json").read_text(encoding="utf-8"))
    # Loading would run the candidate's static initialisers here, beside files that are about to be cached.
    cpp_extension._import_module_from_library = lambda *_: None
    try:
        cpp_extension.load(
            request["name"],
            [str(Path("src", name).absolute()) for name in request["sources"]],
            extra_cflags=request["cflags"],
            extra_cuda_cflags=request["cuda_cflags"],
            extra_ldflags=request["ldflags"],
            extra_include_paths=[str(Path("src", path)) for path in request["include_paths"]],
            build_directory=str(Path.cwd()),
            with_cuda=request["with_cuda"],
            is_python_module=request["is_python_module"],
            verbose=True,
        )
    except (RuntimeError, ValueError) as error:
        if isinstance(ninja := error.__cause__, subprocess.CalledProcessError):
            # The tools have printed the cause, if there is one. A signal is passed on as a shell does.
            sys.exit(ninja.returncode if ninja.returncode > 0 else 128 - ninja.returncode)
        sys.exit(f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    os._exit(0)  # Unloading torch takes a second.


if __name__ == "__main__":
    main()
