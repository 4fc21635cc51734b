"""Where a model's parts go, and what happens when a device has no room."""

import gc
import logging
import re

import numpy as np
import pytest

import include_api as api
from pyllama import Llama
from pyllama.api.context import core_context
from pyllama.api.model import core_model, model_handle
from pyllama.core.devices.context_size import Neighbours
from pyllama.errors import ArgumentError, ComputeError, LlamaError, OutOfMemoryError
from pyllama.ggml import GgmlType
from pyllama.runtime.context import default_n_ctx
from pyllama.runtime.model import open_model
from pyllama.runtime.offload import budget_of
from tests.support import engine, forgetful, tiny, tiny_adapters
from tests.support.fake_device import FakeDevice, install

TOKENS, Override = tiny.TOKENS, api.llama_model_tensor_buft_override
SIZES = {"n_threads": 1, "n_threads_batch": 1}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Seven layers, trained on 32768 tokens."""
    folder = tmp_path_factory.mktemp("deep")
    first = api.llama_model_load_from_file(
        engine.tiny_gguf(folder, type=GgmlType.Q8_0), api.llama_model_params(devices=[])
    )
    tensors = core_model(first).tensors
    more = {
        name.replace("blk.0", f"blk.{at}"): t for name, t in tensors.items() if "blk.0" in name for at in range(2, 7)
    }
    keys = {"llama.block_count": 7, "llama.context_length": 32768}
    return engine.rewrite(folder / "llama-Q8_0.gguf", folder / "deep.gguf", keys, more)


@pytest.fixture(autouse=True)
def no_collections():
    """A device's memory must come back without one."""
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def cards(monkeypatch):
    return install(monkeypatch, FakeDevice("A"), FakeDevice("B", 3 << 30), FakeDevice("C", is_gpu=False))


def layers(model):
    """A letter for each layer and for the output, by where its weights are."""
    tensors = core_model(model).tensors
    names = [f"blk.{at}.attn_q.weight" for at in range(api.llama_model_n_layer(model))] + ["output_norm.weight"]
    return "".join(site(tensors[name]) for name in names)


def site(tensor):
    return tensor.buffer.device.name if hasattr(tensor.buffer, "device") else "-"


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, "AABBBBBB"),
        ({"n_gpu_layers": 0}, "--------"),
        ({"devices": []}, "--------"),
        ({"devices": ["none"], "n_gpu_layers": 99}, "--------"),
        ({"devices": ["c"], "n_gpu_layers": 1}, "-------C"),
        ({"devices": "B,A", "n_gpu_layers": 4}, "----BBBA"),
        ({"tensor_split": [5, 3], "n_gpu_layers": -2}, "AAAAABBB"),
        ({"tensor_split": np.array([0, 1.0])}, "BBBBBBBB"),
        ({"tensor_split": [1] + [0] * 15, "n_gpu_layers": 7}, "-AAAAAAA"),
        ({"tensor_split": [0] * 16}, "AABBBBBB"),
        ({"split_mode": api.LLAMA_SPLIT_MODE_NONE, "main_gpu": 1}, "BBBBBBBB"),
        ({"split_mode": api.LLAMA_SPLIT_MODE_NONE, "main_gpu": -1}, "--------"),
        ({"split_mode": api.LLAMA_SPLIT_MODE_ROW}, "AABBBBBB"),
        ({"tensor_buft_overrides": [Override(r"blk\.3\.", "CPU"), Override(r"blk\.[34]\.", "C")]}, "AAB-CBBB"),
        ({"n_gpu_layers": 0, "tensor_buft_overrides": [Override(r"1\.attn_q", "A")]}, "-A------"),
    ],
)
def test_layers_go_where_llama_cpp_puts_them(deep, cards, params, expected):
    model = engine.load(deep, **params)
    assert layers(model) == expected
    expected = engine.decode_all(engine.context(engine.load(deep, devices=[]), **SIZES), TOKENS[:5])
    np.testing.assert_array_equal(engine.decode_all(engine.context(model, **SIZES), TOKENS[:5]), expected)


