"""What a release's README, docs and examples show from inside the package. The snapshot has the top level's names."""

import ast
import dataclasses
import importlib
import inspect
import pickle
import pkgutil

import numpy as np
import pytest

import pyllama as ll
from tests.promises.models import TOKENS, write_model

# Each is called as the docs call it: an argument that they give by position may be renamed, but not moved.
SHOWN = {
    "pyllama.api.model": ["core_model(model)"],
    "pyllama.backends.cpu": ["CpuBackend()", "CpuBackend.compile(self, graph)"],
    "pyllama.common.chat": [
        "ChatFormat(vocab, template, sight=_)",
        "ChatFormat.prepare(self, request)",
        "ChatRequest(messages, tools, tool_choice=_, parallel_tool_calls=_, response_format=_, arguments=_)",
        "ChatRequest(messages=_, tools=_, reasoning=_, parse_reasoning=_, lenient_tools=_)",
        "ChatRequest(messages, add_generation_prompt=_, continue_final_message=_)",
        "Sight(vision, room)",
        "choose_template(model, None, with_tools=_)",
        "limit_reasoning(sampler, vocab, form, most)",
    ],
    "pyllama.common.embedding": [
        "embed(ctx, inputs)",
        "hidden_states(ctx, tokens, layers)",
        "normalize(vectors, kind)",
        "rerank(ctx, query, documents)",
    ],
    "pyllama.common.llama.extras": ["LlamaState"],
    "pyllama.common.sampling": ["SamplingOptions()", "SamplingOptions.chain(self, vocab)"],
    "pyllama.core.architecture": [
        "Architecture(metadata)",
        "Architecture.attention(self, layer)",
        "Architecture.block(self, g, w, x)",
        "Architecture.centered_norms",
        "Architecture.classify(self, g, w, x)",
        "Architecture.embed(self, g, w)",
        "Architecture.generates",
        "Architecture.hf_classes",
        "Architecture.hf_defaults",
        "Architecture.keys_from_hf(config)",
        "Architecture.layer_rope(self, layer, rope, n_ctx)",
        "Architecture.layer_weights(self, layer)",
        "Architecture.model_weights(self)",
        "Architecture.predict(self, g, w, before)",
        "Architecture.prediction_weights(self, layer)",
        "Architecture.rope_style",
    ],
    "pyllama.core.grammar": [
        "Constraint.gbnf(text)",
        "Constraint.json_schema(schema)",
        "Constraint.lark(text)",
        "Constraint.lazy(self, patterns, tokens)",
        "Constraint.regex(pattern)",
        "constrained(sampler, vocab, constraint)",
        "lark_json(schema)",
    ],
    "pyllama.core.layers.standard": [
        "attention_weights(hp, hf=_, interleave=_)",
        "embedding_weights(hp)",
        "require_setting(config, key, value)",
        "standard_keys_from_hf(config)",
    ],
    "pyllama.core.running.context": ["Context.sum_activations"],
    "pyllama.core.weights": ["Matrix(rows, columns, hf=_, from_hf=_)", "Vector(size, hf=_, from_hf=_)"],
    "pyllama.ggml": [
        "GgmlType.Q8_0",
        "Graph(outputs)",
        "ReferenceBackend()",
        "ReferenceBackend.compile(self, graph)",
        "Tensor.__add__(self, other)",
        "constant(blocks, type)",
        "ops.activate(x, name, gate)",
        "ops.matmul(x, weights)",
        "placeholder(shape)",
    ],
    "pyllama.ggml.backend": ["Device.backend(self)", "Device.memory(self)"],
}
SAMPLING_FIELDS = """
    adaptive_decay adaptive_target dry_allowed_length dry_base dry_multiplier dry_penalty_last_n dry_sequence_breakers
    dynatemp_exponent dynatemp_range ignore_eos logit_bias min_keep min_p mirostat mirostat_eta mirostat_tau
    penalty_freq penalty_last_n penalty_present penalty_repeat samplers seed temp top_k top_n_sigma top_p typ_p
    xtc_probability xtc_threshold
"""


def named(path):
    return pkgutil.resolve_name(f"pyllama.{path}")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("plain"), "plain")


@pytest.fixture(scope="module")
def model(path):
    return ll.llama_model_load_from_file(path, ll.llama_model_default_params())


@pytest.fixture(scope="module")
def loaded(model):
    return named("api.model:core_model")(model)


