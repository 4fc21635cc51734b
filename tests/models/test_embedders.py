"""The encoders, and sentence-transformers' Dense modules: their numbers, through each way of asking."""

import json
from functools import cache

import numpy as np
import pytest

import include_api as api
from pyllama import Llama
from pyllama.api.model import core_model
from pyllama.common.embedding import embed, joined_tokens, normalize
from pyllama.common.hub.locate import local_model
from pyllama.convert.hf.checkpoint_files import checkpoint_files
from pyllama.core.pooling import Pooling
from pyllama.ggml import GgufFile, constant
from pyllama.ggml.gguf.writer import PlannedTensor, write_gguf
from pyllama.models import all_architectures
from tests.support import architectures, commands, embedders, encoder_models, engine, probes, tiny, tiny_encoders
from tests.support.embedders import CONFIGS, EXACT, NAMES, NORMALIZE, TOKENS, dense, pooling
from tests.support.fake_device import FakeDevice
from tests.support.hub_fixtures import files_of, hub_fixture  # noqa: F401
from tests.support.server import serving

ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1}


@pytest.fixture(scope="module")
def file_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedders")
    return cache(lambda name, recipe="F32": embedders.gguf(folder, name, recipe))


@pytest.mark.parametrize("name", NAMES)
def test_results_are_the_recorded_ones(file_of, name):
    found = embedders.results(engine.load(file_of(name)), name)
    kinds = {key.split()[0] for key in probes.recorded("embedders") if key.split()[1] == name}
    assert found.keys() == kinds - {"shapes"}
    for kind, values in found.items():
        tolerance = 1e-4 if name in CONFIGS else architectures.FileCase.tolerance
        assert engine.relative_error(values, embedders.recorded(kind, name)) < tolerance, kind


@pytest.mark.parametrize("name", NAMES)
def test_a_quantized_copy_stays_near_and_no_bit_depends_on_the_batch(file_of, name):
    model, texts = engine.load(file_of(name, "Q8_0")), [TOKENS[:9], TOKENS, TOKENS[5:6], TOKENS[40:0:-1]]
    together = embed(engine.context(model, n_ctx=256, n_seq_max=4, **ONE_THREAD), texts, Pooling.NONE)
    apart = embed(engine.context(model, n_ctx=256, n_ubatch=16, **ONE_THREAD), texts, Pooling.NONE)
    for one, other in zip(together, apart, strict=True):
        np.testing.assert_array_equal(one, other)
    [exact] = embed(engine.context(engine.load(file_of(name)), **EXACT), [TOKENS], Pooling.NONE)
    assert 1e-4 < np.median([*map(engine.relative_error, together[1], exact)]) < 0.1


def test_every_encoder_and_diffusion_model_has_a_case(file_of):
    covered = {GgufFile(file_of(name)).metadata["general.architecture"] for name in NAMES} | {*encoder_models.ENCODERS}
    assert {kind.name for kind in all_architectures() if kind.is_diffusion or not kind.generates} <= covered


@pytest.mark.parametrize("name", NAMES)
def test_no_bit_changes_with_some_layers_on_a_device(file_of, name):
    models = engine.load(file_of(name), devices=[FakeDevice()], n_gpu_layers=2), engine.load(file_of(name), devices=[])
    np.testing.assert_equal(*(embedders.results(model, name) for model in models))


@pytest.mark.parametrize("name", ["modern-bert", "lfm2-bidirectional"])
def test_windows_and_convolutions_keep_to_a_sequence_whose_tokens_are_among_others(file_of, name):
    ctx = engine.context(engine.load(file_of(name)), n_seq_max=2, pooling_type=0, **EXACT)
    texts = TOKENS[:40], TOKENS[40:80]
    mixed = [(texts[sequence][at], at, [sequence], True) for at in range(40) for sequence in (0, 1)]
    assert api.llama_encode(ctx, engine.batch_of(mixed)) == 0
    for sequence, alone in enumerate(embed(ctx, texts)):
        np.testing.assert_array_equal(api.llama_get_embeddings(ctx)[sequence::2], alone)


def test_a_text_that_is_longer_than_the_windows_cache_gives_the_same_bits(file_of):
    model, text = engine.load(file_of("gemma-embedding")), TOKENS * 6
    options = ({"n_ubatch": 1024, "swa_full": True}, {"n_ubatch": 16, "swa_full": False})
    np.testing.assert_array_equal(
        *(embed(engine.context(model, n_ctx=1024, **own, **ONE_THREAD), [text]) for own in options)
    )