@pytest.mark.parametrize(
    ("params", "fault"),
    [
        ({"devices": ["D"]}, "no device D"),
        ({"devices": ["A", "a"]}, "twice"),
        ({"devices": ["A", "none"]}, "none"),
        ({"devices": [3]}, "expected a device"),
        ({"devices": 3}, "must be a list"),
        ({"main_gpu": 2}, "main_gpu is 2"),
        ({"split_mode": 9}, "split_mode"),
        ({"tensor_split": [1, -1]}, "from 0 up"),
        ({"tensor_split": [1, float("nan")]}, "from 0 up"),
        ({"tensor_split": [0, 0, 1]}, "no share"),
        ({"tensor_buft_overrides": [Override("(", "CPU")]}, "no regular expression"),
        ({"tensor_buft_overrides": [Override("x", "D")]}, "no device D"),
        ({"tensor_buft_overrides": [("x", "CPU")]}, "llama_model_tensor_buft_override"),
    ],
)
def test_bad_values_are_refused(deep, cards, params, fault):
    with pytest.raises(ArgumentError, match=fault):
        engine.load(deep, **params)


def test_a_card_that_fails_its_self_test_keeps_its_index(deep, monkeypatch):
    install(monkeypatch, *map(FakeDevice, "ABC"))[0].fault = lambda: "it computes attention wrongly"
    on_one = {"split_mode": api.LLAMA_SPLIT_MODE_NONE}
    choices = {}, on_one, on_one | {"main_gpu": 1}, on_one | {"main_gpu": 2}, {"tensor_split": [0, 1, 0]}
    assert [set(layers(engine.load(deep, **params))) for params in choices] == list(map(set, ["BC", *"BBCB"]))
    with pytest.raises(ComputeError, match=r"A \(the card A\) is refused"):
        engine.load(deep, tensor_split=[1, 1, 0])


def test_a_card_that_can_be_opened_only_during_the_load_is_tested_too(deep, monkeypatch):
    [card] = install(monkeypatch, FakeDevice("A"))
    card.fault = lambda: "it computes attention wrongly" if card.loaded else None
    with pytest.raises(ComputeError, match="is refused"):
        engine.load(deep)


def test_the_system_and_the_log_say_what_is_where(deep, cards, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "pyllama")
    engine.load(deep, n_gpu_layers=4)
    assert re.search(
        r"4/8 layers: CPU has the embeddings, layers 0 to 3; A has layer 4 .*; B has layers 5 to 6, the output",
        caplog.text,
    )
    assert api.llama_supports_gpu_offload()
    assert api.llama_print_system_info().endswith("| A : the card A | B : the card B |")
    install(monkeypatch)
    assert not api.llama_supports_gpu_offload()
    assert layers(engine.load(deep, n_gpu_layers=99)) == "--------"
    assert "there is no GPU" in caplog.text


@pytest.mark.parametrize(
    ("params", "table", "loads"),
    [({"devices": "A"}, "A", (1, 0)), ({"devices": "A", "n_gpu_layers": 2}, "-", (1, 0)), ({}, "A", (1, 1))],
)
def test_tied_embeddings_are_loaded_once_on_each_device_that_needs_them(tmp_path, cards, params, table, loads):
    model = engine.load(engine.tiny_gguf(tmp_path, "llama-tied-biased"), **params)
    for count in (1, 2):
        engine.decode_all(engine.context(model, **SIZES), TOKENS[:count])
    assert site(core_model(model).tensors["token_embd.weight"]) == table
    assert tuple(card.loaded["token_embd.weight"] for card in cards[:2]) == loads


@pytest.mark.parametrize(("offload_kqv", "expected"), [(True, "----ABB"), (False, "-------")])
def test_each_cache_lies_with_its_layer(deep, cards, offload_kqv, expected):
    cache = core_context(engine.context(engine.load(deep, n_gpu_layers=4), offload_kqv=offload_kqv)).cache
    assert ["".join(site(part.tensor) for part in parts) for parts in (cache.keys, cache.values)] == [expected] * 2


