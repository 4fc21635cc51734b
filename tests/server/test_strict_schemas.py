"""Only `strict` asks for an answer's schema to be refused."""

import pytest

from tests.support.sdk import reasoning_server

SCHEMA = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
CHAT = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def server(tiny_path):
    with reasoning_server(tiny_path) as server:
        yield server


def as_chat(form):
    return "/v1/chat/completions", CHAT | {"response_format": {"type": "json_schema", "json_schema": form}}


def as_response(form):
    fields = {"model": "any", "input": "Hi", "max_output_tokens": 16}
    return "/v1/responses", fields | {"text": {"format": {"type": "json_schema", **form}}}


@pytest.mark.parametrize("request_of", [as_chat, as_response])
def test_only_a_strict_format_is_refused(server, request_of):
    for strict in ({}, {"strict": False}, {"strict": None}):
        path, fields = request_of({"name": "a", "schema": SCHEMA, **strict})
        assert server.http.post(path, json=fields).status_code == 200
    path, fields = request_of({"name": "a", "schema": SCHEMA, "strict": True})
    assert "'uniqueItems' cannot be enforced" in server.refusal(path, **fields)["message"]


@pytest.mark.parametrize("request_of", [as_chat, as_response])
@pytest.mark.parametrize("schema", [{"type": "thing"}, {"$ref": "#/lost"}, "text"])
def test_only_a_strict_format_is_refused_for_being_broken(server, request_of, schema):
    for is_strict, status in ((False, 200), (True, 400)):
        path, fields = request_of({"name": "a", "schema": schema, "strict": is_strict})
        assert server.http.post(path, json=fields).status_code == status


def test_a_format_of_the_messages_route_has_no_strict(server):
    fields = CHAT | {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}}
    assert server.http.post("/v1/messages", json=fields).status_code == 200
