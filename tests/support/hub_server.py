"""A small model hub on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub:
    """`repositories` gives the bytes of each file of each. A change to those is a new commit, and old ones stay."""

    def __init__(self, repositories):
        self.repositories, self.history = repositories, {}
        self.address = ""
        self.requests = []  # of every kind, by path
        self.fetched = []  # the file of each GET
        self.starts = []  # the offset that each was sent from
        self.breaks = {}  # by file: no byte from this offset on is sent
        self.stall = None  # an event that a broken transfer waits for, before its connection is closed
        self.garbled = set()  # files whose last byte is sent wrong
        self.takes_ranges = self.gives_sizes = True
        self.range_answer = None  # a status for any range, sent with no Content-Range
        self.lists_commit = self.sends_lengths = True
        self.tag = None  # makes a file's ETag, whose checksum is then in the listing alone
        self.is_xet = False  # whether files are announced as being on Xet storage, and redirected to

    def revision(self, name, commit=None):
        """Its commit and its files."""
        if name not in self.repositories:
            return None, {}
        files = dict(self.repositories[name])
        latest = hashlib.sha1(repr([(file, hash(body)) for file, body in files.items()]).encode()).hexdigest()
        self.history[name, latest] = files
        commit = latest if commit in (None, "main") else commit
        return commit, self.history.get((name, commit), {})


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        if info := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(\w+))?", path):
            commit, files = hub.revision(info[1], info[2])
            if files:
                listed = [{"rfilename": name, "size": len(files[name]) if hub.gives_sizes else None} for name in files]
                for entry, body in zip(listed, files.values(), strict=True) if hub.tag else ():
                    entry["lfs"] = {"size": len(body), "sha256": hashlib.sha256(body).hexdigest(), "pointerSize": 130}
                commit = commit if hub.lists_commit else None
                return self.answer(200, {}, json.dumps({"id": info[1], "sha": commit, "siblings": listed}).encode())
        elif file := re.fullmatch(r"(/cdn)?/([^/]+/[^/]+)/resolve/(\w+)/(.+)", path):
            commit, files = hub.revision(file[2], file[3])
            if file[4] in files:
                return self.send_file(hub, file[4], files[file[4]], commit, redirects=hub.is_xet and not file[1])
        return self.answer(404, {"X-Error-Code": "RepoNotFound"}, b"{}")

    do_HEAD = do_GET

    def send_file(self, hub, name, body, commit, redirects):
        status, start, headers = 200, 0, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}
        if hub.tag:
            headers["ETag"] = f'"{hub.tag(body)}"'
        if hub.range_answer and "Range" in self.headers:
            return self.answer(hub.range_answer, headers, b"?")
        if redirects:
            headers |= {"X-Linked-ETag": headers.pop("ETag"), "X-Linked-Size": len(body), "X-Xet-Hash": "b" * 64}
            headers |= {"X-Xet-Refresh-Route": f"{hub.address}/xet", "Location": f"{hub.address}/cdn{self.path}"}
            return self.answer(302, headers, b"")
        if name in hub.garbled:
            body = body[:-1] + bytes([body[-1] ^ 1])
        if hub.takes_ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            status, start, last = 206, int(span[1]), min(int(span[2] or len(body)), len(body) - 1)
            headers["Content-Range"], body = f"bytes {start}-{last}/{len(body)}", body[start : last + 1]
        if self.command == "GET":
            hub.fetched.append(name)
            hub.starts.append(start)
        max_bytes = max(hub.breaks[name] - start, 0) if name in hub.breaks else None
        self.answer(status, headers, body, max_bytes)
        return max_bytes is not None and self.command == "GET" and hub.stall and hub.stall.wait(60)

    def answer(self, status, headers, body, max_bytes=None):
        with suppress(ConnectionError):
            self.send_response(status)
            length = {"Content-Length": len(body)} if self.server.hub.sends_lengths else {}
            for name, value in (headers | length).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[:max_bytes] if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextmanager
def running(repositories):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = hub = Hub(repositories)
        hub.address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield hub
        finally:
            server.shutdown()


@contextmanager
def serve(repositories):
    """Yields the address, and the list of files fetched."""
    with running(repositories) as hub:
        yield hub.address, hub.fetched
