"""A small model hub on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40


@contextmanager
def serve(repositories):
    """`repositories` gives the bytes of each file of each. Yields the address, and the list of files fetched."""
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, headers = unquote(urlsplit(self.path).path), 200, {"X-Repo-Commit": COMMIT}
            info, file = re.fullmatch(r"/api/models/([^/]+/[^/]+)", path), re.fullmatch(r"/(.+)/resolve/\w+/(.+)", path)
            if info and info[1] in repositories:
                files = [{"rfilename": name} for name in repositories[info[1]]]
                body = json.dumps({"id": info[1], "sha": COMMIT, "siblings": files}).encode()
            elif file and file[2] in repositories.get(file[1], ()):
                body = repositories[file[1]][file[2]]
                headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
                fetched.extend([file[2]] if self.command == "GET" else [])
            else:
                body, status, headers = b"{}", 404, {"X-Error-Code": "RepoNotFound"}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", fetched
        finally:
            server.shutdown()
