"""What every route does with its fields."""

import json

import pytest

from tools.server.options import SAMPLING_FIELDS

ASKING = [{"role": "user", "content": "Tell me a story."}]


def _chat_text(reply):
    return reply["choices"][0]["message"]["content"]


def _output_text(reply):
    return [item["content"] for item in reply["output"]]


ROUTES = {  # the least that each needs, and where its text is
    "/v1/chat/completions": ({"messages": ASKING, "max_tokens": 100}, _chat_text),
    "/v1/completions": ({"prompt": "a story", "max_tokens": 100}, lambda reply: reply["choices"][0]["text"]),
    "/v1/responses": ({"input": ASKING, "max_output_tokens": 100}, _output_text),
    "/v1/messages": ({"model": "any", "messages": ASKING, "max_tokens": 100}, lambda reply: reply["content"]),
    "/completion": ({"prompt": "a story", "n_predict": 100}, lambda reply: reply["content"]),
}
PLAIN = {"seed": 1, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "ignore_eos": True}
LOOPING = {"temperature": 0, "logit_bias": {"70": 8, "71": 8}}
DRY = LOOPING | {"dry_multiplier": 0.1, "dry_base": 1.1}
ADAPTIVE = {"samplers": ["top_k", "adaptive_p"], "top_k": 3, "adaptive_target": 0.35}
OPTIONS = {  # a value, and what makes it matter
    "seed": (2, {}),
    "temperature": (0.2, {}),
    "top_k": (2, {}),
    "top_p": (0.2, {}),
    "min_p": (0.8, {}),
    "typical_p": (0.2, {}),
    "min_keep": (20, {"top_p": 0.01}),
    "top_n_sigma": (0.3, {}),
    "xtc_probability": (1.0, {"xtc_threshold": 0.005}),
    "xtc_threshold": (0.005, {"xtc_probability": 1.0, "xtc_threshold": 0.5}),
    "dynatemp_range": (0.9, {}),
    "dynatemp_exponent": (20, {"dynatemp_range": 0.9}),
    "repeat_penalty": (9, LOOPING),
    "repeat_last_n": (1, LOOPING | {"repeat_penalty": 9}),
    "presence_penalty": (2, {"temperature": 0}),
    "frequency_penalty": (2, LOOPING),
    "dry_multiplier": (50, LOOPING),
    "dry_base": (9, DRY),
    "dry_allowed_length": (200, DRY | {"dry_multiplier": 50}),
    "dry_penalty_last_n": (1, DRY | {"dry_multiplier": 50}),
    "dry_sequence_breakers": ([chr(code) for code in range(32, 127)], DRY | {"dry_multiplier": 50}),
    "adaptive_target": (0.9, ADAPTIVE),
    "adaptive_decay": (0.0, ADAPTIVE),
    "mirostat": (2, {"mirostat_tau": 2}),
    "mirostat_tau": (1, {"mirostat": 2}),
    "mirostat_eta": (1, {"mirostat": 2}),
    "samplers": ("t", {"top_k": 1}),
    "logit_bias": ([[70, 50]], {}),
    "ignore_eos": (False, {"logit_bias": {"2": 50}}),
    "grammar": ("root ::= [0-9]+", {}),
    "json_schema": ({"type": "boolean"}, {"ignore_eos": False}),
}


def test_every_option_has_a_case():
    assert SAMPLING_FIELDS.keys() <= OPTIONS.keys()


