"""llama.cpp's own routes against its server, and OpenAI's through LangChain."""

import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import numpy as np
import pytest
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel

from tests.support import engine, tiny, tiny_adapters, tiny_encoders
from tests.support.server import eventually, saying, serving

# Where the shapes may differ, and why.
DIFFERENCES = {
    r"\.adaptive_(target|decay)$": "llama.cpp takes these two options, but does not list them",
    r"\.lora\[\]": "the scales in force are listed, where llama.cpp lists only those that a request gave",
    r"^\.(has_more|first_id|last_id)$": "Anthropic's SDK pages by these",
    r"^\.data\[\]\.(type|display_name|created_at|lifecycle|max_input_tokens)$": "Anthropic's SDK reads these",
    r"\.timings\.draft_n(_accepted)?$": "tokens that a grammar forces are drafted",
}
FIM = {f"tokenizer.ggml.fim_{role}_token_id": token for token, role in enumerate(("pre", "suf", "mid"), 272)}
PROJECT = {"tokenizer.ggml.fim_rep_token_id": 275, "tokenizer.ggml.fim_sep_token_id": 276}
ONLY_ASCII = [[token, False] for token in range(131, tiny.N_VOCAB)]
# With its cache, llama.cpp reuses a prompt that it read under another request's adapters.
ASK = {"prompt": "one two", "n_predict": 3, "temperature": 0, "cache_prompt": False, "logit_bias": ONLY_ASCII}
INFILL = ASK | {"input_prefix": "a <|im_end|>", "input_suffix": ["b", 70], "prompt": "c<|im_end|>"}
EXTRA = {"input_extra": [{"filename": "x.py", "text": "y"}, {"text": "z"}]}
LAZY = {"grammar": "root ::= .*", "grammar_lazy": True, "grammar_triggers": [{"type": 2, "value": "a.b"}]}
COMPLETIONS = [
    ASK,
    ASK | {"return_tokens": True, "n_probs": 2, "stop": ["zz"], "lora": [{"id": 0, "scale": 0.5}]},
    ASK | {"n_probs": 2, "post_sampling_probs": True, "timings_per_token": True},
    ASK | {"return_progress": True},
    ASK | {"prompt": ["a", [70, "b"], {"prompt_string": "c"}]},
    ASK | {"n_cmpl": 2},
    ASK | {"response_fields": ["content", "generation_settings/top_k", "absent"]},
    ASK | LAZY | {"preserved_tokens": ["<|im_start|>"]},
    ASK | {"n_predict": 30, "grammar": saying("ab"), "n_probs": 1},
    ASK | {"n_predict": 30, "grammar": saying("a b c d"), "stop": ["b c"]},
    ASK | {"n_predict": 30, "grammar": saying("a\n    b\n  cat"), "n_indent": 4},
]
REQUESTS = [
    *[(path, None) for path in ("/health", "/v1/health", "/props", "/models", "/v1/models", "/slots", "/absent")],
    *[("/completion", fields | {"stream": stream}) for fields in COMPLETIONS for stream in (False, True)],
    *[("/infill", INFILL | extra | {"stream": stream}) for extra in ({}, EXTRA) for stream in (False, True)],
    ("/completions", ASK),
    ("/slots", None),
    ("/completion", {}),
    ("/completion", {"prompt": "x" * 600}),
    ("/completion", {"prompt": "x" * 600, "stream": True}),
    ("/props", {}),
    ("/tokenize", {}),
    ("/tokenize", {"content": "the two<|im_end|>", "add_special": True}),
    ("/tokenize", {"content": ["é<|im_end|>", 7], "with_pieces": True, "parse_special": False}),
    ("/detokenize", {}),
    ("/detokenize", {"tokens": [1, 70, 260]}),
    ("/apply-template", {"messages": [{"role": "user", "content": "Hi"}]}),
    ("/apply-template", {}),
    ("/completion", ASK | {"id_slot": 1}),
    *[(f"/slots/1?action={action}", {"filename": "a.bin"}) for action in ("save", "erase", "restore", "absent")],
    ("/slots/1?action=restore", {"filename": "absent"}),
    ("/slots/1?action=save", {"filename": "../a.bin"}),
    ("/slots/x?action=erase", {}),
    ("/lora-adapters", None),
    ("/lora-adapters", [{"id": 0, "scale": 0.25}]),
    ("/lora-adapters", {}),
    ("/lora-adapters", None),
    ("/completion", ASK),
    ("/rerank", {"query": "a", "documents": ["b"]}),
]
SAME_VALUES = """content tokens prompt stop_type stopping_word truncated has_new_line tokens_predicted tokens_evaluated
    tokens_cached n_saved n_restored n_erased total_slots chat_template chat_template_caps bos_token eos_token"""


