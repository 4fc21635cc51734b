"""What the hybrids in tests/support/architectures/linear_attention.py do beyond their recorded logits."""

import json
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import include_api as api
from pyllama.errors import LlamaError, ModelFileError
from pyllama.ggml import GgufFile, constant
from tests.support import architectures, engine
from tests.support.architectures import CASES, EXACT, TOKENS

TABLE = "model.language_model.layers.1.ple.ple_embedding.ngram_embedding"


def qwen_checkpoint(folder, edit=None, **settings):
    architectures.write_checkpoint(folder, "qwen4exp", architectures.recorded("qwen4exp")[0])
    tensors, config = load_file(folder / "model.safetensors"), CASES["qwen4exp"].config
    if edit:
        edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"text_config": config["text_config"] | settings}))
    return folder


def test_given_embeddings_are_hashed_as_the_image_token(tmp_path):
    path, image = architectures.gguf(tmp_path, "qwen4exp"), CASES["qwen4exp"].config["image_token_id"]
    model, row = engine.load(path), GgufFile(path).tensors["token_embd.weight"].numpy()[image]
    expected = engine.decode_all(engine.context(model, **EXACT), [*TOKENS[:5], image, image, *TOKENS[5:9]])

    ctx = engine.context(model, **EXACT)
    engine.decode_all(ctx, TOKENS[:5])
    assert api.llama_decode(ctx, api.llama_batch(2, embd=np.stack([row, row]))) == 0
    np.testing.assert_array_equal(engine.decode_all(ctx, TOKENS[5:9]), expected[7:])


def test_a_table_of_fp8_shards_is_joined_in_order_and_scaled(tmp_path):
    codes = np.random.default_rng(0).standard_normal((264, 16)).astype(ml_dtypes.float8_e4m3fn)

    def edit(tensors):
        tensors |= {f"{TABLE}.shard_{at}.weight": part for at, part in enumerate(np.array_split(codes, 13))}
        tensors[f"{TABLE}.weight_scale"] = np.array([0.25], np.float32)

    path = architectures.converted(qwen_checkpoint(tmp_path / "fp8", edit))
    table = GgufFile(path).tensors["per_layer_token_embd.weight"].numpy()
    np.testing.assert_array_equal(table, codes.astype(np.float32) / 4)


@pytest.mark.parametrize(
    ("edit", "settings", "cause"),
    [
        (lambda tensors: tensors.pop(f"{TABLE}.shard_1.weight"), {}, r"no tensor .*shard_1\.weight"),
        (lambda tensors: tensors.pop(f"{TABLE}.shard_2.weight"), {}, r"ngram_embedding\.weight has shape"),
        (lambda tensors: tensors.update({f"{TABLE}.shard_1.weight": np.ones((9, 3))}), {}, "one type of float"),
        (None, {"ple_layer_ids": [1, 2]}, "ple.layers has 2 layers"),
        (None, {"indexer_compress_ratio": 5}, "must divide"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, edit, settings, cause):
    with pytest.raises(LlamaError, match=cause):
        architectures.converted(qwen_checkpoint(tmp_path / "odd", edit, **settings))


def test_hashes_may_not_pass_the_end_of_the_table(tmp_path):
    path = architectures.gguf(tmp_path, "qwen4exp")
    keys = {"qwen4exp.ple.head_offsets": np.array([0, 53, 112, 190], np.uint64)}
    with pytest.raises(ModelFileError, match="per_layer_token_embd"):
        engine.load(engine.rewrite(path, tmp_path / "damaged.gguf", keys))


@pytest.mark.parametrize(("recipe", "is_applied"), [("F32", False), ("Q8_0", True)])
def test_only_a_rounded_matrix_takes_a_scale_that_llama_cpp_drops(tmp_path, caplog, recipe, is_applied):
    path, logits = architectures.gguf(tmp_path, "kimi-linear", recipe), partial(engine.logits_of, tokens=TOKENS[:8])
    scale = {"blk.0.attn_output.scale": constant(np.array([0.5], np.float32))}
    scaled = engine.rewrite(path, tmp_path / "scaled.gguf", tensors=scale)
    assert (logits(scaled) != logits(path)).any() == is_applied
    assert ("blk.0.attn_output.scale" in caplog.text) != is_applied
