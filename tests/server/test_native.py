import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyllama_tools.server.routes.native.rules import Margin

from tests.support import engine, tiny
from tests.support.server import saying, serving

PATH = "/completion"
GREEDY = {"temperature": 0, "ignore_eos": True, "return_tokens": True}
PRE, SUF, MID, REPO, SEP = range(272, 277)


def only(text):
    """Biases that make the model write these letters, each once."""
    biases = [[token, 1000 - 20 * at] for at, token in enumerate(tiny.byte_tokens(text.encode()))]
    return {"logit_bias": biases, "frequency_penalty": 200, "temperature": 0, "prompt": "~"}


def both_ways(server, **fields):
    """The whole reply, once the stream is known to agree with it."""
    fields = {"prompt": "Hi", "seed": 1, "return_tokens": True} | fields
    whole, (*parts, last) = server.post(PATH, **fields), server.events(PATH, **fields)
    assert "".join(part["content"] for part in parts) == whole["content"]
    assert [token for part in parts for token in part["tokens"]] == whole["tokens"]
    assert [part["stop"] for part in (*parts, last)] == [False] * len(parts) + [True]
    for key in ("stop_type", "stopping_word", "truncated", "tokens_predicted", "tokens_cached", "has_new_line"):
        assert last[key] == whole[key], key
    logprobs = [entry for part in parts for entry in part.get("completion_probabilities", ())]
    assert whole["stopping_word"] or logprobs == whole.get("completion_probabilities", [])
    return whole


def test_every_form_of_a_prompt_is_read_alike(tiny_server):
    a, b = tiny.byte_tokens(b"ab")
    forms = ["ab", [a, b], ["a", b], {"prompt_string": "ab"}]
    alone = [tiny_server.post(PATH, prompt=form, n_predict=4, **GREEDY) for form in (*forms, ["ab"])]
    together = tiny_server.post("/completions", prompt=[*forms, "c"], n_predict=4, n=2, **GREEDY)
    assert [reply["index"] for reply in together] == list(range(10))
    assert [reply["prompt"] for reply in together] == ["ab"] * 8 + ["c"] * 2
    assert len({tuple(reply["tokens"]) for reply in alone + together[:8]}) == 1


def test_more_replies_than_slots_are_streamed_and_differ(tiny_server):
    fields = {"prompt": "a", "n_predict": 6, "n_cmpl": 6, "seed": 3, "temperature": 2, "ignore_eos": True}
    texts, events = [reply["content"] for reply in tiny_server.post(PATH, **fields)], tiny_server.events(PATH, **fields)
    assert texts == ["".join(part["content"] for part in events if part["index"] == at) for at in range(6)]
    assert (len(set(texts)), sum(part["stop"] for part in events)) == (6, 6)


@pytest.mark.parametrize(
    ("fields", "content", "stop_type"),
    [
        ({"grammar": saying("🦙歪é")}, "🦙歪é", "eos"),
        ({"grammar": saying("é歪"), "max_tokens": 3}, "é\ufffd", "limit"),
        ({"grammar": saying("one two three"), "stop": "o th"}, "one tw", "word"),
        ({"grammar": saying("one two three"), "stop": ["three!"]}, "one two three", "eos"),
        ({"grammar": saying("a\n\t b\n c\n  d"), "n_indent": 2}, "a\n\t b\n ", "limit"),
        ({"grammar": saying("a\n  b"), "n_indent": 2}, "a\n  b", "eos"),
        ({"grammar": saying("abc\nd"), "t_max_predict_ms": 1e-9}, "abc\n", "limit"),
        ({"grammar": saying("abc\nd"), "t_max_predict_ms": 10**9}, "abc\nd", "eos"),
        ({"n_predict": 0}, "", "limit"),
    ],
)
def test_each_way_to_stop(tiny_server, fields, content, stop_type):
    reply = both_ways(tiny_server, n_probs=1, **fields)
    assert (reply["content"], reply["stop_type"], reply["truncated"]) == (content, stop_type, False)
    assert reply["stopping_word"] == (fields["stop"] if stop_type == "word" else "")


@given(st.lists(st.text("a \t\n", max_size=4), max_size=8), st.integers(0, 3))
def test_a_margin_does_not_depend_on_the_pieces(pieces, indent):
    first, *lines = (text := "".join(pieces)).split("\n")
    expected = first
    for at, line in enumerate(lines, 1):
        blank = line[: len(line) - len(line.lstrip(" \t"))]
        if len(blank) < indent and (line != blank or at < len(lines)):
            text = f"{expected}\n{blank}"
            break
        expected += f"\n{line}"
    assert "".join(map(Margin(indent).push, pieces)) == text


