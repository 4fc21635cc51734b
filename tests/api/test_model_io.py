import io
import logging

import numpy as np
import pytest

import include_api as api
from pyllama.ggml import GgufFile
from pyllama.ggml.gguf import writer
from tests.support import engine, tiny


def logits(model):
    return engine.decode_all(engine.context(model), tiny.TOKENS[:9])


def test_a_repacked_model_is_saved_as_its_file_was(tiny_path, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_PIECE_BYTES", 1000)
    api.llama_model_save_to_file(tiny_model, tmp_path / "saved.gguf")
    saved, original = GgufFile(tmp_path / "saved.gguf"), GgufFile(tiny_path)
    np.testing.assert_equal(dict(saved.typed_keys), dict(original.typed_keys))
    np.testing.assert_equal(*({n: t.storage.read() for n, t in file.tensors.items()} for file in (saved, original)))


def test_a_model_loads_from_the_middle_of_a_stream(tiny_path, tiny_model):
    stream = io.BytesIO(b"header" + tiny_path.read_bytes())
    with pytest.raises(api.ModelFileError, match="not a GGUF file"):
        api.llama_model_load_from_file_ptr(stream, api.llama_model_params())
    stream.seek(6)
    model = api.llama_model_load_from_file_ptr(stream, api.llama_model_params())
    np.testing.assert_array_equal(logits(model), logits(tiny_model))


def test_a_model_is_made_from_keys_and_a_callback(tmp_path):
    path = engine.rewrite(engine.tiny_gguf(tmp_path, "gpt2"), tmp_path / "tied.gguf", tensors={"output.weight": None})
    file = GgufFile(path)

    def fill(tensor, weights):
        tensor.data[...] = weights[tensor.name].numpy()

    model = api.llama_model_init_from_user(dict(file.metadata), fill, file.tensors, api.llama_model_params())
    np.testing.assert_array_equal(logits(model), logits(engine.load(path)))


def test_a_log_callback_takes_the_messages_until_it_is_removed(caplog):
    heard = []
    callback = lambda *message: heard.append(message)  # noqa: E731
    api.llama_log_set(callback, "mine")
    try:
        assert api.llama_log_get() == (callback, "mine")
        api.llama_numa_init(api.GGML_NUMA_STRATEGY_ISOLATE)
    finally:
        api.llama_log_set(None, None)
    logging.getLogger("pyllama.test").warning("later")
    assert heard == [(api.GGML_LOG_LEVEL_INFO, "the NUMA strategy 2 has no effect here\n", "mine")]
    assert (caplog.messages, api.llama_log_get()) == (["later"], (None, None))


def test_attached_samplers_run_as_a_batch_is_decoded(tiny_model):
    configs = [api.llama_sampler_seq_config(1, api.llama_sampler_init_greedy())]
    ctx = engine.context(tiny_model, n_seq_max=3, samplers=configs)
    assert api.llama_set_sampler(ctx, 2, api.llama_sampler_init_top_k(3))
    api.llama_decode(ctx, engine.batch_of((5 + s, 0, [s], True) for s in range(3)))
    order = np.argsort(-api.llama_get_logits(ctx))
    assert [api.llama_get_sampled_token_ith(ctx, i) for i in (0, 1, -2, 2)] == [-1, order[1, 0], order[1, 0], -1]
    assert api.llama_get_sampled_candidates_ith(ctx, 2).tolist() == order[2, :3].tolist()
    assert (api.llama_get_sampled_logits_count_ith(ctx, 2), api.llama_get_sampled_probs_ith(ctx, 2)) == (3, None)
    hot = api.llama_sampler_init_dist(1)
    assert {api.llama_sampler_sample(hot, ctx, 2) for _ in range(200)} == set(order[2, :3])
    assert api.llama_sampler_sample(hot, ctx, 1) == order[1, 0]


def test_the_names_of_sampling_keys():
    assert api.llama_model_meta_key_str(api.LLAMA_MODEL_META_KEY_SAMPLING_TOP_K) == "general.sampling.top_k"
    assert api.llama_model_meta_key_str(99) is None
