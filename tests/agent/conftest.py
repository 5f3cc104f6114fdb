import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from kernelloop.agent.ledger import Entry, Proposal
from kernelloop.agent.loop import run_loop
from kernelloop.agent.settings import HostSettings, RunSettings
from kernelloop.problems.catalog import resolve_problem
from kernelloop.sandbox.options import Options
from kernelloop.sandbox.verdict import Speedup, Verdict

SAMPLES = Path(__file__).parents[1] / "samples"
KEY = "sk-test-0123456789abcdef"


class Endpoint(ThreadingHTTPServer):
    """A scripted model API on loopback. Each request takes the next step of the script, and the last step repeats.

    A step is the text of a reply, or a function of the handler.
    """

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api, self.script, self.requests = api, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.model = f"{api}/scripted"
        self.closing = threading.Event()
        self.lock = threading.Lock()

    @property
    def prompts(self):
        return [request["messages"][-1]["content"] for request in self.requests]

    def events(self, text, *, cut_off=False, usage=(1000, 100)):
        pieces = [text[start : start + 50] for start in range(0, len(text), 50)]
        if self.api == "openai":
            return [
                {"choices": [{"delta": {"role": "assistant", "content": None, "reasoning": "Hmm."}}]},
                *({"choices": [{"delta": {"content": piece}, "finish_reason": None}]} for piece in pieces),
                {"choices": [{"delta": {}, "finish_reason": "length" if cut_off else "stop"}]},
                {"choices": [], "usage": {"prompt_tokens": usage[0], "completion_tokens": usage[1]}},
                "[DONE]",
            ]
        asked = {"input_tokens": usage[0] - 7, "cache_read_input_tokens": 7, "cache_creation_input_tokens": None}
        ending = {"stop_reason": "max_tokens" if cut_off else "end_turn"}
        return [
            {"type": "message_start", "message": {"content": [], "usage": asked | {"output_tokens": 1}}},
            {"type": "ping"},
            {"type": "content_block_delta", "delta": {"type": "thinking_delta", "thinking": "Hmm."}},
            *({"type": "content_block_delta", "delta": {"type": "text_delta", "text": piece}} for piece in pieces),
            {"type": "message_delta", "delta": ending, "usage": {"output_tokens": usage[1]}},
            {"type": "message_stop"},
        ]

    def stream(self, events):
        data = (event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events)
        body = ": a comment\n\n" + "".join(f"data: {line}\n\n" for line in data)
        return self.answer(200, body, {"content-type": "text/event-stream"})

    def answer(self, status, body, headers=None):
        def send(handler):
            handler.send_response(status)
            for name, value in (headers or {}).items():
                handler.send_header(name, value)
            handler.end_headers()
            handler.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        return send

    def hang(self, _):
        self.closing.wait()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with server.lock:
            step = server.script[min(len(server.requests), len(server.script) - 1)]
            server.requests.append(body | {"path": self.path, "headers": self.headers})
        (server.stream(server.events(step)) if isinstance(step, str) else step)(self)

    def log_message(self, *_):
        pass


@pytest.fixture
def serve_api(monkeypatch):
    servers = []

    def serve(api):
        monkeypatch.setenv(f"{api.upper()}_API_KEY", KEY)
        monkeypatch.setattr("kernelloop.agent.models.endpoint.FIRST_PAUSE", 0.001)
        servers.append(Endpoint(api))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return servers[-1]

    yield serve
    for server in servers:
        server.closing.set()
        server.shutdown()
        server.server_close()


@pytest.fixture(params=["openai", "anthropic"])
def endpoint(request, serve_api):
    return serve_api(request.param)


@pytest.fixture
def key():
    return KEY


@pytest.fixture(scope="session")
def samples():
    return SAMPLES


@pytest.fixture(scope="session")
def wasteful():
    return resolve_problem(str(SAMPLES / "wasteful.py"))


@pytest.fixture(scope="session")
def direct():
    """A candidate for `wasteful` that is hundreds of times faster, so that no noise hides its gain."""
    return (SAMPLES / "direct.py").read_text()


@pytest.fixture(scope="session")
def gateway(private_folders):
    from kernelloop.service.local import LocalGateway

    with LocalGateway() as gateway:
        yield gateway


@pytest.fixture
def run(gateway, wasteful):
    """Runs the loop on the CPU, and returns its outcome and entries."""

    def run(endpoint=None, problem=wasteful, host=None, **settings):
        defaults = {"options": Options(device="cpu"), "model": endpoint and endpoint.model}
        ledger = gateway.start_run(problem, RunSettings(**defaults | settings))
        outcome = run_loop(ledger, host=host or HostSettings(endpoint and endpoint.url))
        return outcome, ledger.entries()

    return run


@pytest.fixture
def command(tmp_path):
    """Starts `kernelloop` in the test's folder."""
    started = []

    def start(*arguments):
        argv = [sys.executable, "-m", "kernelloop.cli.main", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen(argv, cwd=tmp_path, env=os.environ, text=True, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def entry():
    """An entry of a history. With no `ratio` it is a failure."""

    def entry(number, ratio=None, *, parent=None, origin="model", source=None):
        source = source or f"x = {number}"
        parent = parent and f"attempt{parent}"
        proposal = Proposal(number=number, origin=origin, label="", parent=parent, source=source, reply=source)
        verdict = Verdict(status="incorrect", feedback=f"fault {number}")
        if ratio:
            speedup = Speedup(ratio=ratio, low=ratio * 0.98, high=ratio * 1.02)
            verdict = Verdict(status="correct", feedback="", speedup={"eager": speedup})
        return Entry(proposal=proposal, attempt=f"attempt{number}", verdict=verdict)

    return entry
