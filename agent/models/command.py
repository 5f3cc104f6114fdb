"""Any command as the model: the prompt goes to its standard input, and the reply comes from its output."""

import asyncio
import os
import subprocess
import tempfile
from contextlib import suppress

import psutil

from ...problems.text import MAX_SOURCE_BYTES
from .base import LanguageModel, ModelError, Prompt, Try, storable

_NOT_STARTED = (126, 127)


class Command(LanguageModel):
    def __init__(self, command: str, deadline_seconds: float) -> None:
        super().__init__(deadline_seconds, on_budget=False)
        self._command = command

    async def _ask(self, prompt: Prompt, most_tokens: int, tries: list[Try]) -> None:
        # Files and not pipes, since a command need not read its input, and may leave a child that holds its output.
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            given.write(prompt.text.encode(errors="replace"))
            given.seek(0)
            # In a session of its own, Ctrl-C reaches the loop alone, which then ends the command.
            process = subprocess.Popen(
                self._command, shell=True, stdin=given, stdout=output, stderr=errors, start_new_session=True
            )
            try:
                while process.poll() is None:
                    if max(os.fstat(file.fileno()).st_size for file in (output, errors)) > 10 * MAX_SOURCE_BYTES:
                        raise ModelError("transient", "The command wrote without end.")
                    await asyncio.sleep(0.05)
            finally:
                _end(process)
            output.seek(0)
            errors.seek(0)
            if process.returncode:
                detail = storable(errors.read().decode(errors="replace")).strip()[-400:]
                message = f"The command ended with status {process.returncode}. {detail}".strip()
                raise ModelError("refused" if process.returncode in _NOT_STARTED else "transient", message)
            tries.append(Try([output.read().decode(errors="replace")], accepted=True, complete=True))


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.Error):
                member.kill()
        process.wait()