@pytest.mark.parametrize(("module", "use"), [(module, use) for module, uses in SHOWN.items() for use in uses])
def test_a_name_is_where_it_was_shown_and_takes_those_arguments(module, use):
    found = pkgutil.resolve_name(f"{module}:{use.partition('(')[0]}")
    if isinstance(call := ast.parse(use, mode="eval").body, ast.Call):
        inspect.signature(found).bind(*call.args, **{keyword.arg: None for keyword in call.keywords})


@pytest.mark.parametrize("name", ["expert_weights", "joining_weights", "mixture"])
def test_a_name_that_was_shown_without_its_module_is_among_the_layers(name):
    modules = pkgutil.walk_packages(named("core.layers").__path__, "pyllama.core.layers.")
    assert any(hasattr(importlib.import_module(module.name), name) for module in modules)


def test_sampling_options_keep_their_fields():
    fields = dataclasses.fields(named("common.sampling:SamplingOptions"))
    assert set(SAMPLING_FIELDS.split()) <= {field.name for field in fields}


def test_a_device_keeps_its_attributes():
    assert set(named("ggml.backend:Device").__annotations__) == {"name", "description", "is_gpu"}


def test_a_block_is_given_what_was_shown(path, loaded, monkeypatch):
    sizes = set()

    def block(self, g, w, x):
        sizes.add((self.name, self.hparams.n_embd, self.hparams.n_ff))
        q, k, v = g.qkv(w, g.norm(x, w.attn_norm))
        x = x + g.linear(g.attend(g.rope(q), g.rope(k), v), w.attn_output)
        return x + g.ffn(w, g.norm(x, w.ffn_norm), act="relu_squared")

    monkeypatch.setattr(type(loaded.architecture), "block", block)
    assert np.isfinite(ll.Llama(path).prompt_logprobs(TOKENS)).all()
    assert sizes == {("llama", 64, 96)}


def test_a_chat_prompt_and_its_parser_keep_their_members(loaded):
    chat = named("common.chat")
    request = chat.ChatRequest([{"role": "user", "content": "Hi"}], [], tool_choice="auto")
    prompt = chat.ChatFormat(loaded.vocab, chat.choose_template(loaded, None, with_tools=True)).prepare(request)
    assert {type(token) for token in prompt.tokens} == {int}
    assert prompt.constraint is None
    assert all(isinstance(stop, str) for stop in prompt.stops)
    assert all(isinstance(token, int) for token in prompt.shown)
    parser = prompt.parser()
    assert "".join(delta["content"] for delta in parser.push("Hello") + parser.push("", last=True)) == "Hello"
    assert parser.message()["content"] == "Hello"
    greedy = named("common.sampling:SamplingOptions")(temp=0).chain(loaded.vocab)
    logits = np.eye(loaded.hparams.n_vocab, dtype=np.float32)[TOKENS[0]]
    assert chat.limit_reasoning(greedy, loaded.vocab, prompt.form, 8).sample(logits) == TOKENS[0]


def test_a_constrained_sampler_keeps_its_methods(loaded):
    grammar, chain = named("core.grammar"), named("common.sampling:SamplingOptions")().chain(loaded.vocab)
    sampler = grammar.constrained(chain, loaded.vocab, grammar.Constraint.regex("The"))
    assert list(sampler.forced_tokens()) == TOKENS[:3]
    assert sampler.sample(np.zeros(loaded.hparams.n_vocab, np.float32)) == TOKENS[0]


def test_the_embedding_functions_take_a_context_handle(model):
    embedding, params = named("common.embedding"), ll.llama_context_default_params()
    params.embeddings, params.pooling_type = True, ll.LLAMA_POOLING_TYPE_MEAN
    ctx = ll.llama_init_from_model(model, params)
    [mean], [states] = embedding.embed(ctx, [TOKENS]), embedding.hidden_states(ctx, TOKENS, [-1])
    np.testing.assert_allclose(mean, states.mean(0), atol=1e-5)
    with pytest.raises(ll.LlamaError) as refusal:  # the model has no classifier
        embedding.rerank(ctx, "query", ["document"])
    assert not isinstance(refusal.value, ll.HandleError)


def test_a_llama_state_is_pickled_under_the_same_path(path):
    state = ll.Llama(path).save_state()
    assert b"cpyllama.common.llama.extras\nLlamaState\n" in pickle.dumps(state, protocol=0)


def test_the_logger_and_the_entry_point_keep_their_names():
    assert named("progress:log").name == "pyllama.progress"
    assert '"pyllama.architectures"' in inspect.getsource(named("models"))
