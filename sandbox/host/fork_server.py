"""The worker's side of the fork parent: starts it, and asks it for confined judges and runners."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelloop.capacity import usable_cores
from kernelloop.errors import InfraError
from kernelloop.settings import memory_limit

from ..ipc.channel import Channel, ChannelClosed
from ..isolation.handle import CappedOutput, Confined, Finished
from ..isolation.layers import active_layers
from ..isolation.policy import GIB, Policy, clean_env
from ..runtime.heap import KEEPING_ENV

_OUTPUT_CAP = 16_000
_MOST_COMPILERS = 16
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


def _inductor_compilers() -> int:
    """How many compile workers Inductor gets.

    Its pool needs /dev/shm and a writable /proc, which only namespaces give, and each worker takes memory.
    """
    if "namespaces" not in active_layers():
        return 1
    return max(min(usable_cores(), memory_limit() // (2 * GIB), _MOST_COMPILERS), 1)


class ForkServer:
    def __init__(self, kind: str, folder: Path, preloads: Sequence[str]) -> None:
        """It imports torch and the `preloads`, so that its children need not."""
        self._kind = kind
        self._folder = folder
        self._preloads = preloads
        self._lock = threading.Lock()
        self._start()

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        read_end, write_end = os.pipe()
        env = clean_env() | device_kind_env(self._kind) | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        # Enough to bridge the gap between two operators. On a busy machine the default costs milliseconds for each.
        env["GOMP_SPINCOUNT"] = "10000"
        env |= KEEPING_ENV if self._kind == "cpu" else {}
        command = [sys.executable, "-P", "-u", "-m", "kernelloop.sandbox.zygote", str(theirs.fileno()), self._folder]
        with theirs, os.fdopen(write_end) as output:
            self._process = subprocess.Popen(
                [*command, *self._preloads],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd="/",
                env=env | {"HOME": str(self._folder), "TMPDIR": str(self._folder)},
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._channel = Channel(ours)
        self._log = CappedOutput(read_end, _OUTPUT_CAP)
        self._ready = False

    def wait_until_ready(self) -> None:
        with self._lock:
            self._ensure_ready()

    def _ensure_ready(self) -> None:
        if self._process.poll() is not None:
            self._channel.close()
            self._start()
        if not self._ready:
            try:
                self._channel.receive(timeout=600)
            except (ChannelClosed, TimeoutError):
                self.close()
                raise InfraError(f"torch could not be imported:\n{self._log.text()[-2000:]}", "no_torch") from None
            self._ready = True

    def spawn(self, policy: Policy, role: str = "runner", *, wrapper: Sequence[str] = ()) -> Child:
        """`role` is `judge`, `runner`, or the name of another module with a `serve(channel)`.

        With a `wrapper`, the runner is a new interpreter, started by that command.
        """
        control, channel, turns = (socket.socketpair() for _ in range(3))
        read_end, write_end = os.pipe()
        child = Child(Confined(control[0], CappedOutput(read_end, _OUTPUT_CAP)), Channel(channel[0]), turns[0])
        request = {"policy": policy.to_json(), "layers": active_layers(), "role": role, "wrapper": list(wrapper)}
        with control[1], channel[1], turns[1], os.fdopen(write_end), self._lock:
            self._ensure_ready()
            self._channel.send(request, [control[1].fileno(), write_end, channel[1].fileno(), turns[1].fileno()])
        return child

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()
