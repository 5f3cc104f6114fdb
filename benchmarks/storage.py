"""The disk and memory that a workload with a large checkpoint takes: `python benchmarks/storage.py [GB]`.

It is sent to a real server, edited three times, profiled there, and deleted. Exits with 1 if a limit is passed.
"""

import contextlib
import hashlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))

from kernelloop.problems.source.catalog import resolve_problem
from kernelloop.service.client.gateway import Client
from service_harness import TOKEN, Served

MB = 10**6
MOST_MEMORY = 500 * MB
WORKLOAD = """import os
import torch


def get_model():
    assert os.path.getsize(os.path.join(os.path.dirname(__file__), "model.pt")) == {size}
    return torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU())


def run(model):
    return model(torch.randn(256, 512))  # Edit {edit}.
"""


def disk_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def peak_memory(pid: int) -> int:
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def send_by_form(server: Served, folder: Path) -> None:
    with (folder / "workload.py").open("rb") as source, (folder / "model.pt").open("rb") as checkpoint:
        files, fields = [("file", source), ("file", checkpoint)], {"name": "workload", "replace": "workload"}
        assert server.http.post("/problems", data=fields, files=files).status_code == 303


def measure(folder: Path, server: Served, client: Client, size: int) -> bool:
    empty = disk_bytes(server.home)

    def report(step: str, start: float) -> int:
        used = disk_bytes(server.home) - empty
        print(f"{step:28} {time.monotonic() - start:6.1f} s {used / MB:9,.1f} MB on disk", flush=True)
        return used

    for edit in range(4):
        (folder / "workload.py").write_text(WORKLOAD.format(size=size, edit=edit))
        start = time.monotonic()
        if edit == 2:
            send_by_form(server, folder)
        else:
            client.add_problem(resolve_problem(str(folder / "workload.py")))
        report(f"version {edit + 1}, by {'the form' if edit == 2 else 'the client'}", start)
    start, study = time.monotonic(), server.http.post("/v1/workloads", json={"workload": "workload"}).json()
    while study["state"] != "done":
        study = server.http.get(f"/v1/workloads/{study['id']}?wait=100").json()
    assert study["progress"]["profile"], study["progress"]["outcome"]
    report("profiled in the server", start)
    start, total, blob = time.monotonic(), hashlib.sha256(), client.problem("workload@1").data["model.pt"]
    for chunk in blob.chunks():
        total.update(chunk)
    assert total.hexdigest() == blob.digest
    full, start = report("downloaded", start), time.monotonic()
    client.delete_problem("workload")
    left = report("deleted", start)
    web, worker = peak_memory(server.process.pid), peak_memory(server.worker.pid)
    print(f"Peak memory: {web / MB:.0f} MB in the web process, and {worker / MB:.0f} MB in the worker.")
    return full < size + 50 * MB and left < 5 * MB and web + worker < MOST_MEMORY


def main() -> None:
    megabytes = int(1000 * float(sys.argv[1] if sys.argv[1:] else 2))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (folder / "model.pt").open("wb") as checkpoint:
            checkpoint.writelines(os.urandom(MB) for _ in range(megabytes))
        with contextlib.closing(Served(folder / "home")) as server, Client(server.url, TOKEN) as client:
            sys.exit(not measure(folder, server, client, megabytes * MB))


if __name__ == "__main__":
    main()
