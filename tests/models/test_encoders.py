"""T5 and Nomic BERT: their numbers, and the inputs that a decoder's sequences have."""

import json
from functools import cache

import numpy as np
import pytest
from safetensors.numpy import save_file

import include_api as api
from pyllama import Llama
from pyllama.api.context import core_context
from pyllama.common.embedding import embed, hidden_states
from pyllama.common.generation import Engine, GenerationParams, Speculation
from pyllama.common.generation.speculative.draft_tokens import ngram_lookup
from pyllama.convert.hf.peft import PeftAdapter, base_architecture
from pyllama.errors import ArgumentError, ContextFullError, ModelFileError, TemplateError, UnsupportedError
from pyllama.ggml import GgmlType, GgufFile, constant
from tests.support import commands, engine, probes, tiny
from tests.support import encoder_models as models
from tests.support.architectures import EXACT
from tests.support.encoder_models import CONFIGS, ROWS, SOURCE, TARGET, encode
from tests.support.server import serving

OTHER, LONG = SOURCE[:-9:-1], (tiny.TOKENS * 2)[:530]
ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1}


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoders")
    return cache(lambda name, recipe="F32": models.gguf(folder, name, recipe))


@pytest.fixture(scope="module")
def model(file_of):
    return engine.load(file_of("flan-t5", "Q8_0"))


def alone(model, source, target=TARGET[:20]):
    ctx = engine.context(model, n_ctx=600)
    encode(ctx, source)
    return engine.decode_all(ctx, target)


def greedy(model, source, count):
    """By the loop that llama.h describes."""
    ctx, tokens = engine.context(model), [api.llama_model_decoder_start_token(model)]
    assert api.llama_encode(ctx, api.llama_batch_get_one(source)) == 0
    while len(tokens) <= count and tokens[-1] != 2:
        assert api.llama_decode(ctx, api.llama_batch_get_one(tokens[-1:])) == 0
        tokens.append(int(api.llama_get_logits_ith(ctx, -1).argmax()))
    return tokens[1:]


@pytest.mark.parametrize("name", CONFIGS)
def test_states_and_logits_are_those_of_transformers(file_of, name):
    found = models.outputs(file_of(name))
    assert ("logits" in found) == (name in models.DECODERS)
    for kind, values in found.items():
        assert engine.relative_error(values[ROWS], probes.recorded("encoders")[f"{kind} {name}"]) < 1e-4


@pytest.mark.parametrize("name", ["flan-t5", *models.ENCODERS])
def test_a_quantized_copy_stays_near_and_embeds_a_batch_as_it_does_one_text(file_of, name):
    quantized = models.outputs(path := file_of(name, "Q8_0"))
    for kind, exact in models.outputs(file_of(name)).items():
        assert 1e-4 < engine.relative_error(quantized[kind], exact) < 0.1
    ctx = engine.context(engine.load(path), n_seq_max=2)
    for together, tokens in zip(embed(ctx, [SOURCE, OTHER]), (SOURCE, OTHER), strict=True):
        np.testing.assert_array_equal(together, hidden_states(ctx, tokens, [-1])[0])


def test_files_without_our_own_keys_mean_the_same(file_of, tmp_path):
    keys = dict.fromkeys(("t5.logit_scale", "t5.hidden_activation", "t5.attention.relative_max_distance"))
    for name in ("t5", "flan-t5"):
        bare = models.outputs(engine.rewrite(file_of(name), tmp_path / f"{name}.gguf", keys))
        np.testing.assert_array_equal(bare["logits"], models.outputs(file_of(name))["logits"])


def test_nomic_berts_config_may_have_transformers_keys(file_of, tmp_path):
    path = models.gguf(tmp_path, "nomic-bert", config=models.NOMIC_IN_TRANSFORMERS)
    np.testing.assert_array_equal(models.outputs(path)["states"], models.outputs(file_of("nomic-bert"))["states"])