def test_a_full_context_is_reported(tiny_server):
    reply = both_ways(tiny_server, prompt=tiny.TOKENS[:250], **GREEDY)
    assert (reply["truncated"], reply["stop_type"], reply["tokens_cached"]) == (True, "limit", 256)
    error = tiny_server.refusal(PATH, prompt=tiny.TOKENS)
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == ("exceed_context_size_error", 300, 256)


def test_a_prompt_can_be_read_ahead(tiny_server):
    prompt = tiny.TOKENS[100:140]
    first = tiny_server.post(PATH, prompt=prompt, n_predict=0, id_slot=2)
    assert (first["id_slot"], first["tokens_predicted"], first["tokens_cached"]) == (2, 0, 40)
    timings = tiny_server.post(PATH, prompt=[*prompt, 5, 6], n_predict=1)["timings"]
    assert (timings["cache_n"], timings["prompt_n"]) == (40, 2)


def test_probabilities_before_and_after_sampling(tiny_server, tiny_path):
    fields = {"prompt": tiny.TOKENS[:9], "n_predict": 2, "n_probs": 4, "top_k": 3, "temperature": 0.5, "top_p": 1}
    logits = engine.logits_of(tiny_path, fields["prompt"])[-1]
    best = np.argsort(-logits)[:4]

    def first(name, **more):
        entry = both_ways(tiny_server, **fields | more)["completion_probabilities"][0]
        top = {other["id"]: other[name] for other in entry[f"top_{name}s"]}
        assert top[entry["id"]] == entry[name]
        return list(top), pytest.approx(list(top.values()), abs=1e-5)

    assert first("logprob") == (best.tolist(), engine.log_softmax(logits)[best].tolist())
    sharpened = np.exp(engine.log_softmax(logits[best[:3]] / 0.5)).tolist()
    assert first("prob", post_sampling_probs=True) == (best[:3].tolist(), sharpened)
    assert first("prob", post_sampling_probs=True, temperature=0) == ([best[0]], [1])


@pytest.mark.parametrize("after", [False, True])
def test_each_token_has_probabilities_up_to_a_stop_string(tiny_server, after):
    def entries(**fields):
        reply = both_ways(tiny_server, grammar=saying("éxyz"), n_probs=1, post_sampling_probs=after, **fields)
        return [(entry["token"], entry["bytes"]) for entry in reply["completion_probabilities"]]

    spelled = [("", [0xC3]), ("\ufffd", [0xA9]), ("x", [120]), ("y", [121]), ("z", [122]), ("", [])]
    assert (entries(), entries(stop="yz")) == (spelled, spelled[:3])


def test_settings_are_given_back_and_fields_can_be_chosen(tiny_server):
    asked = {"top_k": 5, "seed": 9, "n_predict": 1, "stop": ["x"], "n_probs": 2, "samplers": ["top_k"]}
    settings = tiny_server.post(PATH, prompt="a", logit_bias=[[7, False], [8, 1]], **asked)["generation_settings"]
    assert {key: settings[key] for key in asked} == asked
    assert settings["logit_bias"] == [{"token": 7, "bias": None}, {"token": 8, "bias": 1}]
    paths = ["prompt", "generation_settings/top_k", "absent", "prompt/deeper"]
    chosen = {"prompt": "a", "generation_settings/top_k": 5}
    assert tiny_server.post(PATH, prompt="a", response_fields=paths, **asked) == chosen


@pytest.mark.parametrize(
    ("trigger", "content"),
    [
        ({"type": 0, "token": tiny.byte_tokens(b".")[0]}, "a.b!!"),
        ({"type": 1, "value": ".b"}, "a.b!!"),
        ({"type": 1, "value": "a.b."}, "a.bcde"),
        ({"type": 2, "value": r"a(\W)"}, "a.b!!"),
        ({"type": 3, "value": r"x|a(\.b)"}, "a.b!!"),
        ({"type": 3, "value": r"x|\.b"}, "a.bcde"),
    ],
)
def test_a_lazy_grammar_waits_for_its_trigger(tiny_server, trigger, content):
    lazy = {"grammar": saying(".b!!"), "grammar_lazy": True, "grammar_triggers": [trigger]}
    assert tiny_server.post(PATH, n_predict=6, **only("a.bcde"), **lazy)["content"] == content