@pytest.mark.parametrize("kind", ["Windowed", "Hybrid"])
@pytest.mark.parametrize("type", [GgmlType.F16, GgmlType.BF16])
def test_memory_calls_and_saved_state_do_not_depend_on_placement(tiny_path, monkeypatch, kind, type):
    def opened(*fakes):
        install(monkeypatch, *fakes)
        return engine.context(forgetful.load(tiny_path, kind), n_seq_max=2, type_k=type, **SIZES)

    def story(first, second):
        engine.decode_all(first, TOKENS[:90])
        api.llama_memory_seq_cp(memory := api.llama_get_memory(first), 0, 1, -1, -1)
        engine.decode_all(first, TOKENS[:3], 1)
        api.llama_memory_seq_add(memory, 0, -1, -1, 5)
        api.llama_state_set_data(second, api.llama_state_get_data(first))
        api.llama_memory_clear(memory, True)
        assert not any(part.tensor.numpy().any() for part in core_context(first).cache.keys)
        return [engine.decode_all(second, TOKENS[:4], sequence) for sequence in (0, 1)]

    expected = story(opened(), opened())
    np.testing.assert_array_equal(story(opened(FakeDevice("A"), FakeDevice("B")), opened()), expected)
    np.testing.assert_array_equal(story(opened(), opened(FakeDevice())), expected)


@pytest.mark.parametrize("count", [-2, 3])
def test_freeing_gives_a_device_all_its_memory_back(deep, count):
    device = FakeDevice()
    ctx = engine.context(model := engine.load(deep, devices=[device], n_gpu_layers=count), **SIZES)
    engine.decode_all(ctx, TOKENS[:3])
    api.llama_free(ctx)
    api.llama_model_free(model)
    llm = Llama(deep, devices=[device], n_gpu_layers=count, draft_model=deep)
    llm("ab", max_tokens=3)
    llm.close()
    assert device.used == 0


