import json
import pickle
import threading

import numpy as np
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import include_api as api
from pyllama import Llama, LlamaGrammar, LogitsProcessorList, StoppingCriteriaList
from tests.support import commands, engine, hub_server, tiny, tiny_adapters

ENDLESS = dict.fromkeys(range(len(tiny.CONTROL)), -100)
FRANCE = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
WEATHER = {
    "name": "get_weather",
    "description": "The weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]},
}


@pytest.fixture(scope="module")
def llm(smol_path):
    with Llama(model_path=str(smol_path), n_ctx=1024, verbose=False) as opened:
        yield opened


@pytest.fixture
def small(tiny_path):
    return Llama(tiny_path, n_ctx=128, logits_all=True)


def text_of(result):
    return result["choices"][0]["text"]


def forcing(text):
    return LlamaGrammar.from_string(f"root ::= {json.dumps(text, ensure_ascii=False)}")


def test_a_completion(llm):
    result = llm(FRANCE, max_tokens=8, temperature=0, stop=".", echo=True)
    assert result["choices"] == [{"text": f"{FRANCE} Paris", "index": 0, "logprobs": None, "finish_reason": "stop"}]
    assert result["usage"] == {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
    assert (result["object"], result["model"]) == ("text_completion", llm.model_path)
    assert llm.detokenize(llm.input_ids) == f"{FRANCE} Paris".encode()


@pytest.mark.parametrize(
    ("said", "options", "expected"),
    [
        ("🦙歪é", {}, "🦙歪é"),
        *[("🦙歪é", {"max_tokens": count}, None) for count in (1, 2, 3)],
        ("one two three", {"stop": ["o th"]}, "one tw"),
        ("one two three", {"stop": ["three!"]}, "one two three"),
        ("one two three", {"stop": ["tw"]}, "one "),
    ],
)
def test_streamed_chunks_join_to_the_whole(llm, said, options, expected):
    options = {"grammar": forcing(said), "max_tokens": 30, "temperature": 0, "logprobs": 1} | options
    [whole] = llm("Say:", **options)["choices"]
    chunks = [chunk["choices"][0] for chunk in llm("Say:", stream=True, **options)]
    assert "".join(chunk["text"] for chunk in chunks) == whole["text"] == (expected or whole["text"])
    assert [chunk["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + [whole["finish_reason"]]
    for column, values in whole["logprobs"].items():
        assert [value for chunk in chunks[:-1] for value in chunk["logprobs"][column]] == values


def test_logprobs_of_a_prompt_and_its_reply(llm, smol):
    logprobs = llm(FRANCE, max_tokens=1, temperature=0, echo=True, logprobs=2)["choices"][0]["logprobs"]
    tokens = llm.tokenize(f"{FRANCE} Paris")
    expected = engine.log_softmax(engine.decode_all(engine.context(smol), tokens))[range(5), tokens[1:]]
    assert logprobs["tokens"] == ["The", " capital", " of", " France", " is", " Paris"]
    assert logprobs["text_offset"] == [0, 3, 11, 14, 21, 24]
    assert logprobs["token_logprobs"] == [None, *(pytest.approx(value, abs=1e-5) for value in expected)]
    assert (logprobs["top_logprobs"][0], next(iter(logprobs["top_logprobs"][-1]))) == (None, " Paris")
    np.testing.assert_allclose(llm.prompt_logprobs(tokens), expected, atol=1e-5)


def test_chat_streams_as_it_reads(llm):
    options = {"max_tokens": 12, "seed": 3, "logprobs": True, "top_logprobs": 2}
    [whole] = llm.create_chat_completion(QUESTION, **options)["choices"]
    first, *rest = [chunk["choices"][0] for chunk in llm.create_chat_completion(QUESTION, stream=True, **options)]
    assert (first["delta"], rest[-1]["delta"], rest[-1]["finish_reason"]) == ({"role": "assistant"}, {}, "length")
    assert whole["message"] == {"role": "assistant", "content": "".join(c["delta"]["content"] for c in rest[:-1])}
    assert [entry for chunk in rest[:-1] for entry in chunk["logprobs"]["content"]] == whole["logprobs"]["content"]
    assert {len(entry["top_logprobs"]) for entry in whole["logprobs"]["content"]} == {2}


def test_a_response_format_is_kept_to(llm):
    form = {"type": "json_object", "schema": WEATHER["parameters"] | {"additionalProperties": False}}
    reply = llm.create_chat_completion(QUESTION, response_format=form, temperature=0)["choices"][0]["message"]
    assert json.loads(reply["content"]) == {"city": "Paris"}


@pytest.mark.parametrize("is_legacy", [False, True])
def test_a_forced_tool_call(llm, is_legacy):
    tools = {
        "tools": [{"type": "function", "function": WEATHER}],
        "tool_choice": {"type": "function", "function": WEATHER},
    }
    options = {"functions": [WEATHER], "function_call": {"name": "get_weather"}} if is_legacy else tools
    [whole] = llm.create_chat_completion(QUESTION, temperature=0, max_tokens=60, **options)["choices"]
    [call] = whole["message"]["tool_calls"]
    assert (whole["finish_reason"], whole["message"]["function_call"]) == ("tool_calls", call["function"])
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])["city"]) == ("get_weather", "Paris")
    chunks = llm.create_chat_completion(QUESTION, temperature=0, max_tokens=60, stream=True, **options)
    parts = [part["function"] for chunk in chunks for part in chunk["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(part.get("arguments", "") for part in parts) == call["function"]["arguments"]


def test_a_batch_gives_what_each_prompt_gives_alone(small):
    prompts = [tiny.TOKENS[:count] for count in (3, 90, 40, 70)] + ["hello"]
    options = {"max_tokens": 25, "seed": 4, "logprobs": 1}
    together = small.create_completions(prompts, **options)
    assert [result["choices"] for result in together] == [small(prompt, **options)["choices"] for prompt in prompts]
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    alone = [small.create_chat_completion(chat, seed=1, max_tokens=9)["choices"] for chat in chats]
    assert [result["choices"] for result in small.create_chat_completions(chats, seed=1, max_tokens=9)] == alone


def test_a_seed_fixes_a_series_of_replies(tiny_path):
    def series(**options):
        opened = Llama(tiny_path, **options)
        return [text_of(opened("a", logit_bias=ENDLESS)) for _ in range(2)]

    assert series(seed=7) == series(seed=7)
    assert len({*series(seed=7), *series(), *series()}) == 6


def test_processors_and_criteria_see_the_tokens_so_far(small):
    def count_up(input_ids, scores):
        scores[input_ids[-1] + 1] = 1e4
        return scores

    criteria = StoppingCriteriaList([lambda input_ids, logits: input_ids[-1] == 44])
    result = small([40], logits_processor=LogitsProcessorList([count_up]), stopping_criteria=criteria)
    assert (text_of(result).encode(), result["choices"][0]["finish_reason"]) == (
        small.detokenize([41, 42, 43, 44]),
        "stop",
    )


def test_eval_fills_the_scores_and_can_be_rewound(small, tiny_model):
    small.eval(tiny.TOKENS[:20])
    small.eval(tiny.TOKENS[20:30])
    small.n_tokens = 25
    small.eval([7, 8])
    expected = engine.decode_all(engine.context(tiny_model), [*tiny.TOKENS[:25], 7, 8])
    np.testing.assert_array_equal(small.scores[: small.n_tokens], expected)
    assert (small.sample(temp=0), small.sample(temp=0, idx=3)) == (expected[-1].argmax(), expected[3].argmax())


def test_generate_takes_tokens_that_are_sent_in(small, tiny_model):
    tokens = small.generate([5, 6], temp=0)
    first = next(tokens)
    second = tokens.send([9])
    logits = engine.decode_all(engine.context(tiny_model), [5, 6, first, 9])
    assert (first, second) == (logits[1].argmax(), logits[3].argmax())


def test_state_moves_to_another_llama_through_a_pickle(small):
    small.eval(tiny.TOKENS[:70])
    state, other = pickle.loads(pickle.dumps(small.save_state())), pickle.loads(pickle.dumps(small))
    other.load_state(state)
    assert other.input_ids.tolist() == tiny.TOKENS[:70]
    assert text_of(other(tiny.TOKENS[:72], seed=1, max_tokens=1)) == text_of(
        small(tiny.TOKENS[:72], seed=1, max_tokens=1)
    )
    assert api.llama_perf_context(other.ctx).n_p_eval == 2
    state.llama_state = state.llama_state[:-9]
    with pytest.raises(api.StateError):
        other.load_state(state)
    assert other.n_tokens == 72


def test_another_thread_cancels_in_the_middle_of_a_prompt(tiny_path):
    opened, calls = Llama(tiny_path, n_ubatch=8), []

    def cancel_from_a_thread(_):
        calls.append(threading.Thread(target=opened.cancel))
        calls[-1].start()
        calls[-1].join()
        return False

    api.llama_set_abort_callback(opened.ctx, cancel_from_a_thread, None)
    assert (opened(tiny.TOKENS[:90])["choices"][0]["finish_reason"], len(calls)) == ("cancelled", 1)


def test_a_generative_model_embeds_and_shows_its_layers(small, tiny_path):
    last = small.hidden_states("hello there")
    assert not np.array_equal(last, small.hidden_states("hello there", 0))
    result = small.create_embedding(["hello there", "b"])
    np.testing.assert_allclose(result["data"][0]["embedding"], last.mean(axis=0), atol=1e-5)
    assert (result["data"][1]["index"], result["usage"]["total_tokens"]) == (1, len(last) + len(small.tokenize("b")))
    assert Llama(tiny_path, embedding=True).embed("hello there") == last.tolist()
    assert np.linalg.norm(small.embed("a", normalize=True)) == pytest.approx(1)


def test_too_long_an_input_to_embed_is_cut_aloud_or_refused(small, caplog):
    assert small.embed([5] * 200, return_count=True)[1] == 128
    assert "200 tokens is cut to 128" in caplog.text
    with pytest.raises(ValueError, match="200"):
        small.embed([5] * 200, truncate=False)


def test_a_reply_ends_with_the_context(small):
    result = small([5] * 120, max_tokens=None, logit_bias=ENDLESS)
    assert (result["usage"]["total_tokens"], result["choices"][0]["finish_reason"]) == (128, "length")


@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ([5] * 128, {}, r"Requested tokens \(128\) exceed context window of 128"),
        ([5] * 128, {"stream": True}, "exceed"),
        ([99999], {}, "no token 99999"),
        (None, {}, "a prompt is"),
        ("a", {"stop": [3]}, "stop must"),
        ("a", {"grammar": "root ::= x"}, "LlamaGrammar"),
        ("a", {"max_tokens": "4"}, "max_tokens"),
        ("a", {"temperature": None}, "temperature"),
        ("a", {"tfs_z": 0.5}, "tfs_z"),
        ("a", {"suffix": "b"}, "fill-in-the-middle"),
        ("a", {"logprobs": -1}, "-1"),
    ],
)
def test_refusals_name_their_cause(small, prompt, options, words):
    with pytest.raises(api.LlamaError, match=words):
        small(prompt, **options)


