"""A paid model API, scripted."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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

    def do_GET(self):
        self.server.script[-1](self)

    def log_message(self, *_):
        pass