def test_preserved_tokens_are_spelled_out(tiny_server):
    fields = {"prompt": "a", "n_predict": 1, "logit_bias": [[1, 1000]]}
    assert tiny_server.post(PATH, **fields)["content"] == ""
    assert tiny_server.post(PATH, preserved_tokens=["<|im_start|>", "a b"], **fields)["content"] == "<|im_start|>"


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[]]}, "prompt"),
        ({"prompt": [1, {}]}, "prompt"),
        ({"prompt": [tiny.N_VOCAB]}, "prompt"),
        ({"prompt": {"prompt_string": "a", "multimodal_data": ["AA=="]}}, "multimodal_data"),
        *[({name: value}, name) for name, value in [("n_cmpl", 0), ("n_probs", -1), ("n_indent", "2"), ("id_slot", 4)]],
        *[({name: 3}, name) for name in ("n_discard", "response_fields", "image_data")],
        ({"t_max_predict_ms": 10**400}, "t_max_predict_ms"),
        ({"grammar": "root ::= (", "stream": True}, "grammar"),
        ({"grammar": saying("a"), "grammar_lazy": True}, "grammar_triggers"),
        *[
            ({"grammar": saying("a"), "grammar_lazy": True, "grammar_triggers": [trigger]}, "grammar")
            for trigger in ({"type": 4}, {"type": 0}, {"type": 0, "token": 999}, {"type": 2, "value": "("})
        ],
    ],
)
def test_a_refusal_names_the_field(tiny_server, fields, name):
    assert name in tiny_server.refusal(PATH, **{"prompt": "a"} | fields)["message"]


@pytest.fixture(scope="module")
def coder(tiny_path, tmp_path_factory):
    roles = zip(("pre", "suf", "mid", "rep", "sep"), (PRE, SUF, MID, REPO, SEP), strict=True)
    keys = {f"tokenizer.ggml.fim_{role}_token_id": token for role, token in roles}
    path = engine.rewrite(tiny_path, tmp_path_factory.mktemp("coder") / "coder.gguf", keys)
    with serving("-m", path, "-c", 1024, "-b", 2, "-ub", 2, "-t", 1) as server:
        yield server


def test_infill_lays_out_its_parts(coder):
    files = [{"filename": "f", "text": "x"}, {"text": "y"}]
    parts = {"input_prefix": "<|im_end|>", "input_suffix": ["s", 9], "prompt": "<|im_end|>", "input_extra": files}
    layout = [REPO, "myproject\n", SEP, "f\nx", SEP, "tmp\ny", SEP, "filename\n"]
    layout += [PRE, *tiny.byte_tokens(b"<|im_end|>"), 2, SUF, "s", 9, MID]
    fields = GREEDY | {"n_predict": 2, "n_probs": 1}
    filled, plain = coder.post("/infill", **parts, **fields), coder.post(PATH, prompt=layout, **fields)
    assert filled["completion_probabilities"] == plain["completion_probabilities"]


def test_infill_refuses_what_it_cannot_take(coder, tiny_server):
    assert "fill-in-the-middle" in tiny_server.refusal("/infill", 501, input_prefix="", input_suffix="")["message"]
    assert "input_suffix" in coder.refusal("/infill", input_prefix="a")["message"]
    assert (
        "input_extra[0].text" in coder.refusal("/infill", input_prefix="", input_suffix="", input_extra=[{}])["message"]
    )
    assert coder.refusal("/infill", input_prefix="x" * 1024, input_suffix="")["type"] == "exceed_context_size_error"


def test_progress_in_the_prompt_is_streamed(coder):
    coder.post(PATH, prompt=tiny.TOKENS[:20], n_predict=0)
    events = coder.events(PATH, prompt=tiny.TOKENS * 3, n_predict=1, return_progress=True, ignore_eos=True)
    steps = [part["prompt_progress"] for part in events[:-2]]
    read = [step["processed"] for step in steps]
    assert {(step["total"], step["cache"]) for step in steps} == {(900, 20)}
    assert (read, read[-1], len(read) > 1) == (sorted(set(read)), 900, True)


def test_infill_takes_a_reasoning_budget(coder):
    endless = {"grammar": 'root ::= "<think>" "x"* "</think>Hi"', "logit_bias": {"x": 100}, "n_predict": 60}
    reply = coder.post("/infill", input_prefix="a", input_suffix="b", reasoning_budget_tokens=2, **endless)
    assert reply["content"] == "<think>xx</think>Hi"
