"""What a checkpoint says about generating: its templates, its EOG tokens and its sampling."""

import json

import numpy as np
import pytest

import include_api as api
from pyllama import Llama
from pyllama.api.model import core_model
from pyllama.common.chat.templates import choose_template
from pyllama.common.sampling import SamplingOptions
from pyllama.ggml import GgufFile
from tests.support import architectures, commands, engine, tiny
from tests.support.server import serving

KEY = "tokenizer.ggml.suppress_tokens"
X = tiny.byte_tokens(b"x")[0]


def converted(folder, generation=(), **changes):
    checkpoint = tiny.write_checkpoint(folder / "tiny", **changes)
    (checkpoint / "generation_config.json").write_text(json.dumps(dict(generation)))
    return architectures.converted(checkpoint)


@pytest.fixture(scope="module")
def only_x(tmp_path_factory):
    """A model that may write no other token."""
    others = [token for token in range(-1, tiny.N_VOCAB + 9) if token != X]
    return converted(tmp_path_factory.mktemp("suppressed"), {"suppress_tokens": others})


def test_suppressed_tokens_are_stored_as_llama_cpp_reads_them(only_x):
    listed = GgufFile(only_x).metadata[KEY]
    assert (listed.dtype, listed.tolist()) == (np.int32, [token for token in range(tiny.N_VOCAB) if token != X])


@pytest.mark.parametrize("options", [{"temperature": 0}, {"mirostat_mode": 2}, {"logit_bias": {5: 100.0}}])
def test_the_llama_class_never_samples_a_suppressed_token(only_x, options):
    with Llama(str(only_x), verbose=False) as llm:
        assert llm("Hello", max_tokens=5, **options)["choices"][0]["text"] == "xxxxx"


def test_the_tools_never_sample_a_suppressed_token(only_x):
    arguments = ("-m", only_x, "-p", "Hello", "-n", 5, "-no-cnv", "--no-display-prompt")
    assert commands.output("llama-cli", *arguments, runner=commands.run_here).strip() == "xxxxx"
    with serving("-m", only_x) as server:
        assert server.post("/completion", prompt="Hello", n_predict=5)["content"] == "xxxxx"


def test_a_files_suppressed_tokens_may_lie_outside_the_vocabulary_but_must_be_ids(only_x, tmp_path):
    path = engine.rewrite(only_x, tmp_path / "wide.gguf", {KEY: np.int32([-5, 7, 10**6])})
    assert core_model(engine.load(path)).vocab.suppressed == [7]
    with pytest.raises(api.LlamaError, match="suppress_tokens must list token ids"):
        engine.load(engine.rewrite(only_x, tmp_path / "floats.gguf", {KEY: np.float32([7.5])}))


def test_the_authors_sampling_settings_become_the_defaults(tmp_path):
    given = {"temperature": 0.5, "top_k": 20, "top_p": 1, "repetition_penalty": 1.25, "min_p": None}
    options = SamplingOptions().with_advice(GgufFile(converted(tmp_path, given)).metadata)
    assert options == SamplingOptions(temp=0.5, top_k=20, top_p=1.0, penalty_repeat=1.25)


@pytest.mark.parametrize("given", [{"suppress_tokens": "all"}, {"suppress_tokens": [1.5]}, {"temperature": "low"}])
def test_a_setting_of_the_wrong_type_is_refused_by_name(tmp_path, given):
    with pytest.raises(api.LlamaError, match=f"generation_config.json: .*{next(iter(given))}"):
        converted(tmp_path, given)


@pytest.mark.parametrize(("given", "more"), [([2, 10, 11, 12, 13], {10, 11, 12, 13}), (1, {1}), (10, set())])
def test_every_ending_token_ends_generation(tmp_path, given, more):
    def eog_keys(generation):
        vocab = engine.load_vocab(converted(tmp_path, generation))
        return {token for token in range(tiny.N_VOCAB) if api.llama_vocab_is_eog(vocab, token)}

    assert eog_keys({"eos_token_id": given}) == eog_keys({}) | more


@pytest.mark.parametrize("has_file", [False, True])
def test_additional_chat_templates_are_converted_and_used(tmp_path, has_file):
    folder = tiny.write_checkpoint(tmp_path / "tiny")
    if has_file:
        (folder / "chat_template.jinja").write_text(tiny.TEMPLATE)
    (others := folder / "additional_chat_templates").mkdir()
    (others / "tool_use.jinja").write_text(with_tools := "{{ tools | tojson }}" + tiny.TEMPLATE, encoding="utf-8-sig")
    (others / "my-rag.jinja").write_text("{{ documents }}")
    (others / "._tool_use.jinja").write_bytes(b"\0\5\x16\7\xff")  # as macOS leaves on other file systems
    model = engine.load(architectures.converted(folder))
    assert [choose_template(core_model(model), None, tools) for tools in (False, True)] == [tiny.TEMPLATE, with_tools]
    assert api.llama_model_chat_template(model, "my_rag") == "{{ documents }}"
    assert core_model(model).metadata["tokenizer.chat_templates"] == ["my_rag", "tool_use"]
