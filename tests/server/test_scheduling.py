import json
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from tests.support import tiny
from tests.support.server import eventually, serving

ENDLESS = {"prompt": [5], "max_tokens": -1, "ignore_eos": True}


@pytest.fixture(scope="module")
def single(tiny_path):
    """One slot, whose reply need never end."""
    with serving(
        "-m", tiny_path, "-np", 1, "-t", 1, "-c", 128, "--context-shift", "--queue-size", 1, "--metrics"
    ) as server:
        yield server


def sent(server, **fields):
    """A connection on which a request has been made. Closing it is leaving."""
    body, connection = json.dumps(fields).encode(), socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    connection.sendall(
        b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
    )
    return closing(connection)


def wait_for(server, running, waiting):
    eventually(
        lambda: [server.metrics()[f"requests_{kind}"] for kind in ("processing", "deferred")] == [running, waiting]
    )


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_queued_or_generating_frees_its_place(single, stream):
    with sent(single, stream=stream, **ENDLESS):
        wait_for(single, 1, 0)
        with sent(single, stream=stream, **ENDLESS):
            wait_for(single, 1, 1)
            assert "queue is full" in single.refusal("/v1/completions", 503, prompt="a")["message"]
            assert single.get("/health") == {"status": "ok"}
        wait_for(single, 1, 0)
    wait_for(single, 0, 0)
    assert single.post("/v1/completions", prompt="a", max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_during_its_prompt_stops_the_reading(smol_server, stream):
    before = smol_server.metrics()["n_decode_total"]
    with sent(smol_server, prompt=[100 + stream] * 2040, stream=stream):
        wait_for(smol_server, 1, 0)
    wait_for(smol_server, 0, 0)
    assert smol_server.metrics()["n_decode_total"] - before < 3  # of the four micro-batches


def test_a_seeded_reply_is_the_same_alone_beside_others_and_from_a_warm_cache(tiny_server):
    def text(seed, **fields):
        asked = {"prompt": tiny.TOKENS[: 60 + seed], "seed": seed, "max_tokens": 150, "ignore_eos": True}
        reply = tiny_server.post("/v1/completions", **asked | fields)
        assert reply["usage"]["completion_tokens"] == 150  # together they overfill the cache, and wait
        return reply["choices"][0]["text"], reply["timings"]["cache_n"]

    cold, cached = zip(*(text(seed, cache_prompt=False) for seed in range(6)), strict=True)
    assert set(cached) == {0}
    assert text(5) == (cold[5], 64)
    with ThreadPoolExecutor(6) as clients:
        assert tuple(found for found, _ in clients.map(text, range(6))) == cold


def test_sigterm_answers_those_under_way_and_ends_cleanly(tiny_path):
    with (
        serving("-m", tiny_path, "-np", 1, "-c", 128, "--context-shift", "--metrics") as server,
        ThreadPoolExecutor(2) as clients,
    ):
        streamed = clients.submit(server.events, "/v1/completions", **ENDLESS)
        wait_for(server, 1, 0)
        queued = clients.submit(server.refusal, "/v1/completions", 503, **ENDLESS)
        wait_for(server, 1, 1)
        server.process.send_signal(signal.SIGTERM)
        assert streamed.result()[-1]["error"]["message"] == queued.result()["message"] == "the server is shutting down"
        server.process.wait(60)
