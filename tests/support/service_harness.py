"""Real servers, databases and clusters on loopback, for the service's tests and benchmarks."""

import contextlib
import itertools
import json
import os
import pwd
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

KERNELLOOP = [sys.executable, "-P", "-c", "from kernelloop.cli.main import main; main()"]
TOKEN = "the-owners-token-for-tests"

PROBLEM = """import torch


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x) + 1


def get_inputs():
    return [torch.randn(32, 32)]


def get_init_inputs():
    return []
"""


def candidate(expression="x.clamp(min=0) + 1", note=""):
    head = f"import time\nimport torch\n# {note}\n\n\nclass ModelNew(torch.nn.Module):\n"
    return f"{head}    def forward(self, x):\n        return {expression}\n"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)
    return result


class Served:
    """`kernelloop serve` in a process of its own. It can be killed, and started again on the same port."""

    def __init__(self, home, *flags, env=None, launcher=()):
        self._launcher = launcher
        self.home, self.flags, self.port = Path(home), flags, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.env = os.environ | {"KERNELLOOP_HOME": str(home), "KERNELLOOP_TOKEN": TOKEN} | (env or {})
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=200)
        self.home.mkdir(parents=True, exist_ok=True)
        self.start()

    def start(self):
        with (self.home / "output").open("a") as output:
            command = [*self._launcher, *KERNELLOOP, "serve", "--port", str(self.port), *self.flags]
            self.process = subprocess.Popen(command, env=self.env, stdout=output, stderr=output)
        eventually(self._answers, 180)

    def stop(self, how=signal.SIGINT):
        self.process.send_signal(how)
        return self.process.wait(90)

    def close(self):
        self.http.close()
        self.stop()

    @property
    def output(self):
        return (self.home / "output").read_text()

    @property
    def worker(self):
        return next(iter(psutil.Process(self.process.pid).children()), None)

    def command(self, *arguments):
        env = {name: value for name, value in self.env.items() if name != "KERNELLOOP_TOKEN"}
        return subprocess.run([*KERNELLOOP, *map(str, arguments)], env=env, capture_output=True, text=True)

    def _answers(self):
        assert self.process.poll() is None, self.output
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/health").is_success


class PostgreSQL:
    """A cluster of its own in a temporary folder. PostgreSQL refuses to run as root."""

    binaries = next(iter(sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)), None) or (
        Path(found).parent if (found := shutil.which("initdb")) else None
    )

    def __init__(self):
        self.folder, self.port = Path(tempfile.mkdtemp(prefix="kernelloop-postgres-")), free_port()
        self._user = pwd.getpwnam("nobody") if os.getuid() == 0 else None
        if self._user:
            os.chown(self.folder, self._user.pw_uid, self._user.pw_gid)
        self._numbers = itertools.count()
        self._run("initdb", "--auth=trust", "--username=tester", "--no-sync", "--encoding=UTF8", "--locale=C", "data")
        self.start()

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k ''"
        self._run("pg_ctl", "start", "--wait", "--timeout=120", "-D", "data", "-l", "log", "-o", options)

    def crash(self):
        self._run("pg_ctl", "stop", "--wait", "-D", "data", "--mode=immediate")

    def new_database(self):
        """A schema of its own, which is far quicker to make than a database."""
        import psycopg

        url, name = f"postgresql://tester@127.0.0.1:{self.port}/postgres", f"test{next(self._numbers)}"
        with psycopg.connect(url) as connection:
            connection.execute(f"CREATE SCHEMA {name}")
        return f"{url}?options=-csearch_path%3D{name}"

    def close(self):
        self.crash()
        shutil.rmtree(self.folder)

    def _run(self, program, *arguments):
        identity = {"user": self._user.pw_uid, "group": self._user.pw_gid} if self._user else {}
        done = subprocess.run([self.binaries / program, *arguments], cwd=self.folder, capture_output=True, **identity)
        assert done.returncode == 0, done.stderr.decode()


class RayCluster:
    """`env` is what a process needs to join it."""

    def __init__(self, *nodes):
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))  # Short, since it holds the paths of sockets.
        self.env = {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this keeps Ray to loopback.
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": str(self.folder),
            "RAY_enable_metrics_collection": "0",
            "RAY_prestart_worker_first_driver": "0",
        }
        command = [sys.executable, Path(__file__).with_name("ray_cluster.py"), self.folder, *map(json.dumps, nodes)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, env=os.environ | self.env, **pipes)
        self.address = self._read("address").split()[1]

    def kill_node(self, number):
        print(number, file=self._process.stdin, flush=True)
        self._read("removed")

    def close(self):
        self._process.communicate(timeout=90)
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read(self, word):
        return next(line for line in self._process.stdout if line.startswith(word))


def sandboxed(root):
    """The judges and runners that descend from a process, oldest first. Each works in a scratch folder."""
    found = []
    for process in psutil.Process(root).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "kernelloop.sandbox.zygote" in process.cmdline() and os.getpgid(process.pid) == process.pid:
                found += [process] * Path(process.cwd()).name.startswith(("scratch-", "first-pass"))
    return sorted(found, key=psutil.Process.create_time)


def fill(folder):
    """Takes all the room on a small disk. Returns the file that holds it."""
    ballast = Path(folder, "ballast")
    with ballast.open("wb", buffering=0) as file:
        for size in (2**26, 2**20, 2**12):
            with contextlib.suppress(OSError):
                while True:
                    os.posix_fallocate(file.fileno(), os.fstat(file.fileno()).st_size, size)
    return ballast