@contextmanager
def llama_cpp_serving(*arguments):
    if not os.environ.get("LLAMA_CPP_TOOLS"):
        pytest.skip("LLAMA_CPP_TOOLS does not name a folder of llama.cpp's programs")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [Path(os.environ["LLAMA_CPP_TOOLS"], "llama-server"), "--host", "127.0.0.1", "--port", port, *arguments]
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    # It closes a connection after a stream, without saying so.
    options = {"timeout": 300, "trust_env": False, "headers": {"connection": "close"}}

    def is_ready():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return http.get("/health").status_code == 200

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", **options) as http:
            eventually(is_ready)
            yield http
    finally:
        process.kill()
        process.wait()


@contextmanager
def both(folder, *flags):
    """Clients of pyllama's server and of llama.cpp's."""
    flags = (*flags, "-a", "tiny", "-c", 512, "-b", 256, "-np", 2, "-kvu", "-t", 1, "--metrics", "--slot-save-path")
    (folder / "theirs").mkdir()
    with llama_cpp_serving(*flags, folder / "theirs") as theirs, serving(*flags, folder) as ours:
        yield ours.http, theirs


def shape(value, path=""):
    """Each path with its JSON type. A list's items share one path."""
    if isinstance(value, dict):
        return {(path, "object")}.union(*(shape(item, f"{path}.{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {(path, "array")}.union(*(shape(item, f"{path}[]") for item in value))
    return {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def answer(http, path, body):
    """A stream's last event is kept apart from the others."""
    response = http.get(path) if body is None else http.post(path, json=body)
    kind = response.headers["content-type"].partition(";")[0]
    if kind != "text/event-stream":
        return (response.status_code, kind), response.json()
    *parts, last = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: ")]
    return (response.status_code, kind), {"parts": parts, "last": last}


def values(data):
    """Those that do not depend on time, wording or scheduling."""
    if isinstance(data, list):
        return [values(item) for item in data if isinstance(item, dict)]
    if "parts" in data:
        return len([part for part in data["parts"] if part["stop"]]), data["last"].get("stop_type")
    if "error" in data:
        return {key: value for key, value in data["error"].items() if key != "message"}
    return {key: data[key] for key in SAME_VALUES.split() if key in data}


def differences(clients, requests):
    found = []
    for path, body in requests:
        (our_head, ours), (their_head, theirs) = (answer(http, path, body) for http in clients)
        unlike = [("ours", *entry) for entry in shape(ours) - shape(theirs)]
        unlike += [("theirs", *entry) for entry in shape(theirs) - shape(ours)]
        unlike = sorted(entry for entry in unlike if not any(re.search(known, entry[1]) for known in DIFFERENCES))
        if unlike or (our_head, values(ours)) != (their_head, values(theirs)):
            found += [
                f"{path} {body!r:.300}",
                f"  {unlike}",
                f"  {our_head} {values(ours)}",
                f"  {their_head} {values(theirs)}",
            ]
    return "\n".join(found)


@pytest.fixture(scope="module")
def coder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("coder")
    base = engine.tiny_gguf(folder)
    model = engine.rewrite(base, folder / "coder.gguf", FIM | PROJECT)
    with both(folder, "-m", model, "--lora", tiny_adapters.lora_gguf(folder, base)) as clients:
        yield clients


def test_llama_cpps_routes_answer_as_its_server_does(coder):
    assert not (found := differences(coder, REQUESTS)), found


def test_every_metric_of_llama_cpps_is_here(coder):
    ours, theirs = (set(re.findall(r"^(\S+) \S+$", http.get("/metrics").text, re.MULTILINE)) for http in coder)
    assert len(theirs) == 11
    assert theirs <= ours


@pytest.mark.parametrize("name", ["logprob", "prob"])
def test_probabilities_are_llama_cpps(coder, name):
    fields = ASK | {"n_predict": 1, "n_probs": 5, "temperature": 0.5, "post_sampling_probs": name == "prob"}
    ours, theirs = (
        http.post("/completion", json=fields | {"lora": [{"id": 0, "scale": 1}]}).json()["completion_probabilities"][0][
            f"top_{name}s"
        ]
        for http in coder
    )
    assert ours == [entry | {name: pytest.approx(entry[name], abs=5e-3)} for entry in theirs]


@pytest.mark.parametrize(
    ("keys", "flags"), [({}, ()), (FIM | {"tokenizer.ggml.add_bos_token": True}, ("--spm-infill",))]
)
def test_infill_is_alike_with_fewer_tokens(tmp_path, keys, flags):
    model = engine.rewrite(engine.tiny_gguf(tmp_path), tmp_path / "other.gguf", keys)
    with both(tmp_path, "-m", model, *flags) as clients:
        assert not (found := differences(clients, [("/infill", INFILL | EXTRA)])), found


@pytest.mark.parametrize("pooling", ["none", "mean"])
def test_embeddings_are_alike(tmp_path, pooling):
    texts = ["one two", "three"]
    requests = [("/embedding", {"content": "one"}), ("/embeddings", {"input": texts}), ("/embedding", {})]
    with both(tmp_path, "-m", tiny_encoders.gguf(tmp_path), "--embeddings", "--pooling", pooling) as clients:
        assert not (found := differences(clients, requests)), found
        ours, theirs = (np.concatenate([one["embedding"] for one in answer(http, *requests[1])[1]]) for http in clients)
    assert engine.relative_error(ours, theirs) < 5e-3


def test_ranks_are_alike(tmp_path):
    texts = ["one two", "three", "a b"]
    requests = [
        ("/rerank", {"query": "one", "documents": texts, "top_n": 2}),
        ("/v1/rerank", {"query": "one", "texts": texts}),
        ("/reranking", {"query": "one", "texts": texts, "return_text": True}),
        ("/rerank", {"query": "one", "documents": []}),
        ("/rerank", {"documents": texts}),
    ]
    with both(tmp_path, "-m", tiny_encoders.gguf(tmp_path, "roberta-ranks"), "--reranking") as clients:
        assert not (found := differences(clients, requests)), found
        ours, theirs = (answer(http, *requests[1])[1] for http in clients)
    assert ours == [entry | {"score": pytest.approx(entry["score"], abs=5e-3)} for entry in theirs]


class Capital(BaseModel):
    """A country's capital."""

    city: str
    is_on_a_river: bool


QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def connection(smol_path):
    with (
        serving("-m", smol_path, "-a", "smol", "--embeddings", "-c", 2048) as server,
        httpx.Client(trust_env=False, timeout=300) as http,
    ):
        yield {
            "base_url": f"{server.url}/v1",
            "api_key": "none",
            "model": "smol",
            "max_retries": 0,
            "http_client": http,
        }


@pytest.fixture(scope="module")
def chat(connection):
    return ChatOpenAI(**connection, temperature=0, max_tokens=80)


def test_langchain_gets_one_answer_whole_or_streamed(chat):
    whole = chat.invoke(QUESTION)
    first, *others = chat.stream(QUESTION, stream_usage=True)
    joined = sum(others, first)
    assert "Paris" in whole.content
    assert (joined.content, len(others) > 3) == (whole.content, True)
    for key in ("input_tokens", "output_tokens"):
        assert joined.usage_metadata[key] == whole.usage_metadata[key] > 0


def test_langchain_gets_a_forced_call_and_sends_it_back(chat):
    caller = chat.bind_tools([Capital], tool_choice="Capital", parallel_tool_calls=False)
    message = caller.invoke(QUESTION)
    first, *others = caller.stream(QUESTION)
    (call,), (streamed,) = message.tool_calls, sum(others, first).tool_calls
    assert (call["name"], Capital(**call["args"])) == ("Capital", Capital(**streamed["args"]))
    result = {"role": "tool", "tool_call_id": call["id"], "content": "Paris"}
    assert chat.invoke([("user", QUESTION), message, result]).content


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(chat, method):
    assert isinstance(chat.with_structured_output(Capital, method=method).invoke(QUESTION), Capital)


def test_langchain_gets_embeddings(connection):
    embeddings = OpenAIEmbeddings(**connection, check_embedding_ctx_length=False)  # or it sends OpenAI's token ids
    vectors = np.array(embeddings.embed_documents(["A cat sat.", "Rates rose."]))
    assert vectors.shape == (2, 576)
    assert np.allclose(np.linalg.norm(vectors, axis=1), 1)
    assert np.array_equal(vectors[1], embeddings.embed_query("Rates rose."))
