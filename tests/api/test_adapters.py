import numpy as np
import pytest

import include_api as api
from pyllama import Llama
from pyllama.api.context import core_context
from pyllama.common.embedding import hidden_states
from pyllama.ggml import GgmlType, GgufFile, constant
from tests.support import commands, engine, tiny, tiny_adapters
from tests.support.fake_device import FakeDevice

TOKENS = tiny.TOKENS[:24]
Q = "blk.0.attn_q.weight"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return engine.tiny_gguf(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def model(base):
    return engine.load(base)


@pytest.fixture(scope="module")
def paths(base):
    return [tiny_adapters.lora_gguf(base.parent, base, seed=seed) for seed in (0, 1)]


def afresh(ctx):
    api.llama_memory_clear(api.llama_get_memory(ctx), False)
    return engine.decode_all(ctx, TOKENS)


def adapted(model, paths, scales, **params):
    ctx = engine.context(model, **params)
    assert api.llama_set_adapters_lora(ctx, [api.llama_adapter_lora_init(model, path) for path in paths], scales) == 0
    return ctx


def test_several_scaled_adapters_equal_the_merged_weights(base, model, paths, tmp_path):
    scales, merged = [0.5, -1.25], {name: t.numpy() for name, t in GgufFile(base).tensors.items()}
    for path, scale in zip(paths, scales, strict=True):
        factors = {name: tensor.numpy() for name, tensor in GgufFile(path).tensors.items()}
        for name in [name for name in merged if f"{name}.lora_a" in factors]:
            merged[name] = merged[name] + scale * 6 / 4 * factors[f"{name}.lora_b"] @ factors[f"{name}.lora_a"]
    file = engine.rewrite(base, tmp_path / "merged.gguf", tensors={k: constant(v) for k, v in merged.items()})
    assert engine.relative_error(afresh(adapted(model, paths, scales)), engine.logits_of(file, TOKENS)) < 1e-3


def test_a_missing_alpha_means_no_scaling(model, paths, tmp_path):
    bare = engine.rewrite(paths[0], tmp_path / "bare.gguf", {"adapter.lora.alpha": None})
    assert np.array_equal(afresh(adapted(model, [bare], [1.5])), afresh(adapted(model, paths[:1], [1])))


def test_adapters_are_switched_without_reloading(model, paths):
    one, two = (api.llama_adapter_lora_init(model, path) for path in paths)
    ctx, seen = engine.context(model), {}
    plain = afresh(ctx)
    for adapters, scales in [([one], [1]), ([two], [1]), ([one], [2]), ([], []), ([one], [1]), ([two], [0])]:
        api.llama_set_adapters_lora(ctx, adapters, scales)
        logits = afresh(ctx)
        assert np.array_equal(seen.setdefault(core_context(ctx).adapter_fingerprint, logits), logits)
    assert len({logits.tobytes() for logits in seen.values()}) == len(seen) == 4
    assert np.array_equal(seen[b""], plain)


def test_adapted_logits_do_not_depend_on_the_batch(tiny_model, paths):
    single, whole = (afresh(adapted(tiny_model, paths, [1, 0.5], n_ubatch=size)) for size in (1, 512))
    assert np.array_equal(single, whole)


def test_logits_beside_embeddings_keep_their_batchs_adapters(base, model, tmp_path):
    ends = [tiny_adapters.lora_gguf(tmp_path, base, "ends")]
    ctx = adapted(model, ends, [1], embeddings=True)
    api.llama_decode(ctx, api.llama_batch_get_one(TOKENS))
    api.llama_set_adapters_lora(ctx, None, None)
    assert np.array_equal(api.llama_get_logits(ctx), afresh(adapted(model, ends, [1])))


def test_an_adapter_has_metadata(base, model, tmp_path):
    path = tiny_adapters.lora_gguf(tmp_path, base, config={"alora_invocation_tokens": [7, 9]})
    adapter = api.llama_adapter_lora_init(model, path)
    count = api.llama_adapter_meta_count(adapter)
    keys, values = (
        [read(adapter, i) for i in range(count + 1)]
        for read in (api.llama_adapter_meta_key_by_index, api.llama_adapter_meta_val_str_by_index)
    )
    assert {("adapter.lora.alpha", "6.000000"), (None, None)} < set(zip(keys, values, strict=True))
    assert api.llama_adapter_meta_val_str(adapter, "adapter.type") == "lora"
    assert api.llama_adapter_get_alora_n_invocation_tokens(adapter) == 2
    assert api.llama_adapter_get_alora_invocation_tokens(adapter) == [7, 9]


def test_a_context_outlives_its_adapter_and_an_adapter_ends_with_its_model(base, paths):
    model = engine.load(base)
    ctx, (one, two) = engine.context(model), (api.llama_adapter_lora_init(model, path) for path in paths)
    api.llama_set_adapters_lora(ctx, [one], [1])
    before = afresh(ctx)
    api.llama_adapter_lora_free(one)
    api.llama_model_free(model)
    for adapter in (one, two):
        with pytest.raises(api.HandleError, match="freed"):
            api.llama_set_adapters_lora(ctx, [adapter], [1])
    assert np.array_equal(afresh(ctx), before)


def test_wrong_adapters_or_scales_change_nothing(model, tiny_model, paths):
    ctx, own = adapted(model, paths[:1], [1]), api.llama_adapter_lora_init(model, paths[1])
    before = core_context(ctx).adapter_fingerprint
    for adapters, scales, message in [
        ([own, api.llama_adapter_lora_init(tiny_model, paths[0])], [1, 1], "adapter 1 was loaded for another model"),
        ([own], [1, 2], "1 adapters"),
        ([own], [np.nan], "NaN"),
        (own, [1], "list of adapters"),
    ]:
        with pytest.raises(api.ArgumentError, match=message):
            api.llama_set_adapters_lora(ctx, adapters, scales)
    assert core_context(ctx).adapter_fingerprint == before


def zeros(*shape):
    return constant(np.zeros(shape, np.float32))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.type": "model"}, {}, "not a LoRA adapter"),
        ({"general.architecture": "gpt2"}, {}, "for the architecture 'gpt2'"),
        ({"adapter.type": "ia3"}, {}, "ia3"),
        ({}, {f"{Q}.lora_b": None}, "lora_b is missing"),
        ({}, {f"{Q}.lora_a": zeros(4, 32)}, "another model's"),
        ({}, {f"{Q}.lora_a": zeros(5, 64)}, r"not \(4, 64\)"),
        ({}, {f"{Q}.lora_a": constant(np.full((4, 64), np.nan))}, "NaN"),
        ({}, {f"blk.2.attn_q.weight.lora_{x}": zeros(4, 4) for x in "ab"}, "no matrix blk.2.attn_q"),
        ({}, {Q: zeros(64, 64)}, "neither"),
    ],
)
def test_a_wrong_adapter_file_is_refused(model, paths, tmp_path, keys, tensors, message):
    with pytest.raises(api.LlamaError, match=f"bad.gguf: .*{message}"):
        api.llama_adapter_lora_init(model, engine.rewrite(paths[0], tmp_path / "bad.gguf", keys, tensors))


