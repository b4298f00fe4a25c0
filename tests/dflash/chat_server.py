"""An OpenAI-compatible server on loopback, whose replies a test decides."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple

GREETING = "Say hello."


class Response(NamedTuple):
    status: int
    body: Any = b""
    headers: tuple = ()


HANG_UP = Response(0)


def completion(content, finish_reason="stop", **more):
    choice = {"message": {"content": content, **more}, "finish_reason": finish_reason}
    return Response(200, {"choices": [choice], "usage": {"completion_tokens": 3}})


def error(status, message="no", **headers):
    return Response(status, {"error": {"message": message}}, tuple(headers.items()))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.keys.add(self.headers["Authorization"])
        status, body, headers = self.server.respond(self.path, request)
        if not status:
            self.close_connection = True
            return
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in [*headers, ("Content-Length", len(body))]:
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):  # the client has given up, or was killed
            super().handle()

    def log_message(self, *_):
        pass


class ChatServer(ThreadingHTTPServer):
    """`reply` gets the last message and the request. For None, the answer is "re " and that."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests, self.keys, self.closing = [], set(), threading.Event()
        self.reply = lambda prompt, request: None
        threading.Thread(target=self.serve_forever, args=[0.002], daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def respond(self, path, request):
        if path != "/v1/chat/completions":
            return Response(404, b"<h1>Not here</h1>")
        prompt = request["messages"][-1]["content"]
        return self.reply(prompt, request) or completion(f"re {prompt}")

    def script(self, **replies):
        """For each prompt, the replies that come before the usual one."""
        queues = {prompt: iter(each) for prompt, each in replies.items()}
        self.reply = lambda prompt, _: next(queues.get(prompt, iter(())), None)

    @property
    def asked(self):
        prompts = [request["messages"][-1]["content"] for request in self.requests]
        return [prompt for prompt in prompts if prompt != GREETING]


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def contents(path):
    return [[message["content"] for message in row["messages"]] for row in read_rows(path)]