def test_a_saved_model_does_not_depend_on_placement(deep, cards, tmp_path):
    for name, count in (("a", 0), ("b", 5)):
        api.llama_model_save_to_file(engine.load(deep, n_gpu_layers=count), tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize(("count", "runs"), [(-2, 1), (2, 1)])
def test_adapters_and_importance_sums_lie_with_their_layers(tmp_path, count, runs):
    path, device = engine.tiny_gguf(tmp_path, "llama-tied-biased"), FakeDevice()
    lora = tiny_adapters.lora_gguf(tmp_path, path, "tied-ends")

    def results(**params):
        ctx = engine.context(model := engine.load(path, **params), **SIZES)
        api.llama_set_adapters_lora(ctx, [api.llama_adapter_lora_init(model, lora)], [0.5])
        api.llama_set_adapter_cvec(ctx, tiny_adapters.directions(1), 64, 1, 1)
        sums = core_context(ctx).sum_activations(bool)
        return engine.decode_all(ctx, TOKENS[:9]), {name: taken.sums.tolist() for name, taken in sums.take().items()}

    (logits, sums), expected = results(devices=[device], n_gpu_layers=count), results(devices=[])
    np.testing.assert_array_equal(logits, expected[0])
    assert (sums, device.counts["runs"]) == (expected[1], runs)


def test_the_class_takes_minus_one_for_all(deep, cards):
    assert layers(Llama(deep).model) == "--------"
    llm = Llama(deep, n_gpu_layers=-1, tensor_split=[1, 1], offload_kqv=False)
    assert layers(llm.model) == "AAAABBBB"
    assert {site(part.tensor) for part in core_context(llm.ctx).cache.keys} == {"-"}
    with pytest.raises(OutOfMemoryError):
        Llama(deep, n_gpu_layers=-1, devices=[FakeDevice(total=100_000)])


def fill(model, params):
    """The whole context, with every logit."""
    ctx = api.llama_init_from_model(model, params)
    engine.decode_all(ctx, (TOKENS * 4)[: params.n_ctx])


def suggested(error):
    return int(re.search(r"-ngl (\d+) would fit", str(error.value))[1])


def test_auto_takes_more_layers_as_memory_grows_and_never_too_many(deep):
    params, counts = api.llama_context_params(n_ctx=256, n_ubatch=32, **SIZES), []
    for total in range(50_000, 1_200_000, 50_000):
        model = model_handle(
            open_model(deep, api.llama_model_params(devices=[FakeDevice(total=total)]), budget_of(params))
        )
        fill(model, params)
        counts.append(core_model(model).placement.n_offloaded)
    assert counts == sorted(counts)
    assert set(counts) >= {0, 3, 4, 5, 6, 8}


@pytest.mark.parametrize(("total", "cause"), [(250_000, "weights do not"), (500_000, "cache"), (660_000, "batch")])
def test_a_shortage_names_a_count_that_fits(deep, total, cause):
    device, params = FakeDevice(total=total), api.llama_context_params(n_ctx=256, n_ubatch=64, **SIZES)

    def attempt(count):
        fill(
            model_handle(
                open_model(deep, api.llama_model_params(devices=[device], n_gpu_layers=count), budget_of(params))
            ),
            params,
        )

    with pytest.raises(OutOfMemoryError, match=f"Fake0 is out of memory: .*{cause}.* MiB") as error:
        attempt(99)
    count = suggested(error)
    del error
    assert device.used == 0
    assert count > 0 or cause == "weights do not"
    attempt(count)


def test_a_failed_load_or_context_gives_back_what_it_took_while_the_error_is_held(deep):
    device = FakeDevice(total=1 << 20)

    def crowd(share, _):
        device.total = min(device.total, device.used + 50_000)

    for callback, kind in ((lambda share, _: share < 0.5, LlamaError), (crowd, OutOfMemoryError)):
        with pytest.raises(kind) as error:
            engine.load(deep, devices=[device], n_gpu_layers=99, progress_callback=callback)
        assert (device.used, error.value.__traceback__ is None) == (0, False)
    device.total = 1 << 20
    model = engine.load(deep, devices=[device], n_gpu_layers=99)
    weights = device.used
    with pytest.raises(OutOfMemoryError, match="context of 4096") as error:
        engine.context(model, n_ctx=4096)
    assert device.used == weights


def test_a_context_goes_on_after_a_batch_that_found_no_room(deep):
    device = FakeDevice()
    ctx = engine.context(engine.load(deep, devices=[device]), **SIZES)
    engine.decode_all(ctx, TOKENS[:2])
    device.total = device.used
    with pytest.raises(OutOfMemoryError, match="batch"):
        engine.decode_all(ctx, TOKENS[2:90])
    expected = engine.decode_all(engine.context(engine.load(deep, devices=[]), **SIZES), TOKENS[:4])
    np.testing.assert_array_equal(engine.decode_all(ctx, TOKENS[2:4]), expected[2:])


def test_a_cache_that_cannot_grow_stays_as_it_was(deep):
    device, params = (
        FakeDevice(),
        api.llama_context_params(n_ctx=256, n_ubatch=64, embeddings=True, pooling_type=0, **SIZES),
    )

    def opened(count):
        return api.llama_init_from_model(engine.load(deep, devices=[device], n_gpu_layers=count), params)

    def encoded(count):
        assert api.llama_encode(ctx, api.llama_batch_get_one(TOKENS[:count])) == 0
        return api.llama_get_embeddings(ctx)

    ctx = opened(99)
    before = encoded(64)
    device.total = (used := device.used) + 50_000
    with pytest.raises(OutOfMemoryError, match="the cache found no room") as error:
        encoded(140)
    assert device.used == used
    np.testing.assert_array_equal(encoded(64), before)
    count = suggested(error)
    del error
    ctx = None
    ctx = opened(count)
    np.testing.assert_array_equal(encoded(140)[:64], before)


@pytest.mark.parametrize(("mebibytes", "least", "most"), [(64, 32768, 32768), (16, 12000, 18000), (1, 4096, 4096)])
def test_the_training_context_shrinks_to_fit(deep, mebibytes, least, most):
    """A cell of seven layers takes 896 bytes."""
    model = engine.load(deep, devices=[FakeDevice(total=mebibytes << 20)], n_gpu_layers=99)
    size = default_n_ctx(core_model(model), budget_of(api.llama_context_params()), Neighbours())
    assert least <= size <= most
    if mebibytes > 1:
        assert api.llama_n_ctx(engine.context(model, n_ctx=0)) == size
        engine.decode_all(engine.context(model, n_ctx=size, **SIZES), (TOKENS * 4)[:512])


@pytest.mark.parametrize("full_at", [0, 1])
def test_a_full_device_leaves_the_layers_to_the_other(tiny_path, full_at):
    cards = [FakeDevice("A"), FakeDevice("B")]
    cards[full_at].used = cards[full_at].total - 1000
    assert set(core_model(engine.load(tiny_path, devices=cards)).placement.layers) == {cards[1 - full_at]}