@pytest.mark.parametrize("path", ROUTES)
def test_each_sampling_option_changes_the_result(tiny_server, path):
    needed, text_of = ROUTES[path]

    def text(fields):
        return text_of(tiny_server.post(path, **needed | PLAIN | fields))

    assert text({}) == text({})
    assert [name for name, (value, base) in OPTIONS.items() if text(base) == text(base | {name: value})] == []


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "0.5"),
        ("temperature", True),
        ("top_p", 1.5),
        ("top_k", 2.5),
        ("top_k", 10**30),
        ("seed", "x"),
        ("stream", "yes"),
        ("repeat_penalty", 0),
        ("dry_base", 1e300),
        ("mirostat", 3),
        ("samplers", ["nothing"]),
        ("logit_bias", {"999999": 1}),
        ("logit_bias", {"5": "much"}),
        ("logit_bias", [[5]]),
        ("grammar", "root ::= ("),
        ("json_schema", {"type": "thing"}),
        ("id_slot", 4),
        ("lora", [{"id": 0, "scale": 1}]),
    ],
)
def test_a_bad_value_is_refused_by_name(tiny_server, path, name, value):
    assert name in tiny_server.refusal(path, **ROUTES[path][0] | {name: value})["message"]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"messages": None}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": "king", "content": "hi"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "file:///x"}}]}]},
            "messages[0].content[0]",
        ),
        ({"temperature": 2.5}, "temperature"),
        ({"n": 0}, "n"),
        ({"max_tokens": -5}, "max_tokens"),
        ({"stop": ["a", 5]}, "stop[1]"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "xml"}}, "response_format.type"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "thing"}, "strict": True}}},
            "response_format",
        ),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        ({"audio": {"voice": "a"}}, "audio"),
    ],
)
def test_a_chat_refusal_names_its_field(tiny_server, fields, name):
    error = tiny_server.refusal("/v1/chat/completions", **{"messages": ASKING} | fields)
    assert (error["param"], error["type"], error["message"].startswith(name)) == (name, "invalid_request_error", True)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"prompt": "a"', "not valid JSON"),
        (b"\xff\xff\xff", "not valid JSON"),
        (b"[]", "the body: should be an object"),
        (b"", "prompt: is required"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature: a number must be finite"),
        (b'{"prompt": ["a", "\\ud800"]}', "prompt[1]: the text has a lone surrogate"),
        (b'{"prompt": "a", "seed": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"prompt": ' + b"[" * 70 + b"]" * 70 + b"}", "nested more than 64"),
        (b"[" * 200_000, "nested more than 64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_body_is_refused(tiny_server, body, words):
    response = tiny_server.http.post("/v1/completions", content=body)
    assert (response.status_code, words in response.json()["error"]["message"]) == (400, True), response.text


def test_nulls_whole_floats_a_byte_order_mark_and_unknown_fields_are_taken(tiny_server):
    body = '\ufeff{"prompt": "a", "max_tokens": 2.0, "stop": null, "n": null, "ignore_eos": true, "colour": 1}'
    assert tiny_server.http.post("/v1/completions", content=body.encode()).json()["usage"]["completion_tokens"] == 2
    assert "'colour' is unknown" in tiny_server.log


def test_banning_every_token_fails_that_request_alone(tiny_server):
    asked = {"prompt": "a", "grammar": 'root ::= "a"', "ignore_eos": True}
    assert "every one is banned" in tiny_server.refusal("/v1/completions", **asked)["message"]
    assert "every one is banned" in tiny_server.events("/v1/completions", **asked)[-1]["error"]["message"]


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/completion", {"prompt": "a", "n": 128, "n_probs": 100, "n_predict": 200}, "n_probs"),
        (
            "/completion",
            {"prompt": "a", "n": 128, "n_probs": 100, "n_predict": 200, "post_sampling_probs": True},
            "n_probs",
        ),
        (
            "/v1/completions",
            {"prompt": [5] * 200, "n": 128, "logprobs": 100, "echo": True, "max_tokens": 0},
            "logprobs",
        ),
        ("/completion", {"prompt": "a", "n": 128, "grammar": 'root ::= "a" #' + "x" * 600_000 + "\n"}, "grammar"),
    ],
)
def test_replies_that_would_be_too_large_together_are_refused(tiny_server, path, fields, name):
    assert tiny_server.refusal(path, **fields)["message"].startswith(f"{name}: ")


def test_biases_count_once_for_each_reply(smol_server):
    fields = {"prompt": "a", "n": 128, "logit_bias": dict.fromkeys(map(str, range(8000)), 1)}
    assert smol_server.refusal("/v1/completions", **fields)["param"] == "logit_bias"


def test_a_reply_with_no_limit_ends_at_its_share_of_the_probabilities(tiny_server):
    fields = {"prompt": ["a"] * 8, "n": 128, "n_probs": 99, "ignore_eos": True, "stream": True}
    with tiny_server.http.stream("POST", "/completion", json=fields) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
        last = next(event for event in events if event["stop"])
    assert (last["tokens_predicted"], last["stop_type"]) == (1_000_000 // (1024 * 100), "limit")


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-29, "logit_bias": [[5, 1e30]]}, {"repeat_penalty": 1e38, "frequency_penalty": -3e38}]
)
def test_options_that_make_a_logit_infinite_are_the_requests_fault(tiny_server, fields):
    error = tiny_server.refusal("/completion", prompt="a b", n_predict=20, seed=1, **fields)
    assert error["message"].startswith("no token can be chosen")


def test_a_wrong_path_or_method_gets_json(tiny_server):
    assert "/v1/nothing" in tiny_server.refusal("/v1/nothing", 404)["message"]
    assert tiny_server.refusal("/health", 405)["code"] == 405