@pytest.mark.parametrize(("name", "width"), [("qwen3-dense", 32), ("gemma-embedding2", 96)])
def test_every_way_of_asking_gives_the_projected_embedding(file_of, name, width):
    path, text, kind = file_of(name), "hello world", "last"
    model = engine.load(path)
    tokens = core_model(model).vocab.tokenize(text, True, True)
    ctx = engine.context(model, embeddings=True, pooling_type=Pooling.LAST, n_ctx=64, **ONE_THREAD)
    assert api.llama_decode(ctx, api.llama_batch_get_one(tokens)) == 0
    expected = api.llama_get_embeddings_seq(ctx, 0)
    assert len(expected) == len(api.llama_get_embeddings_ith(ctx, 0)) == api.llama_model_n_embd_out(model) == width
    assert Llama(path, pooling_type=Pooling.LAST, n_threads=1).embed(text) == expected.tolist()
    flags = ("-m", path, "--pooling", kind, "-t", 1)
    printed = commands.output("llama-embedding", *flags, "-p", text, "--embd-output-format", "array")
    np.testing.assert_allclose(json.loads(printed)[0], normalize(expected, 2), atol=1e-6)
    with serving(*flags) as server:
        served = server.post("/v1/embeddings", input=text, dimensions=width)["data"][0]["embedding"]
        np.testing.assert_allclose(served, normalize(expected, 2), atol=1e-6)
        assert f"has {width}" in server.refusal("/v1/embeddings", input=text, dimensions=width + 1)["message"]


def test_a_file_without_steps_applies_its_two_matrices(file_of, tmp_path):
    path = engine.rewrite(file_of("gemma-embedding"), tmp_path / "bare.gguf", {"gemma-embedding.dense_steps": None})
    pooled = embedders.results(engine.load(path), "gemma-embedding")["pooled"]
    assert abs(np.linalg.norm(pooled) - 1) > 0.1
    assert engine.relative_error(normalize(pooled, 2), embedders.recorded("pooled", "gemma-embedding")) < 1e-4


@pytest.mark.parametrize(
    ("keys", "tensors", "fault"),
    [
        ({"dense_steps": ["dense_2", "mish"]}, {}, "mish"),
        ({"dense_steps": ["dense_2"]}, {}, "no use for .*dense_3"),
        ({"embedding_length_out": 96}, {}, "embedding_length_out"),
        ({}, {"dense_2.weight": None}, "dense_2.weight is missing"),
        ({}, {"dense_3.weight": constant(np.ones((64, 32), np.float32))}, "dense_3.weight has shape"),
    ],
)
def test_a_file_whose_dense_modules_do_not_fit_is_refused(file_of, tmp_path, keys, tensors, fault):
    keys = {f"gemma-embedding.{key}": value for key, value in keys.items()}
    with pytest.raises(api.LlamaError, match=fault):
        engine.load(engine.rewrite(file_of("gemma-embedding"), tmp_path / "damaged.gguf", keys, tensors))


def changed(module, **settings):
    return module[0], module[1] | settings


@pytest.mark.parametrize(
    ("modules", "fault"),
    [
        ([pooling("mean"), dense(32, 32)], "takes 32 features, but is given 64"),
        ([pooling("mean"), dense(64, 32, "activation.Mish")], "mish"),
        ([pooling("mean"), changed(dense(64, 32), use_residual=True)], "use_residual"),
        ([pooling("mean"), changed(dense(64, 32), module_input_name="token_embeddings")], "after its pooling"),
        ([dense(64, 32, "activation.Tanh"), pooling("mean")], "ahead of its pooling"),
        ([NORMALIZE, pooling("mean")], "ahead of its pooling"),
    ],
)
def test_modules_that_cannot_be_honoured_are_refused(tmp_path, modules, fault):
    embedders.write_modules(folder := tiny_encoders.write_checkpoint(tmp_path / "hf"), modules)
    with pytest.raises(api.LlamaError, match=fault):
        architectures.converted(folder)


def test_a_dense_modules_weights_are_among_a_checkpoints_files(tmp_path, monkeypatch):
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path / "cache"))
    folder = embedders.write_checkpoint(tmp_path / "hf", "qwen3-dense")
    assert {"3_Dense/model.safetensors", "3_Dense/config.json"} < set(checkpoint_files(folder))
    assert "dense_2.bias" in GgufFile(local_model(folder)).tensors
    (folder / "3_Dense" / "model.safetensors").unlink()
    with pytest.raises(api.LlamaError, match=r"model\.safetensors is missing"):
        local_model(folder)


def test_gemma_3_without_bidirectional_attention_stays_gemma_3(tmp_path):
    folder = embedders.write_checkpoint(tmp_path / "hf", "gemma-embedding")
    (folder / "config.json").write_text(json.dumps(CONFIGS["gemma-embedding"] | {"use_bidirectional_attention": False}))
    assert GgufFile(architectures.converted(folder)).metadata["general.architecture"] == "gemma3"