@pytest.mark.parametrize("type", [GgmlType.F16, GgmlType.BF16, GgmlType.Q8_0])
def test_narrower_adapters_run(base, model, tmp_path, type):
    exact, narrow = (tiny_adapters.lora_gguf(tmp_path, base, "patterns", own) for own in (GgmlType.F32, type))
    assert GgufFile(narrow).tensors[f"{Q}.lora_a"].type == type
    assert engine.relative_error(afresh(adapted(model, [narrow], [1])), afresh(adapted(model, [exact], [1]))) < 0.03


def test_a_control_vector_is_added_to_the_layers_in_its_range(tmp_path):
    ctx = engine.context(engine.load(engine.tiny_gguf(tmp_path, sizes={"num_hidden_layers": 4})))
    rows, plain = tiny_adapters.directions(3), hidden_states(ctx, TOKENS, range(5))
    assert api.llama_set_adapter_cvec(ctx, rows.reshape(-1), 64, 2, 2) == 0
    steered = hidden_states(ctx, TOKENS, range(5))
    assert np.array_equal(steered[:3], plain[:3])
    assert np.array_equal(steered[3], plain[3] + rows[1])
    assert core_context(ctx).adapter_fingerprint
    api.llama_set_adapter_cvec(ctx, None, 0, 0, 0)
    assert np.array_equal(hidden_states(ctx, TOKENS, range(5)), plain)
    assert not core_context(ctx).adapter_fingerprint


@pytest.mark.parametrize(
    ("data", "width", "message"),
    [(np.ones(32), 32, "32 wide"), (np.ones(65), 64, "rows"), (np.ones((3, 64)), 64, "2 rows"), ([np.inf], 64, "inf")],
)
def test_a_wrong_control_vector_is_refused(model, data, width, message):
    with pytest.raises(api.ArgumentError, match=message):
        api.llama_set_adapter_cvec(engine.context(model), data, width, 1, 2)


def test_an_activated_lora_is_never_applied_to_all_tokens(base, tmp_path):
    path = tiny_adapters.lora_gguf(tmp_path, base, config={"alora_invocation_tokens": [7, 9]})
    with pytest.raises(api.UnsupportedError, match="activated LoRA"):
        Llama(base, lora_path=path)
    assert "activated LoRA" in commands.refusal_here("llama-cli", "-m", base, "-p", "a", "--lora", path)


def with_norms(base, path, target, factor):
    norms = {name: t.numpy() * factor for name, t in GgufFile(base).tensors.items() if name.endswith("_norm.weight")}
    return engine.rewrite(path, target, tensors={name: constant(values) for name, values in norms.items()})


def test_norms_that_equal_the_models_change_nothing(base, model, paths, tmp_path):
    plain, same = (adapted(model, [one], [1]) for one in (paths[0], with_norms(base, paths[0], tmp_path / "n.gguf", 1)))
    assert core_context(plain).adapter_fingerprint == core_context(same).adapter_fingerprint
    assert np.array_equal(afresh(plain), afresh(same))


@pytest.mark.parametrize("offloads", [False, True])
def test_other_norms_equal_a_model_that_has_them(base, paths, tmp_path, offloads):
    model = engine.load(base, devices=[FakeDevice()] * offloads)
    files = [with_norms(base, path, tmp_path / f"{n}.gguf", n) for path, n in zip(paths, (2, 3), strict=True)]
    ctx = adapted(model, files, [1, -0.25])
    merged = adapted(engine.load(with_norms(base, base, tmp_path / "merged.gguf", 1.5)), paths, [1, -0.25])
    assert engine.relative_error(afresh(ctx), afresh(merged)) < 1e-3
    assert core_context(ctx).adapter_fingerprint != core_context(merged).adapter_fingerprint
    api.llama_set_adapters_lora(ctx, [], [])
    assert np.array_equal(afresh(ctx), afresh(engine.context(model)))