def test_unknown_keywords_are_refused_unless_they_could_change_nothing(tiny_path):
    with pytest.warns(UserWarning, match="n_parts"):
        opened = Llama(tiny_path, n_parts=-1)
    with pytest.warns(UserWarning, match="stream_options"):
        opened("a", stream_options={})
    with pytest.raises(api.ArgumentError, match="'temprature'; did you mean 'temperature'"):
        opened("a", temprature=0)
    with pytest.raises(api.ArgumentError, match="'dry_multiplier'"):
        opened.create_chat_completions([QUESTION], dry_multiplier=0.8)
    with pytest.raises(api.ArgumentError, match=r"Llama\(\) has no keyword 'temperature'"):
        Llama(tiny_path, temperature=0)


def test_functions_are_not_dropped_beside_tools(tiny_path):
    other, named = {"type": "function", "function": WEATHER | {"name": "other"}}, {"name": "get_weather"}
    llm = Llama(tiny_path, n_ctx=1024)
    reply = llm.create_chat_completion(QUESTION, tools=[other], functions=[WEATHER], function_call=named, seed=1)
    assert reply["choices"][0]["message"]["function_call"]["name"] == "get_weather"


def test_what_is_closed_or_has_no_weights_says_so(small, tiny_path):
    vocabulary = Llama(tiny_path, vocab_only=True)
    assert vocabulary.tokenize(b"hello") == small.tokenize("hello")
    with pytest.raises(api.ArgumentError, match="vocab_only"):
        vocabulary("a")
    small.close()
    small.close()
    with pytest.raises(api.HandleError, match="closed"):
        small("a")
    with pytest.raises(ValueError, match="missing"):
        Llama("missing.gguf")


