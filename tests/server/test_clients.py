"""What one API key sent is never reused for, shown to or removed by another, and never logged."""

import pytest

from tests.support import tiny_adapters
from tests.support.server import eventually, serving
from tools.server.routes.responses.store import MAX_RESPONSES

SECRET = "zebra-4821"
ROUTES = {
    "/v1/completions": {"prompt": f"{SECRET} " * 9, "max_tokens": 1},
    "/completion": {"prompt": f"{SECRET}! " * 9, "n_predict": 1, "id_slot": 0},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": f"{SECRET}? " * 9}], "max_tokens": 1},
}


@pytest.fixture(scope="module")
def server(tiny_path, tmp_path_factory):
    lora = tiny_adapters.lora_gguf(tmp_path_factory.mktemp("lora"), tiny_path)
    with serving("-m", tiny_path, "-c", 1024, "-t", 1, "--api-key", "one,two,three", "--lora", lora, "-v") as server:
        yield server


def ask(server, key, path, body=None, method=None):
    method = method or ("GET" if body is None else "POST")
    return server.http.request(method, path, json=body, headers={"authorization": f"Bearer {key}"})


def stored(server, key):
    """Greedy, since a draw could end the reply before it has an item."""
    return ask(server, key, "/v1/responses", {"input": SECRET, "max_output_tokens": 1, "temperature": 0}).json()


@pytest.mark.parametrize("path", ROUTES)
def test_a_cached_prompt_serves_only_its_key(server, path):
    def cached(key):
        return ask(server, key, path, ROUTES[path]).json()["timings"]["cache_n"]

    cached("one")
    assert cached("one") > 90
    assert cached("two") <= len(SECRET)  # its own prompts to the other routes start alike


def test_a_stored_response_is_only_its_keys(server):
    response = stored(server, "one")
    path = f"/v1/responses/{response['id']}"
    uses = [{"input": "a", "previous_response_id": response["id"]}]
    uses.append({"input": [{"type": "item_reference", "id": response["output"][0]["id"]}]})

    def statuses(key):
        posts = [ask(server, key, "/v1/responses/input_tokens", use) for use in uses]
        posts += [ask(server, key, "/v1/responses", use | {"max_output_tokens": 1}) for use in uses]
        return [one.is_success for one in (*posts, ask(server, key, path), ask(server, key, path, method="DELETE"))]

    assert statuses("two") == [False] * 6
    assert statuses("one") == [True] * 6


def test_a_key_cannot_push_out_anothers_responses(server):
    kept, first = stored(server, "one"), stored(server, "two")
    for _ in range(MAX_RESPONSES):
        stored(server, "two")
    assert ask(server, "two", f"/v1/responses/{first['id']}").status_code == 404
    assert ask(server, "one", f"/v1/responses/{kept['id']}").status_code == 200


def test_a_key_sets_only_its_own_adapters(server):
    assert ask(server, "three", "/lora-adapters", [{"id": 0, "scale": 0.25}]).is_success
    assert [ask(server, key, "/lora-adapters").json()[0]["scale"] for key in ("three", "one")] == [0.25, 1]


@pytest.mark.parametrize(
    ("key", "path", "body", "line"),
    [
        ("one", "/completions", {"prompt": SECRET, "n_predict": 0}, "POST /completions: 200 OK, 10 prompt tokens"),
        ("one", "/completion", {"prompt": [5, [SECRET]]}, "POST /completion: 400 Bad Request, in prompt"),
        ("one", "/v1/completions", {"prompt": "a", "logit_bias": {SECRET: SECRET}}, "400 Bad Request, in logit_bias"),
        (SECRET, f"/props?key={SECRET}", None, "GET /props: 401 Unauthorized"),
        ("one", "/no%0Awarning:%20such", None, "GET /no%0Awarning%3A%20such: 404 Not Found"),
    ],
)
def test_each_request_is_logged_without_its_text(server, key, path, body, line):
    ask(server, key, path, body)
    eventually(lambda: line in server.log, 10)
    assert SECRET not in server.log


def test_a_repeated_warning_is_given_once(server):
    search = {"type": "web_search", "external_web_access": False}
    for _ in range(3):
        assert ask(server, "one", "/v1/responses", {"input": "a", "max_output_tokens": 1, "tools": [search], "odd": 1})
    assert [server.log.count(words) for words in ("'web_search' cannot be run", "'odd' is unknown")] == [1, 1]


def test_requests_are_logged_only_when_asked(tiny_server):
    tiny_server.get("/props")
    tiny_server.get("/health")
    assert "GET /" not in tiny_server.log


def test_a_pattern_that_cannot_be_enforced_is_not_quoted_in_the_log(server):
    schema = {"type": "string", "pattern": f"(?={SECRET})a"}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    assert ask(
        server, "one", "/v1/chat/completions", ROUTES["/v1/chat/completions"] | {"response_format": form}
    ).is_success
    assert "'pattern' cannot be enforced" in server.log
    assert SECRET not in server.log