@pytest.mark.parametrize(
    ("name", "change", "fault"),
    [
        ("nomic-bert", {"moe_every_n_layers": 2}, "moe_every_n_layers"),
        ("nomic-bert", {"prenorm": True}, "prenorm"),
        ("t5", {"feed_forward_proj": "mish"}, "mish"),
        ("t5", {"relative_attention_max_distance": 8}, "distance of 8"),
        ("t5", {"decoder_start_token_id": 999}, "decoder_start_token_id"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(tmp_path, name, change, fault):
    with pytest.raises((UnsupportedError, ModelFileError), match=fault):
        models.gguf(tmp_path, name, config=CONFIGS[name] | change)


def test_the_models_say_which_parts_they_have(file_of):
    asks = api.llama_model_has_encoder, api.llama_model_has_decoder, api.llama_model_decoder_start_token
    found = [tuple(ask(engine.load(file_of(name))) for ask in asks) for name in ("t5", *models.ENCODERS)]
    assert found == [(True, True, 0), (True, False, -1), (False, True, -1)]


def test_each_sequence_reads_its_own_input_and_no_bit_depends_on_batching(model):
    ctx, sources = engine.context(model, n_ctx=600, n_seq_max=3, n_ubatch=7, **ONE_THREAD), (SOURCE, OTHER, LONG)
    both = [(token, at, [sequence], False) for sequence in (1, 0) for at, token in enumerate(sources[sequence])]
    assert api.llama_encode(ctx, engine.batch_of(both)) == 0
    singly = np.concatenate([engine.decode_all(ctx, [token]) for token in TARGET[:10]])
    encode(ctx, LONG, 2)  # longer than any so far
    mixed = [(TARGET[at + 10 * (s == 0)], at + 10 * (s == 0), [s], True) for at in range(10) for s in range(3)]
    assert api.llama_decode(ctx, engine.batch_of(mixed)) == 0
    logits = api.llama_get_logits(ctx)
    np.testing.assert_array_equal(np.concatenate([singly, logits[::3]]), alone(model, SOURCE))
    for sequence in (1, 2):
        np.testing.assert_array_equal(logits[sequence::3], alone(model, sources[sequence])[:10])


def test_a_new_input_empties_its_sequence_and_outlasts_clearing_the_memory(model):
    ctx = engine.context(model)
    for source in (SOURCE, OTHER):
        encode(ctx, source)
        np.testing.assert_array_equal(engine.decode_all(ctx, TARGET[:20]), alone(model, source))
    api.llama_memory_clear(api.llama_get_memory(ctx), True)
    np.testing.assert_array_equal(engine.decode_all(ctx, TARGET[:20]), alone(model, OTHER))


def test_sequences_share_tokens_only_under_one_input(model):
    ctx, expected = engine.context(model, n_seq_max=4), alone(model, SOURCE)
    memory = api.llama_get_memory(ctx)
    with pytest.raises(ArgumentError, match=r"sequence 0 has no input.*llama_encode"):
        engine.decode_all(ctx, [0])
    with pytest.raises(ArgumentError, match="must share them all"):
        api.llama_encode(ctx, engine.batch_of([(5, 0, [0, 1], True), (6, 1, [0], True)]))
    encode(ctx, SOURCE, 0, 1)
    encode(ctx, OTHER, 2, 3)
    with pytest.raises(ArgumentError, match="1 and 2 have different inputs"):
        api.llama_decode(ctx, engine.batch_of([(0, 0, [1, 2], True)]))
    assert api.llama_decode(ctx, engine.batch_of([(0, 0, [0, 1], True), (0, 0, [2], True)])) == 0
    with pytest.raises(ArgumentError, match="1 and 2 have different inputs"):
        api.llama_memory_seq_cp(memory, 1, 2, -1, -1)
    api.llama_memory_seq_cp(memory, 1, 3, -1, -1)
    for sequence in (0, 1, 3):
        np.testing.assert_array_equal(engine.decode_all(ctx, TARGET[1:20], sequence), expected[1:])


def test_saved_state_holds_the_inputs(model):
    ctx, restored = (engine.context(model, n_seq_max=3) for _ in range(2))
    encode(ctx, SOURCE, 0)
    encode(ctx, OTHER, 1)
    engine.decode_all(ctx, TARGET[:9])
    encode(restored, [7], 0, 1, 2)
    whole = api.llama_state_get_data(ctx)
    assert api.llama_state_set_data(restored, whole) == api.llama_state_get_size(ctx)
    with pytest.raises(ArgumentError, match="sequence 2 has no input"):
        engine.decode_all(restored, [0], 2)
    api.llama_state_seq_set_data(restored, api.llama_state_seq_get_data(ctx, 0), 2)
    for sequence in (0, 2):
        np.testing.assert_array_equal(engine.decode_all(restored, TARGET[9:20], sequence), alone(model, SOURCE)[9:])
    np.testing.assert_array_equal(engine.decode_all(restored, TARGET[:20], 1), alone(model, OTHER))
    with pytest.raises(ContextFullError, match="an input of 150 tokens"):
        api.llama_state_set_data(engine.context(model, n_ctx=100, n_seq_max=3), whole)


def test_a_lora_reaches_the_encoder_and_both_sides_of_cross_attention(file_of, tmp_path):
    path, rng = file_of("flan-t5"), np.random.RandomState(0)
    modules = {
        "encoder.block.1.layer.0.SelfAttention.v": "enc.blk.1.attn_v.weight",
        "decoder.block.0.layer.1.EncDecAttention.k": "dec.blk.0.cross_attn_k.weight",
        "decoder.block.1.layer.1.EncDecAttention.q": "dec.blk.1.cross_attn_q.weight",
    }
    factors, merged = {}, {}
    for module, name in modules.items():
        a, b = (rng.standard_normal(shape).astype(np.float32) / 6 for shape in ((4, 64), (96, 4)))
        factors |= {
            f"base_model.model.{module}.lora_{letter}.weight": x for letter, x in zip("AB", (a, b), strict=True)
        }
        merged[name] = constant(GgufFile(path).tensors[name].numpy() + b @ a)
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
    PeftAdapter(tmp_path).convert(base_architecture(path), tmp_path / "lora.gguf", GgmlType.F32, "lora")

    model = engine.load(path)
    ctx = engine.context(model, **EXACT)
    encode(ctx, SOURCE)
    engine.decode_all(ctx, TARGET)
    api.llama_set_adapters_lora(ctx, [api.llama_adapter_lora_init(model, tmp_path / "lora.gguf")], [1.0])
    encode(ctx, SOURCE)
    expected = models.outputs(engine.rewrite(path, tmp_path / "merged.gguf", tensors=merged))["logits"]
    assert engine.relative_error(engine.decode_all(ctx, TARGET), expected) < 1e-4


def test_the_bias_follows_positions_across_a_hole(tmp_path):
    """With one layer, a cell holds only its token. So cells that were removed show only as a distance."""
    model = engine.load(models.gguf(tmp_path, "t5", config=CONFIGS["t5"] | {"num_decoder_layers": 1}))

    def after(removed):
        ctx = engine.context(model)
        encode(ctx, OTHER)
        engine.decode_all(ctx, [0, 5, *removed, 6])
        api.llama_memory_seq_rm(api.llama_get_memory(ctx), 0, 2, 2 + len(removed))
        return engine.decode_all(ctx, [9])

    np.testing.assert_array_equal(after([7] * 30), after([8] * 30))
    assert engine.relative_error(after([7] * 30), after([7] * 3)) > 1e-2


def test_the_engine_never_reuses_a_reply_under_another_input(model):
    """The context is so small that jobs make way for each other, and are encoded again."""
    sources = [OTHER, SOURCE[:20], OTHER[:5], OTHER]
    loop = Engine(core_context(engine.context(model, n_ctx=30, n_seq_max=3)), Speculation(3, ngram_lookup))
    replies = loop.run([(source, GenerationParams(max_tokens=25)) for source in sources])
    expected = [greedy(model, source, 25) for source in sources]
    assert [reply.tokens for reply in replies] == expected
    assert expected[0] != expected[1]
    with pytest.raises(UnsupportedError, match="t5 model cannot draft"):
        Engine(core_context(engine.context(model)), Speculation(draft=core_context(engine.context(model))))


def test_llama_and_the_tools_answer_a_text_and_refuse_the_rest_by_name(file_of, model, tmp_path):
    path = file_of("flan-t5", "Q8_0")
    with Llama(path, n_ctx=12) as llama:
        source = llama.tokenize("hello world")
        assert (len(source), source[-1]) == (10, 2)
        text = llama.detokenize(greedy(model, source, 8)).decode(errors="replace")
        assert llama("hello world", max_tokens=8, temperature=0)["choices"][0]["text"] == text
        with pytest.raises(UnsupportedError, match=r"logits.* t5 model"):
            llama.eval(source)
        with pytest.raises(TemplateError, match="t5 model"):
            llama.create_chat_completion([{"role": "user", "content": "hello"}])
    assert commands.output("llama-cli", "-m", path, "-p", "hello world", "-n", 8) == f"{text}\n"
    assert "t5 model" in commands.refusal("llama-cli", "-m", path, "-p", "hi", "--prompt-cache", tmp_path / "cache")
    with serving("-m", path) as server:
        assert server.post("/completion", prompt="hello world", n_predict=8)["content"] == text
        assert server.post("/v1/completions", prompt=["hi", "hello world"], max_tokens=8)["choices"][1]["text"] == text
        assert server.get("/props")["chat_template"] == ""
        refusal = server.refusal("/v1/chat/completions", messages=[{"role": "user", "content": "hello"}])
        assert "t5 model" in refusal["message"]


def test_the_server_counts_only_a_t5s_reply_against_its_context(file_of, tmp_path):
    with serving("-m", file_of("flan-t5", "Q8_0"), "-c", 600, "--slot-save-path", tmp_path, "-t", 1) as server:
        # Each of 8 replies may have 600 tokens, with 251 probabilities each. Less the prompt, 100 would be allowed.
        fields = {"prompt": [LONG[:500]] * 8, "n_predict": 600, "n_probs": 250}
        assert "need 1204800" in server.refusal("/completion", **fields)["message"]
        for action in ("save", "restore"):
            assert "t5 model" in server.refusal(f"/slots/0?action={action}", filename="slot")["message"]
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("tool", ["llama-bench", "llama-perplexity", "llama-imatrix"])
def test_the_tools_that_measure_refuse_a_model_that_needs_an_input(file_of, tmp_path, tool):
    (tmp_path / "text").write_text("hello world " * 9)
    arguments = [] if tool == "llama-bench" else ["-f", tmp_path / "text", "-c", 8]
    assert "a t5 model cannot be measured" in commands.refusal(tool, "-m", file_of("flan-t5", "Q8_0"), *arguments)


def test_flan_t5_translates_as_transformers_does(from_hub):
    with Llama(from_hub(models.FLAN)) as llama:
        replies = llama.create_completions(models.PROMPTS, max_tokens=64, temperature=0)
    assert [reply["choices"][0]["text"].strip() for reply in replies] == probes.recorded("translations")
