import socket

import httpx
import openai
import pytest
from starlette.applications import Starlette

from pyllama.errors import ArgumentError
from tests.support.commands import refusal
from tests.support.server import serving
from tools.server import flags as server_flags
from tools.server import listener

ASKED = {"prompt": "a", "max_tokens": 1}
FRIEND = "https://friend.example"


@pytest.fixture(scope="module")
def guarded(tiny_path, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_bytes("\ufeff# the team\r\nthird \r\n\r\n #retired\r\n".encode())
    flags = (
        "--api-key",
        "first,second",
        "--api-key-file",
        keys,
        "--cors-origins",
        FRIEND,
        "--allowed-hosts",
        "Proxy.example",
        "--max-body-size",
        1000,
        "-to",
        1,
    )
    with serving("-m", tiny_path, *flags) as server:
        yield server


def status(server, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return server.http.post("/v1/completions", json=ASKED, headers=headers).status_code


def test_only_a_whole_key_is_let_in(guarded):
    assert [status(guarded, authorization=f"Bearer {key}") for key in ("first", "second", "third")] == [200] * 3
    assert status(guarded, x_api_key="first") == 200
    wrong = ("Bearer", "Bearer firs", "Bearer first,second", "Basic first", b"Bearer \xff")
    wrong += ("Bearer # the team", "Bearer #retired")
    assert [status(guarded), *(status(guarded, authorization=value) for value in wrong)] == [401] * 8
    with pytest.raises(openai.AuthenticationError) as refused:
        guarded.openai("wrong").completions.create(model="m", **ASKED)
    assert refused.value.code == "invalid_api_key"


def test_only_health_and_the_page_need_no_key(guarded):
    found = {path: guarded.http.get(path).status_code for path in ("/", "/health", "/props", "/slots", "/v1/models")}
    assert found == {"/": 200, "/health": 200, "/props": 401, "/slots": 401, "/v1/models": 401}


def test_other_origins_are_refused(tiny_server):
    port = tiny_server.url.rpartition(":")[2]
    assert status(tiny_server, origin=tiny_server.url) == 200
    assert status(tiny_server, origin=f"http://localhost:{port}", host=f"localhost:{port}") == 200
    assert [status(tiny_server, origin=origin) for origin in (FRIEND, "null", "http://127.0.0.1:1", "http://[")] == [
        403
    ] * 4
    assert status(tiny_server, origin=f"http://rebound.example:{port}", host=f"rebound.example:{port}") == 403


@pytest.mark.parametrize("path", ["/", "/health", "/props", "/slots", "/v1/models", "/v1/responses/resp_1"])
def test_on_loopback_a_foreign_host_is_refused(tiny_server, path):
    foreign = ("rebound.example", "rebound.example:80", "localhost.example", "127.0.0.1.example", "[", "a")
    assert [tiny_server.http.get(path, headers={"host": host}).status_code for host in foreign] == [403] * 6
    own = ("localhost", "LOCALHOST.:1", "app.localhost", "127.0.0.1:1", "[::1]:1", "host.docker.internal:8080")
    assert 403 not in [tiny_server.http.get(path, headers={"host": host}).status_code for host in own]


def test_a_flag_can_name_a_host(guarded):
    hosts = ("proxy.example:8443", "friend.example", "other.proxy.example")
    assert [status(guarded, host=host, x_api_key="first") for host in hosts] == [200, 200, 403]
    assert status(guarded, host="proxy.example", origin="https://proxy.example", x_api_key="first") == 200
    assert status(guarded, origin="https://proxy.example", x_api_key="first") == 403


def test_an_allowed_origin_gets_its_headers_even_on_a_refusal(guarded):
    asking = {
        "origin": FRIEND,
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    before = guarded.http.options("/v1/completions", headers=asking)
    refused = guarded.http.post("/v1/completions", headers={"origin": FRIEND})
    assert (before.status_code, refused.status_code) == (200, 401)
    assert before.headers["access-control-allow-origin"] == refused.headers["access-control-allow-origin"] == FRIEND
    assert status(guarded, origin=FRIEND + ".other.example", x_api_key="first") == 403


@pytest.mark.parametrize("content", [b" " * 1001, iter([b" " * 600] * 2)], ids=["declared", "chunked"])
def test_a_large_body_is_refused(guarded, content):
    response = guarded.http.post("/v1/completions", content=content, headers={"x-api-key": "first"})
    assert (response.status_code, "1000 bytes" in response.text) == (413, True)


def test_a_body_that_never_comes_is_given_up(guarded):
    with socket.create_connection(("127.0.0.1", httpx.URL(guarded.url).port), timeout=60) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\nx-api-key: first\r\ncontent-length: 9\r\n\r\n{"
        )
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_variables_stand_for_flags_and_flags_win(tiny_path):
    variables = {
        "LLAMA_ARG_MODEL": tiny_path,
        "LLAMA_ARG_N_PREDICT": 3,
        "LLAMA_ARG_ALIAS": "lost",
        "LLAMA_ARG_FIT": "on",
    }
    with serving("-a", "won", LLAMA_ARG_UI="false", LLAMA_API_KEY="key", **variables) as server:
        reply = server.openai("key").completions.create(
            model="m", prompt="a", max_tokens=9, extra_body={"ignore_eos": True}
        )
        assert (reply.model, reply.usage.completion_tokens, status(server)) == ("won", 3, 401)
        assert server.http.get("/").status_code == 404
        assert "LLAMA_ARG_FIT is not used" in server.log


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (["--api-key", ""], {}, "cannot be empty"),
        ([], {"LLAMA_API_KEY": ""}, "LLAMA_API_KEY cannot be empty"),
        ([], {"LLAMA_API_KEY": " , "}, "LLAMA_API_KEY: cannot be empty"),
        ([], {"LLAMA_ARG_API_KEY_FILE": ""}, "LLAMA_ARG_API_KEY_FILE cannot be empty"),
        ([], {"LLAMA_ARG_API_KEY": "key"}, "use LLAMA_API_KEY"),
        ([], {"LLAMA_ARG_THINK_BUDGET_MESSAGE": "So"}, "LLAMA_ARG_THINK_BUDGET_MESSAGE is not supported"),
        (["--host", ""], {}, "--host: cannot be empty"),
        (["--ssl-cert-file", "", "--ssl-key-file", ""], {}, "cannot be empty"),
        (["--slot-save-path", "no-such-folder"], {}, "is not a folder"),
        (["--spec-type", "draft-eagle3"], {}, "'draft-eagle3' is not supported"),
        (["--spec-type", "draft-simple"], {}, "needs a draft model"),
        (["--reranking"], {}, "cannot rank"),
        (["--ssl-cert-file", "none.pem", "--ssl-key-file", "none.key"], {}, "none.pem"),
        ([], {"LLAMA_ARG_API_KEY_FILE": "no-keys.txt"}, "cannot read no-keys.txt"),
        ([], {"LLAMA_ARG_CTX_SIZE": "many"}, "LLAMA_ARG_CTX_SIZE"),
    ],
)
def test_a_bad_start_is_one_line(tiny_path, flags, variables, words):
    assert words in refusal("llama-server", "-m", tiny_path, "--port", 0, *flags, **variables)


def test_variables_that_change_replies_are_applied(monkeypatch):
    for name, value in {"TEMPERATURE": "0.25", "TOP_P": "0.5", "CHAT_TEMPLATE_KWARGS": '{"a": 1}'}.items():
        monkeypatch.setenv(f"LLAMA_ARG_{name}", value)
    by_variables = vars(server_flags.make_parser().parse([]))
    monkeypatch.undo()
    given = ["--temp", "0.25", "--top-p", "0.5", "--chat-template-kwargs", '{"a": 1}']
    assert by_variables == vars(server_flags.make_parser().parse(given))


@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [("use_beam_search", True, False), ("guided_choice", ["a"], []), ("min_tokens", 5, 0), ("n_indent", 2, 0)],
)
def test_a_field_that_would_change_the_reply_is_not_passed_over(tiny_server, name, value, neutral):
    assert tiny_server.refusal("/v1/completions", **ASKED, **{name: value})["param"] == name
    assert tiny_server.post("/v1/completions", **ASKED, **{name: neutral})["choices"]


def test_a_unix_socket_is_refused_where_there_are_none(monkeypatch, tmp_path):
    monkeypatch.delattr(socket, "AF_UNIX", raising=False)
    path = str(tmp_path / "llama.sock")
    with pytest.raises(ArgumentError, match="no Unix sockets"), listener.serving(Starlette(), path, 0, None, 1):
        pass


def test_the_log_can_be_turned_off(tiny_path):
    with serving("-m", tiny_path, "--log-disable", LLAMA_ARG_FIT="on") as server:
        assert (status(server), "warning" in server.log) == (200, False)


def test_a_port_that_is_taken_is_named(tiny_server, tiny_path):
    port = httpx.URL(tiny_server.url).port
    assert f"port {port}: it is in use" in refusal("llama-server", "-m", tiny_path, "--port", port)
