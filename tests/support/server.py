"""A real llama-server process, on a free port of loopback."""

import json
import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.commands import ROOT, command


class Server:
    def __init__(self, process, log_path):
        self.process, self._log_path = process, log_path
        while not (found := re.search(r"listening on (\S+)\n", self.log)):
            assert process.poll() is None, self.log
            time.sleep(0.05)
        self.url = found[1]
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def get(self, path):
        return _answer(self.http.get(path))

    def post(self, path, **fields):
        return _answer(self.http.post(path, json=fields))

    def metrics(self):
        return {
            name: float(value)
            for name, value in re.findall(r"(?m)^llamacpp:(\w+) (\S+)", self.http.get("/metrics").text)
        }

    def refusal(self, path, status=400, **fields):
        """The error's object."""
        response = self.http.post(path, json=fields)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def events(self, path, **fields):
        """The data of a streamed reply's events, without [DONE]."""
        response = self.http.post(path, json=fields | {"stream": True})
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]

    def openai(self, key="none", is_strict=True):
        import openai

        client = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key,
            max_retries=0,
            http_client=client,
            _strict_response_validation=is_strict,
        )

    def anthropic(self, key="none"):
        import anthropic

        client = anthropic.DefaultHttpxClient(trust_env=False)
        return anthropic.Anthropic(
            base_url=self.url, api_key=key, max_retries=0, http_client=client, _strict_response_validation=True
        )


def _answer(response):
    assert response.status_code == 200, response.text
    return response.json()


@contextmanager
def serving(*arguments, **variables):
    """On leaving, the server must end cleanly at SIGTERM, with no traceback in its log."""
    with tempfile.TemporaryDirectory() as folder, (log_path := Path(folder, "log")).open("wb") as log:
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        process = subprocess.Popen(
            command("llama-server", "--port", 0, *arguments), stderr=log, env=environment, cwd=ROOT
        )
        try:
            server = Server(process, log_path)
            with server.http:
                yield server
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0, server.log
            assert "Traceback" not in server.log, server.log
        finally:
            process.kill()
            process.wait()


def saying(text):
    """A grammar that forces the reply."""
    return f"root ::= {json.dumps(text, ensure_ascii=False)}"


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