def test_from_pretrained_matches_a_pattern(tiny_path, tmp_path):
    shards = {f"q8/{path.name}": path.read_bytes() for path in engine.split(tiny_path, tmp_path / "m-q8_0", 9)}
    source = """
        import sys
        from pyllama import Llama
        print(Llama.from_pretrained("a/b", "*q8_0*", local_dir=sys.argv[1], n_ctx=77).n_ctx())
        Llama.from_pretrained("a/b", "*.gguf")
    """
    with hub_server.serve({"a/b": shards | {"other.gguf": b""}}) as (address, fetched):
        done = commands.script(source, tmp_path / "here", HF_ENDPOINT=address, HF_HUB_CACHE=tmp_path / "hub")
    assert (done.stdout.strip(), fetched) == (b"77", list(shards))
    assert all((tmp_path / "here" / name).is_file() for name in shards)
    assert b"Multiple files found" in done.stderr


def test_a_grammar_lasts_only_while_its_own_tokens_are_evaluated(small):
    grammar, picked = forcing("xy"), []
    small.eval([5])
    for added in (None, [6], None, None):
        picked.append(small.sample(grammar=grammar, temp=0))
        small.eval(added or picked[-1:])
    assert small.detokenize(picked) == b"xyxy"


def test_cancel_reaches_calls_that_are_between_steps(small):
    chunks, tokens = small.create_chat_completion(QUESTION, stream=True, logit_bias=ENDLESS), small.generate([5])
    next(chunks), next(tokens)
    small.cancel()
    assert list(chunks)[-1]["choices"][0]["finish_reason"] == "cancelled"
    with pytest.raises(api.CancelledError):
        next(tokens)
    assert small([5], max_tokens=1, logit_bias=ENDLESS)["choices"][0]["finish_reason"] == "length"


