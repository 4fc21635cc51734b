"""A proxy before a real server. It serves under a prefix, and can hold a streamed reply at a chosen character."""

import json
import queue
import select
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PREFIX = "/under/prefix"
PAUSE = "\u23f8"  # in a reply's text; it is not passed on


class Relay(ThreadingHTTPServer):
    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = server.http
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}/"
        self.added = {}  # fields for each chat request
        self.requests = []  # as the client sent them
        self.is_loading = False
        self.orders = queue.SimpleQueue()
        self.client_left = threading.Event()

    def resume(self):
        self.orders.put(None)

    def cut(self, last=b""):
        """Ends the held reply with those bytes."""
        self.orders.put(last)


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        relay, path, body = self.server, self.path.removeprefix(PREFIX), None
        if path == self.path or (relay.is_loading and path == "/health"):
            return self.send_error(404 if path == self.path else 503)
        if self.command == "POST":
            relay.requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            body = relay.requests[-1] | relay.added
        headers = [(name, value.encode("latin-1")) for name, value in self.headers.items() if name != "Content-Length"]
        answer = relay.upstream.request(self.command, path, json=body, headers=headers)
        self.send_response(answer.status_code)
        for name in answer.headers.keys() - {"transfer-encoding"}:
            self.send_header(name, answer.headers[name])
        with suppress(ConnectionError):
            self.end_headers()
            self._send_events(answer.text) if body and answer.is_success else self.wfile.write(answer.content)
        return None

    do_POST = do_GET

    def _send_events(self, text):
        for event in text.split("\n\n")[:-1]:
            for at, part in enumerate(_divided(event)):
                if at and (last := self._next_order()) is not None:
                    self.wfile.write(last)
                    return
                self.wfile.write(f"{part}\n\n".encode())

    def _next_order(self):
        while not select.select([self.connection], [], [], 0)[0]:
            with suppress(queue.Empty):
                return self.server.orders.get(timeout=0.02)
        self.server.client_left.set()
        return b""


def _divided(event):
    """One event for each part of this one's text, between its pauses."""
    if event.startswith("data: {"):
        chunk = json.loads(event.removeprefix("data: "))
        for name, text in chunk["choices"][0]["delta"].items():
            if PAUSE in text:
                parts = [chunk | {"choices": [{"delta": {name: part}}]} for part in text.split(PAUSE)]
                return [f"data: {json.dumps(part)}" for part in parts]
    return [event]


@contextmanager
def relaying(server):
    with Relay(server) as relay:
        threading.Thread(target=relay.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()
