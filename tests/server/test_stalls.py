"""Clients that stall, leave or ask for much do not keep the server from others."""

import json
import shutil
import signal
import socket
import ssl
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.server.test_scheduling import ENDLESS, wait_for
from tests.support.commands import command, refusal
from tests.support.server import eventually, serving

HEAD = b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"


@pytest.fixture(scope="module")
def impatient(tiny_path):
    """Two slots, and a cache that no test fills: in a full one, an endless reply would preempt the other."""
    flags = ("-np", 2, "-t", 1, "-c", 1 << 18, "--metrics", "--timeout", 1, "-v")
    with serving("-m", tiny_path, *flags) as server:
        yield server


@contextmanager
def connected(server, first):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(60)
        connection.connect(("127.0.0.1", httpx.URL(server.url).port))
        connection.sendall(first)
        yield connection


def posted(path="/v1/completions", **fields):
    body = json.dumps(fields).encode()
    return HEAD.replace(b"/v1/completions", path.encode()) + b"content-length: %d\r\n\r\n%s" % (len(body), body)


@pytest.mark.parametrize(
    ("first", "more"),
    [
        (b"", b""),
        (HEAD + b"x-endless: ", b"a"),
        (b"GET /health HTTP/1.1\r\nhost: localhost\r\n\r\n" + HEAD + b"x-endless: ", b"a"),
        (HEAD + b"content-length: 100000\r\n\r\n", b" "),
        (HEAD + b"transfer-encoding: chunked\r\n\r\n", b"1\r\n \r\n"),
        (HEAD + b"content-length: 999999999\r\n\r\n", b" "),
    ],
    ids=["silence", "headers", "second headers", "body", "chunks", "refused body"],
)
def test_a_request_that_never_ends_loses_its_connection(impatient, first, more):
    def is_closed():
        try:
            connection.sendall(more)
            with suppress(TimeoutError):
                return connection.recv(65536) == b""
        except ConnectionError:
            return True
        return False

    with connected(impatient, first) as connection:
        connection.settimeout(0.1)
        eventually(is_closed, 60)


def test_a_stream_that_nobody_reads_gives_up_its_slot(impatient):
    with connected(impatient, posted(stream=True, logprobs=100, **ENDLESS | {"max_tokens": 9000})):
        eventually(lambda: "its reply was not read" in impatient.log)
        wait_for(impatient, 0, 0)
        eventually(lambda: "generated, the connection closed early" in impatient.log)


def test_a_slow_reader_and_a_long_wait_outlast_the_timeout(impatient):
    streamed = posted(stream=True, logprobs=20, **ENDLESS)
    with connected(impatient, streamed) as reader, connected(impatient, posted(**ENDLESS)):
        for _ in range(150):
            time.sleep(0.02)
            assert reader.recv(16384)
        metrics = impatient.metrics()
        assert metrics["requests_processing"] + metrics["requests_deferred"] == 2
    wait_for(impatient, 0, 0)


def test_a_request_is_served_beside_one_whose_prompts_fill_every_slot(impatient):
    with connected(impatient, posted(**ENDLESS | {"prompt": [[5]] * 400})):
        wait_for(impatient, 2, 398)
        assert impatient.post("/v1/completions", prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1
    wait_for(impatient, 0, 0)


def test_a_long_text_to_embed_gives_way_to_others_to_its_client_and_to_sigterm(smol_path):
    def answered():
        return server.log.count("POST /v1/embeddings: 200")

    with serving("-m", smol_path, "--embeddings", "-c", 8192, "-ub", 16, "-v") as server:
        long = posted("/v1/embeddings", input=[100] * 8000)
        with connected(server, long):
            for _ in range(3):
                server.post("/v1/completions", prompt="a", max_tokens=1)
                server.post("/v1/embeddings", input="a")
            eventually(lambda: answered() == 3)
        eventually(lambda: "POST /v1/embeddings: the connection closed early" in server.log)
        server.post("/v1/embeddings", input=[100] * 40)  # which needs the cache that the first one had
        with connected(server, long) as connection:
            server.post("/v1/completions", prompt="a", max_tokens=4)
            server.process.send_signal(signal.SIGTERM)
            assert connection.recv(100).startswith(b"HTTP/1.1 503")
        server.process.wait(60)


def test_the_socket_of_a_killed_server_is_taken_over_but_not_a_live_ones_or_a_file(tiny_path, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")
    path, notes = folder / "a.sock", folder / "notes.sock"
    with subprocess.Popen(command("llama-server", "-m", tiny_path, "--host", path)) as killed:
        try:
            eventually(path.exists)
        finally:
            killed.kill()
    assert path.is_socket()
    with serving("-m", tiny_path, "--host", path), httpx.Client(transport=httpx.HTTPTransport(uds=str(path))) as http:
        assert "it is in use" in refusal("llama-server", "-m", tiny_path, "--host", path)
        assert http.get("http://any.example/health").is_success
    notes.write_text("mine")
    assert "it is in use" in refusal("llama-server", "-m", tiny_path, "--host", notes)
    assert notes.read_text() == "mine"


def test_a_stalled_https_client_times_out_and_does_not_spoil_the_shutdown(tiny_path, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make a certificate")
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run(["openssl", *request, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    flags = ("--ssl-cert-file", certificate, "--ssl-key-file", key, "--timeout", 1)
    connection = ssl.create_default_context(cafile=certificate).wrap_socket(
        socket.socket(), server_hostname="localhost"
    )
    with connection, serving("-m", tiny_path, "-t", 1, *flags) as server:  # the client outlives the server
        connection.settimeout(60)
        connection.connect(("127.0.0.1", httpx.URL(server.url).port))
        connection.sendall(HEAD + b"content-length: 100\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 408")