def test_state_holds_only_the_sequence(small, tiny_path):
    small.eval(tiny.TOKENS[:100])
    small.n_tokens = 9
    other = Llama(tiny_path, n_ctx=16, seed=None)
    other.load_state(small.save_state())
    assert other.input_ids.tolist() == tiny.TOKENS[:9]


def test_n_tokens_follows_a_stream_and_a_fractional_limit_is_rounded_up(small):
    assert [small.n_tokens for _ in small([5, 6], grammar=forcing("xyzw"), max_tokens=2.5, stream=True)] == [2, 3, 4, 4]


def test_the_models_own_format_can_be_named(small, tiny_path):
    named = Llama(tiny_path, chat_format="chat_template.default")
    ours, same = (one.create_chat_completion(QUESTION, seed=1, max_tokens=5)["choices"] for one in (small, named))
    assert ours == same


def test_openais_classes_hold_a_reply(small):
    options = {"grammar": forcing("xy"), "logprobs": True, "top_logprobs": 1, "temperature": 0}
    whole = small.create_chat_completion_openai_v1(QUESTION, **options)
    assert whole == ChatCompletion.model_validate(whole.model_dump())
    assert (whole.choices[0].message.content, whole.choices[0].logprobs.content[0].token) == ("xy", "x")
    chunks = list(small.create_chat_completion_openai_v1(QUESTION, stream=True, **options))
    assert chunks == [ChatCompletionChunk.model_validate(chunk.model_dump()) for chunk in chunks]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "xy"


def test_a_call_goes_through_a_subclasss_completion(tiny_path):
    class Shouting(Llama):
        def create_completion(self, prompt, **options):
            return text_of(super().create_completion(prompt, **options)).upper()

    assert Shouting(tiny_path)("a", grammar=forcing("xy")) == "XY"


def test_logits_follow_a_change_of_adapters(small, tiny_path):
    fresh = Llama(tiny_path, n_ctx=128, logits_all=True)
    small.eval([5, 6, 7])
    before = small.scores[:3].copy()
    for one in (small, fresh):
        api.llama_set_adapter_cvec(one.ctx, tiny_adapters.directions(1), 64, 1, 1)
        one.reset()
        one.eval([5, 6, 7])
    assert np.array_equal(small.scores[:3], fresh.scores[:3])
    assert not np.array_equal(small.scores[:3], before)


def test_plain_lists_and_iterators_serve(small):
    criteria = [lambda tokens, _: False, lambda tokens, _: len(tokens) > 2]
    results = [
        small([5], grammar=forcing("xyzw"), temperature=0, stopping_criteria=given)["choices"]
        for given in (criteria, StoppingCriteriaList(criteria))
    ]
    assert results[0] == results[1]
    assert results[0][0]["text"] == "xy"
    assert small.detokenize(iter(tiny.byte_tokens(b"xy"))) == b"xy"


@pytest.mark.parametrize("prompt", [b"a\xc3", tiny.byte_tokens(b"a\xc3")])
def test_an_echo_of_half_a_character_can_be_printed(small, prompt):
    assert text_of(small(prompt, echo=True, grammar=forcing("x"))) == "a\ufffdx"
