"""The worker's side of the fork parent: starts it, and asks it for confined judges and runners."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from kernelloop.capacity import usable_cores
from kernelloop.errors import Cancelled, InfraError
from kernelloop.settings import memory_limit

from ..ipc.channel import Channel, ChannelClosed
from ..isolation.handle import CappedOutput, Confined, Finished
from ..isolation.layers import active_layers
from ..isolation.policy import GIB, Policy, clean_env
from ..runtime.heap import KEEPING_ENV

_OUTPUT_CAP = 16_000
_MOST_COMPILERS = 16
_SANDBOX = "kernelloop.sandbox"
JUDGE, RUNNER = f"{_SANDBOX}.judge.main", f"{_SANDBOX}.runner.main"
COMPILERS = ("torch._dynamo", "torch._inductor.config", "triton", "triton.language")
"""The modules that a child needs if it compiles anything."""


@dataclass(frozen=True)
class Child:
    process: Confined
    channel: Channel
    turns: socket.socket

    def hang_up(self) -> None:
        self.channel.close()
        self.turns.close()

    def stop(self) -> Finished:
        finished = self.process.stop()
        self.hang_up()
        return finished


def device_kind_env(kind: str) -> dict[str, str]:
    """Settings that are read on import, so the fork parent needs them as well as its children."""
    # Without a GPU, Triton can still be checked, in its interpreter.
    env = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"} if kind == "cpu" else {}
    return env | {"TORCHINDUCTOR_COMPILE_THREADS": str(_inductor_compilers())}


def _parent_env(kind: str) -> dict[str, str]:
    env = clean_env() | device_kind_env(kind) | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    # Enough to bridge the gap between two operators. On a busy machine the default costs milliseconds for each.
    env["GOMP_SPINCOUNT"] = "10000"
    return env | (KEEPING_ENV if kind == "cpu" else {})


def _inductor_compilers() -> int:
    """How many compile workers Inductor gets.

    Its pool needs /dev/shm and a writable /proc, which only namespaces give, and each worker takes memory.
    """
    if "namespaces" not in active_layers():
        return 1
    return max(min(usable_cores(), memory_limit() // (2 * GIB), _MOST_COMPILERS), 1)


class ForkServer:
    """A process has one for each kind of device and environment, for as long as anything holds it."""

    _held: ClassVar[dict[Hashable, "ForkServer"]] = {}
    _holding: ClassVar = threading.Lock()

    @classmethod
    @contextmanager
    def held(cls, kind: str, folder: Path, preloads: Sequence[str]) -> Iterator["ForkServer"]:
        """Returns at once. The parent imports torch and the `preloads`, so that its children need not.

        It removes the holder's `folder` if this process is killed.
        """
        env = _parent_env(kind)
        key = (os.getpid(), *env.items())
        with cls._holding:
            server = cls._held[key] = cls._held.get(key) or cls(env)
            server._folders.append(folder)
        try:
            server._preload(preloads)
            yield server
        finally:
            with cls._holding:
                server._folders.remove(folder)
                if not server._folders:
                    cls._held.pop(key)._stop()

    def __init__(self, env: dict[str, str]) -> None:
        self._env = env
        self._folders: list[Path] = []
        self._imports = dict.fromkeys([JUDGE, RUNNER, "torch.utils.cpp_extension"])
        self._lock = threading.Lock()
        self._start()

    def wait_until_ready(self) -> None:
        with self._lock:
            self._ensure_ready()

    def spawn(self, policy: Policy, module: str = RUNNER, *, wrapper: Sequence[str] = ()) -> Child:
        """The child runs the `serve(channel)` of that module.

        With a `wrapper`, it is a new interpreter, started by that command.
        """
        control, channel, turns = (socket.socketpair() for _ in range(3))
        read_end, write_end = os.pipe()
        child = Child(Confined(control[0], CappedOutput(read_end, _OUTPUT_CAP)), Channel(channel[0]), turns[0])
        request = {"policy": policy.to_json(), "layers": active_layers(), "module": module, "wrapper": list(wrapper)}
        with control[1], channel[1], turns[1], os.fdopen(write_end), self._lock:
            self._ensure_ready()
            self._channel.send(request, [control[1].fileno(), write_end, channel[1].fileno(), turns[1].fileno()])
        return child

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        read_end, write_end = os.pipe()
        self._home = tempfile.mkdtemp(prefix="kernelloop-")
        with theirs, os.fdopen(write_end) as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", f"{_SANDBOX}.zygote", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env=self._env | {"HOME": self._home, "TMPDIR": self._home},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(ours)
        self._log = CappedOutput(read_end, _OUTPUT_CAP)
        self._unanswered = 0

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()
        shutil.rmtree(self._home, ignore_errors=True)

    def _preload(self, modules: Sequence[str]) -> None:
        with self._lock:
            self._imports |= dict.fromkeys(modules)
            self._ask_to_import()

    def _ask_to_import(self) -> None:
        self._unanswered += 1
        with suppress(ChannelClosed):  # Whoever needs it next starts it again.
            self._channel.send({"imports": [*self._imports], "folders": [self._home, *map(str, self._folders)]})

    def _ensure_ready(self) -> None:
        if not self._folders:
            raise Cancelled
        if self._process.poll() is not None:
            self._stop()
            self._start()
            self._ask_to_import()
        while self._unanswered:
            try:
                self._channel.receive(timeout=600)
            except (ChannelClosed, TimeoutError):
                self._stop()
                raise InfraError(f"torch could not be imported:\n{self._log.text()[-2000:]}", "no_torch") from None
            self._unanswered -= 1
