"""Mixed requests for a server: good ones on every route, bad ones, and clients that leave."""

import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.server import eventually

_WORDS = ["the", "a", "river", "stone", "says", "why", "not", "quickly", "🦙", "é", "12", "\n"]
_WRONG = [None, -7, 1e308, 10**20, "x", "", True, [], [[]], {}, {"type": 5}, [{"role": "user"}], [None], ["a", 5]]
_SCHEMA = {"type": "object", "properties": {"yes": {"type": "boolean"}}, "required": ["yes"]}


def _good(rng):
    text, limit = " ".join(rng.choices(_WORDS, k=rng.choice([1, 4, 12, 40]))), rng.randint(1, 12)
    messages = [{"role": "user", "content": text}]
    common = {"stream": rng.random() < 0.5, "seed": rng.randint(0, 99), "temperature": rng.random()}
    chat = common | {"messages": messages, "max_tokens": limit}
    tool = {"type": "function", "function": {"name": "answer", "parameters": _SCHEMA}}
    return rng.choice(
        [
            ("/v1/chat/completions", chat | {"stop": ["e"], "logprobs": True, "top_logprobs": 2}),
            ("/v1/chat/completions", chat | {"n": rng.choice([2, 9]), "max_tokens": 2}),
            (
                "/v1/chat/completions",
                chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
            ),
            ("/v1/chat/completions", chat | {"tools": [tool], "tool_choice": "required"}),
            ("/v1/completions", common | {"prompt": [text, "a"], "max_tokens": limit, "echo": True, "logprobs": 1}),
            ("/v1/responses", common | {"input": messages, "max_output_tokens": 16, "instructions": "Be brief."}),
            ("/v1/messages", chat | {"model": "any", "system": "Be brief.", "stop_sequences": ["e"]}),
            ("/completion", common | {"prompt": text, "n_predict": limit, "n_probs": 2, "grammar": "root ::= [a-z ]+"}),
            ("/v1/embeddings", {"input": [text, "b"]}),
            ("/tokenize", {"content": text, "with_pieces": True}),
        ]
    )


def _damaged(rng, value):
    """With something wrong at some depth."""
    if isinstance(value, dict) and value and rng.random() < 0.9:
        key = rng.choice(list(value))
        return (
            value
            if key in ("max_tokens", "max_output_tokens", "n_predict")
            else value | {key: _damaged(rng, value[key])}
        )
    if isinstance(value, list) and value and rng.random() < 0.7:
        return [_damaged(rng, value[0]), *value[1:]]
    return rng.choice(_WRONG)


def ask(server, seed):
    """What happened: a kind of request, and its status."""
    rng = random.Random(seed)
    (path, fields), kind = (
        _good(rng),
        rng.choices(["good", "damaged", "cut", "too long", "leaving"], [10, 5, 1, 1, 3])[0],
    )
    if kind == "too long":
        path, fields = "/v1/completions", {"prompt": "word " * 20_000}
    body = json.dumps(_damaged(rng, fields) if kind == "damaged" else fields).encode()
    if kind == "leaving":
        with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
            request = b"POST %s HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%s" % (
                path.encode(),
                len(body),
                body,
            )
            connection.sendall(request[: rng.choice([None, None, None, -5])])
            time.sleep(rng.choice([0, 0.01, 0.1]))
        return kind, None
    response = server.http.post(path, content=body[: len(body) // 2] if kind == "cut" else body)
    has_failed = response.status_code == 200 and ('data: {"error"' in response.text or "event: error" in response.text)
    return kind, 500 if has_failed else response.status_code


def soak(server, seeds, clients=12):
    """The outcomes that are wrong, by seed. Afterwards every slot is free."""
    expected = {"good": {200}, "damaged": {200, 400}, "cut": {400}, "too long": {400}, "leaving": {None}}
    with ThreadPoolExecutor(clients) as threads:
        outcomes = dict(zip(seeds, threads.map(lambda seed: ask(server, seed), seeds), strict=True))
    eventually(lambda: not any(slot["is_processing"] for slot in server.get("/slots")), seconds=30)
    return {seed: (kind, status) for seed, (kind, status) in outcomes.items() if status not in expected[kind]}
