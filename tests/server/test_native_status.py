import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import tiny, tiny_encoders
from tests.support.server import eventually, saying, serving


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {sample.name.removeprefix("llamacpp:"): sample.value for family in families for sample in family.samples}


@pytest.fixture(scope="module")
def plain_server(tiny_path):
    flags = "-a org/one,two -c 64 -np 1 -t 1 --temp 0.25 --no-webui --context-shift --spec-type ngram-simple"
    with serving("-m", tiny_path, *flags.split()) as server:
        yield server


def test_props_give_the_flags_and_the_model(plain_server, tiny_server, tiny_path):
    props = plain_server.get("/props")
    defaults = props["default_generation_settings"]
    assert (defaults["n_ctx"], props["total_slots"], props["model_alias"]) == (64, 1, "org/one")
    assert (defaults["params"]["temperature"], defaults["params"]["speculative.types"]) == (0.25, "ngram-simple")
    assert (props["model_path"], props["chat_template"]) == (str(tiny_path), tiny.TEMPLATE)
    assert (props["bos_token"], props["eos_token"]) == ("<|endoftext|>", "<|im_end|>")
    assert {name for name, has in props["chat_template_caps"].items() if has} == {
        "supports_string_content",
        "supports_system_role",
    }
    assert (props["webui"], props["endpoint_metrics"]) == (False, False)
    assert all(map(tiny_server.get("/props").get, ("webui", "endpoint_metrics")))
    assert plain_server.refusal("/props", 501)["type"] == "not_supported_error"
    assert plain_server.http.get("/metrics").status_code == 501
    assert "--slot-save-path" in plain_server.refusal("/slots/0?action=erase", 501)["message"]


def test_both_sdks_list_the_model(plain_server, tiny_path):
    for client in (plain_server.openai(), plain_server.anthropic()):
        assert [model.id for model in client.models.list()] == ["org/one"]
        assert [client.models.retrieve(name).id for name in ("org/one", "two")] == ["org/one", "two"]
    with pytest.raises(openai.NotFoundError, match="three"):
        plain_server.openai().models.retrieve("three")
    meta = plain_server.get("/models")["data"][0]["meta"]
    n_params = sum(weight.size for weight in tiny.weights(tiny.CONFIGS["llama"]).values())
    assert [meta[key] for key in ("n_vocab", "n_ctx", "n_ctx_train", "n_params")] == [tiny.N_VOCAB, 64, 1024, n_params]


def test_slots_show_progress_and_no_text(plain_server):
    endless = {"prompt": "secret", "stop": "secret", "ignore_eos": True, "max_tokens": -1, "top_k": 7, "stream": True}
    with plain_server.http.stream("POST", "/v1/completions", json=endless):
        eventually(lambda: plain_server.get("/slots")[0]["is_processing"])
        (slot,) = plain_server.get("/slots")
        assert (slot["params"]["top_k"], slot["speculative"], slot["next_token"][0]["n_remain"]) == (7, True, -1)
        assert "secret" not in str(slot)
        assert plain_server.http.get("/slots?fail_on_no_slot=1").status_code == 503
    eventually(lambda: plain_server.http.get("/slots?fail_on_no_slot=1").status_code == 200)
    plain_server.post("/v1/completions", prompt="a", max_tokens=3, ignore_eos=True)
    (later,) = plain_server.get("/slots")
    assert (later["is_processing"], later["id_task"]) == (False, slot["id_task"] + 1)
    assert (later["next_token"][0]["n_decoded"], later["next_token"][0]["n_remain"]) == (3, 0)


def test_metrics_add_up_the_replies(tiny_server):
    eventually(lambda: not metrics(tiny_server)["requests_processing"])
    before, fields = metrics(tiny_server), {"prompt": tiny.TOKENS[:30], "grammar": saying("qrstuvxyz" * 4)}
    timings = [tiny_server.post("/v1/completions", max_tokens=99, **fields)["timings"] for _ in range(2)]
    after = metrics(tiny_server)
    for metric, key in {
        "prompt_tokens": "prompt_n",
        "prompt_tokens_cached": "cache_n",
        "tokens_predicted": "predicted_n",
        "spec_decode_num_draft_tokens": "draft_n",
        "spec_decode_num_accepted_tokens": "draft_n_accepted",
    }.items():
        assert after[f"{metric}_total"] - before[f"{metric}_total"] == sum(one.get(key, 0) for one in timings), metric
    assert timings[1]["cache_n"] == 29
    assert after["n_tokens_max"] >= 66
    assert (after["requests_processing"], after["requests_deferred"]) == (0, 0)


def test_a_model_that_cannot_generate_is_described(tmp_path):
    with serving("-m", tiny_encoders.gguf(tmp_path), "-t", 1, "--no-slots", "--slot-save-path", tmp_path) as server:
        assert server.get("/props")["chat_template"] == ""
        assert server.get("/models")["models"][0]["capabilities"] == ["embedding"]
        assert server.http.get("/slots").status_code == 501
        server.refusal("/slots/0?action=save", filename="a")


def test_text_goes_to_tokens_and_back(tiny_server):
    def tokens(content, **fields):
        return tiny_server.post("/tokenize", content=content, **fields)["tokens"]

    assert tokens("x<|im_end|>") == [*tiny.byte_tokens(b"x"), 2]
    assert tokens([7, "<|im_end|>"], parse_special=False) == [7, *tiny.byte_tokens(b"<|im_end|>")]
    assert [token["piece"] for token in tokens(" theé", with_pieces=True)] == [" the", [0xC3], [0xA9]]
    assert tokens("") == tiny_server.post("/tokenize")["tokens"] == []
    text = "🦙 one<|im_start|>\r\n" * 1500
    assert tiny_server.post("/detokenize", tokens=tokens(text)) == {"content": text}
    assert tiny_server.post("/detokenize", tokens=tiny.byte_tokens(b"a\xc3")) == {"content": "a\ufffd"}
    for path, field, value in [
        ("/tokenize", "content", 5),
        ("/tokenize", "content", [[1]]),
        ("/detokenize", "tokens", [tiny.N_VOCAB]),
        ("/detokenize", "tokens", [-1]),
        ("/detokenize", "tokens", ["1"]),
    ]:
        assert field in tiny_server.refusal(path, **{field: value})["message"]