@pytest.mark.parametrize(("pair", "between"), [("SASBS", [2]), ("SASSBS", [2, 2])])
def test_a_pair_has_as_many_separators_as_its_tokenizers_template(tmp_path, pair, between):
    def parts(letters):
        return [
            {"SpecialToken": {"id": tiny.CONTROL[2]}} if one == "S" else {"Sequence": {"id": one}} for one in letters
        ]

    folder = embedders.write_checkpoint(tmp_path / "hf", "modern-bert")
    frame = {"type": "TemplateProcessing", "single": parts("SAS"), "pair": parts(pair)}
    (folder / "tokenizer.json").write_text(json.dumps(tiny.tokenizer_json() | {"post_processor": frame}))
    roles = {"cls_token": tiny.CONTROL[0], "sep_token": tiny.CONTROL[2]}
    (folder / "tokenizer_config.json").write_text(json.dumps(roles))
    vocab = core_model(engine.load(architectures.converted(folder))).vocab
    a, b = tiny.byte_tokens(b"ab")
    assert joined_tokens(vocab, ["a", "b"]) == [0, a, *between, b, 2]


def test_modern_bert_ranks_by_the_mean_unless_its_file_says_otherwise(file_of, tmp_path):
    def scores(value):
        keys = {"modern-bert.classifier.pooling_type": value}
        path = engine.rewrite(file_of("modern-bert"), tmp_path / f"{value}.gguf", keys)
        return embedders.results(engine.load(path), "modern-bert")["scores"].tolist()

    assert scores(None) == scores(int(Pooling.MEAN)) != scores(int(Pooling.CLS))


def test_jinas_code_model_has_its_gate_in_the_second_half_of_a_joined_matrix(file_of, tmp_path):
    """As in its authors' `up_gated_layer`, which llama.cpp's converter once split and now copies."""
    name, joined = "jina-bert-v2-code", {}
    tensors = GgufFile(file_of(name)).tensors
    for gate in (one for one in tensors if ".ffn_gate." in one):
        up = gate.replace("gate", "up")
        joined |= {gate: None, up: constant(np.concatenate([tensors[up].numpy(), tensors[gate].numpy()]))}
    assert joined
    found = embedders.results(engine.load(engine.rewrite(file_of(name), tmp_path / "joined.gguf", {}, joined)), name)
    assert engine.relative_error(found["tokens"], embedders.recorded("tokens", name)) < architectures.FileCase.tolerance


def test_a_task_adapter_of_jina_v3_gives_what_merged_weights_give(file_of, tmp_path):
    """Its factors have the shapes that llama.cpp's converter writes, which differ between the two tables."""
    path, factors, merged = file_of("jina-bert-v3"), {}, {}
    for name in ("token_embd.weight", "token_types.weight", "blk.1.ffn_up.weight"):
        base = GgufFile(path).tensors[name].numpy()
        b, a = (np.float32(architectures.drawn(f"{name}.{n}.lora", (n, 4))) for n in base.shape)
        merged[name] = constant(base + b @ a.T / 4)
        factors[f"{name}.lora_a"], factors[f"{name}.lora_b"] = (b, a) if "embd" in name else (a.T.copy(), b)
    keys = {"general.architecture": "jina-bert-v3", "general.type": "adapter", "adapter.type": "lora"}
    planned = [PlannedTensor.copy_of(constant(values), name) for name, values in factors.items()]
    write_gguf(lora := tmp_path / "lora.gguf", keys | {"adapter.lora.alpha": 1.0}, planned)

    def embedded(*flags):
        flags += ("-p", "hello", "-t", 1, "--pooling", "mean", "--embd-output-format", "array")
        return np.array(json.loads(commands.output_here("llama-embedding", *flags)))

    expected = embedded("-m", engine.rewrite(path, tmp_path / "merged.gguf", {}, merged))
    assert engine.relative_error(embedded("-m", path, "--lora", lora), expected) < 1e-3
    plain = embedded("-m", path)
    assert engine.relative_error(plain, expected) > 0.1
    with serving("-m", path, "--lora", lora, "--lora-init-without-apply", "--pooling", "mean", "-t", 1) as server:
        for fields, vector in (({"lora": [{"id": 0, "scale": 1}]}, expected), ({}, plain)):
            served = server.post("/v1/embeddings", input="hello", **fields)["data"][0]["embedding"]
            assert engine.relative_error(np.array([served]), vector) < 1e-3
        assert "no adapter 1" in server.refusal("/embedding", input="a", lora=[{"id": 1, "scale": 1}])["message"]


def test_a_repository_is_fetched_with_its_dense_modules(hub, tmp_path):
    folder = embedders.write_checkpoint(tmp_path / "hf", "gemma-embedding")
    hub.repositories["own/embedder"] = files_of(folder)
    flags = ("-p", "hello", "-t", 1, "--embd-output-format", "array")
    expected = json.loads(commands.output_here("llama-embedding", "-m", architectures.converted(folder), *flags))
    for more in ((), ("--offline",)):
        found = json.loads(commands.output_here("llama-embedding", "-hf", "own/embedder", *flags, *more))
        assert engine.relative_error(np.array(found), np.array(expected)) < 0.01
