"""A paid model API, scripted."""

import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "sk-test-0123456789abcdef"
THOUGHT, SIGNATURE = "Hmm, the order.", "c2lnbmVk"


class Endpoint(ThreadingHTTPServer):
    """A scripted model API on loopback. Each request takes the next step of the script, and the last step repeats.

    A step is the text of a reply, or a function of the handler.
    """

    def __init__(self, api):
        """`api` is `openai` for Chat Completions, `responses` or `anthropic`."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.api, self.script, self.requests = api, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.model = "anthropic/scripted" if api == "anthropic" else "openai/scripted"
        self.settings = {"model": self.model} | ({"api": "responses"} if api == "responses" else {})
        self.flags = [word for name, value in self.settings.items() for word in (f"--{name}", value)]
        self._ids = itertools.count()
        self.closing = threading.Event()
        self.lock = threading.Lock()

    @property
    def prompts(self):
        """The last thing said in each request."""
        return [self.said(request)[-1] for request in self.requests]

    @property
    def caps(self):
        return [request.get("max_tokens") or request["max_output_tokens"] for request in self.requests]

    def said(self, request):
        """The user's messages and the tools' answers, in order."""
        texts = []
        for item in request.get("messages") or request["input"]:
            if item.get("role") in ("user", "tool") or "output" in item:
                content = item.get("content") or item["output"]
                texts += [content] if isinstance(content, str) else [x.get("text") or x["content"] for x in content]
        return texts

    def calls(self, *calls, text="Trying this.", **how):
        """A step. Each call is a tool's name and its arguments, as a dict or as text."""
        listed = [(f"call_{next(self._ids)}", name, x if isinstance(x, str) else json.dumps(x)) for name, x in calls]
        return self.stream(self.events(text, calls=listed, **how))

    def events(self, text, *, calls=(), cut_off=False, refusal=None, usage=(1000, 100)):
        write = {"openai": _chat_events, "responses": _responses_events, "anthropic": _messages_events}[self.api]
        return list(write(text, calls, cut_off, refusal, usage))

    def stream(self, events):
        def lines(event):
            name = f"event: {event['type']}\n" if "type" in event else "event: other\n" * (self.api == "anthropic")
            return f"{name}data: {event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)}\n\n"

        return self.answer(200, ": a comment\n\n" + "".join(map(lines, events)), {"content-type": "text/event-stream"})

    def answer(self, status, body, headers=None):
        def send(handler):
            handler.send_response(status)
            for name, value in ({"content-type": "application/json"} | (headers or {})).items():
                handler.send_header(name, value)
            handler.end_headers()
            handler.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

        return send

    def hang(self, _):
        self.closing.wait()


def _pieces(text):
    return [text[start : start + 50] for start in range(0, len(text), 50)]


def _chat_events(text, calls, cut_off, refusal, usage):
    deltas = [{"role": "assistant", "content": None, "reasoning_content": part} for part in (THOUGHT[:4], THOUGHT[4:])]
    deltas += [{"content": piece} for piece in _pieces(text)] + [{"refusal": refusal}] * bool(refusal)
    for index, (call, name, arguments) in enumerate(calls):
        deltas.append({"tool_calls": [{"index": index, "id": call, "type": "function", "function": {"name": name}}]})
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": part}}]} for part in _pieces(arguments)]
    yield from ({"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas)
    yield {"choices": [{"delta": {}, "finish_reason": "length" if cut_off else "tool_calls" if calls else "stop"}]}
    counts = {"prompt_tokens": usage[0], "completion_tokens": usage[1], "prompt_tokens_details": {"cached_tokens": 7}}
    yield from ({"choices": [], "usage": counts}, "[DONE]")


def _responses_events(text, calls, cut_off, refusal, usage):
    part = {"type": "refusal", "refusal": refusal} if refusal else {"type": "output_text", "text": text}
    items = [
        {
            "type": "reasoning",
            "id": "rs",
            "summary": [{"type": "summary_text", "text": THOUGHT}],
            "encrypted_content": SIGNATURE,
        },
        {"type": "message", "id": "msg", "role": "assistant", "phase": "commentary", "content": [part]},
        *({"type": "function_call", "id": "fc", "call_id": x, "name": name, "arguments": y} for x, name, y in calls),
    ]
    yield {"type": "response.created", "response": {"output": []}}
    yield {"type": "response.output_item.added", "item": {"type": "reasoning", "id": "rs", "summary": []}}
    yield from ({"type": "response.output_text.delta", "delta": piece} for piece in _pieces(text))
    yield from ({"type": "response.output_item.done", "item": item} for item in items)
    counts = {"input_tokens": usage[0], "output_tokens": usage[1], "input_tokens_details": {"cached_tokens": 7}}
    yield {"type": "response.incomplete" if cut_off else "response.completed", "response": {"usage": counts}}


def _messages_events(text, calls, cut_off, refusal, usage):
    asked = {"input_tokens": usage[0] - 7, "cache_read_input_tokens": 7, "cache_creation_input_tokens": None}
    yield {"type": "message_start", "message": {"content": [], "usage": asked | {"output_tokens": 1}}}
    yield {"type": "ping"}
    thinking = [{"type": "thinking_delta", "thinking": THOUGHT}, {"type": "signature_delta", "signature": SIGNATURE}]
    blocks = [
        ({"type": "thinking", "thinking": "", "signature": ""}, thinking),
        ({"type": "redacted_thinking", "data": "aGlkZGVu"}, []),
        ({"type": "text", "text": ""}, [{"type": "text_delta", "text": piece} for piece in _pieces(text)]),
    ]
    for call, name, arguments in calls:
        deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in _pieces(arguments)]
        blocks.append(({"type": "tool_use", "id": call, "name": name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": block}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": "max_tokens" if cut_off else "tool_use" if calls else "end_turn"}
    if refusal:
        ending = {"stop_reason": "refusal", "stop_details": {"category": "frontier_llm", "explanation": refusal}}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": usage[1]}}
    yield {"type": "message_stop"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        self.body = body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        with server.lock:
            step = server.script[min(len(server.requests), len(server.script) - 1)]
            server.requests.append(body | {"path": self.path, "headers": self.headers})
        (server.stream(server.events(step)) if isinstance(step, str) else step)(self)

    def do_GET(self):
        self.server.script[-1](self)

    def log_message(self, *_):
        pass
