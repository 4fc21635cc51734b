"""What is particular to one family of projectors: published files' habits, limits, and refusals."""

import json
import re
from functools import cache

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from pyllama.convert.hf.converter import architecture_keys
from pyllama.convert.hf.projector import projector_source
from pyllama.convert.json_files import read_config
from pyllama.core.vision.projector import HfConfigs, TokenLimits
from pyllama.core.vision.scaling import tile_grid
from pyllama.errors import LlamaError, ModelFileError
from pyllama.ggml import GgmlType, GgufFile, constant
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.models.vision import find_projector
from pyllama.models.vision.llava import Llava
from pyllama.models.vision.phi4 import patch_grid
from tests.support import engine, projectors
from tests.support.projectors import CASES, embeddings, image, load, phi


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return cache(lambda name: projectors.files(tmp_path_factory.mktemp(name), name))


def error_from_recorded(name, model, projector):
    found = embeddings(load(model, projector), image(*CASES[name].size))
    return engine.relative_error(found, projectors.recorded(name)[1])


def as_older(projector, target, keys=(), more=()):
    """As llama.cpp's older converters wrote: F16 tables too, and the feed-forward matrices under each other's names."""
    tensors = GgufFile(projector).tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    older = {
        ".".join(other.get(word, word) for word in name.split(".")): constant(
            tensor.numpy().astype(np.float16 if len(tensor.shape) > 1 else np.float32)
        )
        for name, tensor in tensors.items()
    }
    absent = ["feature_layer", "has_class_embedding", "image_aspect_ratio", "mm_projector_type", "mm_patch_merge_type"]
    keys = {f"clip.vision.{key}": None for key in absent} | {"clip.vision.projection_dim": 768} | dict(keys)
    return engine.rewrite(projector, target, keys, older | dict(more))


@pytest.mark.parametrize("name", ["llava-padded", "llava-next-authors", "yi-vl", "mobilevlm", "mobilevlm2", "gemma3"])
def test_older_files_give_the_recorded_embeddings(tmp_path, files, name):
    model, projector = files(name)
    keys = {"clip.projector_type": None} if name == "llava-padded" else {}  # the first of all had none
    assert error_from_recorded(name, model, as_older(projector, tmp_path / "older.gguf", keys)) < 2e-3


def test_an_older_siglip_file_names_the_wrong_activation(tmp_path, files):
    model, projector = files("llava-next-layers")
    older = engine.rewrite(projector, tmp_path / "older.gguf", {"clip.use_gelu": False})
    assert error_from_recorded("llava-next-layers", model, older) < 1e-3


def test_a_file_with_a_final_norm_has_a_layer_for_llama_cpp_to_drop(tmp_path, files):
    model, projector = files("llava-padded")
    norm = {f"v.post_ln.{end}": constant(np.full(64, 0.5, np.float32)) for end in ("weight", "bias")}
    exact = engine.rewrite(projector, tmp_path / "exact.gguf", tensors=norm)
    keys = {"clip.vision.feature_layer": None, "clip.vision.block_count": 3}
    padded = engine.rewrite(exact, tmp_path / "padded.gguf", keys, {"v.blk.2.ln1.weight": constant(np.zeros(10))})
    np.testing.assert_array_equal(*(embeddings(load(model, path), image(9, 9)) for path in (exact, padded)))
    assert error_from_recorded("llava-padded", model, exact) > 0.1


@pytest.mark.parametrize(
    ("recipe", "narrow", "limit"), [("F16", "F16", 2e-3), ("BF16", "BF16", 2e-2), ("Q8_0", "F16", 3e-2)]
)
def test_gemma_runs_in_each_published_type(tmp_path, recipe, narrow, limit):
    model, projector = projectors.files(tmp_path, "gemma3", recipe)
    tensors = GgufFile(projector).tensors
    assert [tensors[f"v.blk.0.ffn_{way}.weight"].type for way in ("up", "down")] == [GgmlType[recipe], GgmlType[narrow]]
    halved = {"mm.input_projection.weight": constant(tensors["mm.input_projection.weight"].numpy().astype(np.float16))}
    published = engine.rewrite(projector, tmp_path / "published.gguf", tensors=halved)
    assert error_from_recorded("gemma3", model, published) < limit


def test_internvl_files_need_none_of_the_newer_keys(tmp_path, files):
    model, projector = files("internvl-large")
    keys = {f"clip.vision.{key}": None for key in ("use_rms_norm", "preproc_min_tiles", "preproc_max_tiles")}
    older = load(model, engine.rewrite(projector, tmp_path / "older.gguf", keys))
    np.testing.assert_array_equal(*(embeddings(one, image(32, 32)) for one in (older, load(model, projector))))
    assert len(older.parts(image(400, 300))[1].tiles) == 13


@pytest.mark.parametrize(
    ("size", "grid"),  # as transformers' get_optimal_tiled_canvas gives them
    [((448, 448), (1, 1)), ((640, 640), (2, 2)), ((1000, 1000), (3, 3)), ((640, 480), (4, 3)), ((100, 3000), (1, 12))],
)
def test_internvl_takes_more_tiles_for_a_larger_image(size, grid):
    assert tile_grid(*size, 448, 1, 12) == grid


@pytest.mark.parametrize(
    ("name", "most", "count"),
    [
        ("internvl", 80, 48),
        ("internvl", 1, 16),
        ("pixtral", 60, 54),
        ("mistral3", 20, 20),
        ("mistral3", 1, 1),
        ("gemma4", 20, 18),
        ("gemma4-unified", 1, 1),
        ("llama4", 50, 48),
        ("llama4", 1, 16),
        ("lfm2", 10, 8),
        ("phi4", 20, 18),
        ("minicpmv46", 20, 18),
        ("resampler", 24, 24),
        ("phi3v", 60, 57),
        ("phi4mm", 60, 57),
    ],
)
def test_an_image_keeps_within_a_limit_or_is_as_small_as_it_can_be(files, name, most, count):
    parts = load(*files(name)).projector.parts(image(200, 100), TokenLimits(max_tokens=most))
    assert sum(part.n_tokens for part in parts if not isinstance(part, str)) == count


@pytest.mark.parametrize("name", ["llava", "llava-padded", "llava-next"])
def test_a_very_long_image_is_never_made_square_at_its_own_size(files, name):
    for size in ((400_000, 1), (1, 400_000)):
        assert len(embeddings(load(*files(name)), Image.new("RGB", size, "red"))) >= 64


def test_the_same_tiles_in_another_arrangement_are_another_chunk(files):
    _, chunk = load(*files("llava-next")).parts(image(64, 32))
    assert type(chunk)(chunk.tiles, chunk.grid, across=1).digest != chunk.digest


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llava-next", "image_grid_pinpoints", np.array([32, 64, 32], np.int32)),
        ("llava-next", "image_grid_pinpoints", np.array([32, 48], np.int32)),
        ("llava-next", "image_grid_pinpoints", np.array([8192, 8192], np.int32)),
        ("llava-next", "mm_patch_merge_type", "spatial"),
        ("minicpmv46", "image_size", 4096),
        ("lfm2", "preproc_tile_size", 4096),
        ("llava", "feature_layer", np.array([3], np.int32)),
        ("llava", "feature_layer", np.array([1.5], np.float32)),
    ],
)
def test_a_bad_key_is_named(tmp_path, files, name, key, value):
    model, projector = files(name)
    with pytest.raises(LlamaError, match=key):
        load(model, engine.rewrite(projector, tmp_path / "bad.gguf", {f"clip.vision.{key}": value}))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("llava", "vision_feature_layer", [-1, -2]),
        ("llava", "vision_feature_layer", 9),
        ("llava", "vision_feature_select_strategy", "full"),
        ("llava-next", "image_grid_pinpoints", [[32, 64], [32]]),
        ("llava-padded", "mm_projector_type", "linear"),
        ("llava-padded", "mm_vision_tower", "../llava-padded/vit"),
        ("pixtral", "projector_hidden_act", "relu"),
        ("lfm2", "projector_hidden_act", "relu"),
        ("minicpmv46", "merger_times", 2),
        ("gemma3n", "eoi_token_id", 5),
        ("internvl", "select_layer", -4),
        ("internvl", "ps_version", "v1"),
        ("internvl", "force_image_size", 64),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(tmp_path, name, key, value):
    folder = projectors.write_checkpoint(tmp_path / name, name, projectors.recorded(name)[0])
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: value}))
    with pytest.raises(LlamaError, match=key):
        projector_source(folder, name)


def test_pixtral_needs_its_token_for_the_end_of_a_row(tmp_path):
    folder = projectors.write_checkpoint(tmp_path / "pixtral", "pixtral", projectors.recorded("pixtral")[0])
    (folder / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes().replace(b"IMG_BREAK", b"OTHER"))
    with pytest.raises(ModelFileError, match=re.escape("no embedding for the token [IMG_BREAK]")):
        projector_source(folder, "pixtral")


def test_the_usual_clip_is_known_by_its_name():
    whole = {"architectures": ["LlavaLlamaForCausalLM"], "hidden_size": 4096}
    whole["mm_vision_tower"] = "openai/clip-vit-large-patch14-336"
    keys = Llava.keys_from_hf(HfConfigs(Metadata(whole), Metadata({}), Metadata({})))
    names = "image_size", "patch_size", "embedding_length", "block_count"
    assert [keys[f"vision.{name}"] for name in names] == [336, 14, 1024, 23]


@pytest.mark.parametrize(("kind", "expected"), [("llama", [32, 11008, 32, 32]), ("mistral", [32, 14336, 32, 8])])
def test_a_text_config_may_leave_out_the_usual_sizes(tmp_path, kind, expected):
    config = {"architectures": ["LlavaForConditionalGeneration"], "text_config": {"model_type": kind}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    keys = architecture_keys(tmp_path, read_config(tmp_path / "config.json"))
    names = "block_count", "feed_forward_length", "attention.head_count", "attention.head_count_kv"
    assert [keys[f"llama.{name}"] for name in names] == expected


@pytest.mark.parametrize(("width", "is_causal"), [(1536, True), (2560, True), (5376, False)])
def test_gemma_4_files_of_llama_cpp_have_the_authors_budget_and_mask(files, width, is_causal):
    file = GgufFile(files("gemma4")[1])
    ours = ("image_max_pixels", "is_causal", "position_count", "scale_factor", "head_count_kv", "freq_base")
    keys = {key: value for key, value in file.metadata.items() if not key.endswith(ours)}
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    projector = find_projector("gemma4v")(Metadata(keys | {"clip.vision.projection_dim": width}), shapes)
    chunk = projector.parts(image(64, 48), TokenLimits())[1]
    assert (chunk.grid, chunk.causal) == ((14, 19), is_causal)  # as transformers' processor has it for 280 tokens
    assert projector.parts(image(64, 48), TokenLimits(min_tokens=500))[1].n_tokens >= 500


@pytest.mark.parametrize(
    ("size", "most", "grid"),  # as transformers' get_image_size_for_max_num_patches gives them
    [
        ((640, 480), 1200, (30, 40)),
        ((4000, 3000), 3600, (52, 69)),
        ((100, 333), 256, (28, 9)),
        ((3000, 20), 256, (1, 150)),
    ],
)
def test_phi_4_takes_the_largest_scale_that_fits(size, most, grid):
    assert patch_grid(*size, most) == grid


def test_the_first_resamplers_have_other_marks_and_a_layer_that_is_not_counted(tmp_path, files):
    model, projector = files("resampler")
    older = as_older(projector, tmp_path / "older.gguf", {"clip.minicpmv_version": 2, "clip.vision.block_count": 1})
    assert error_from_recorded("resampler", model, older) < 2e-3
    for path, slices in (
        (projector, "<slice>#</slice>\n<slice>#</slice>"),
        (older, "<slice><image>#</image>\n<image>#</image></slice>"),
    ):
        parts = load(model, path).parts(image(32, 64))
        assert "".join(part if isinstance(part, str) else "#" for part in parts) == f"<image>#</image>{slices}"


def test_a_vision_adapter_in_a_folder_of_its_own_is_merged_too(tmp_path, files):
    folder = projectors.write_checkpoint(
        tmp_path / "own", "phi4mm", projectors.recorded("phi4mm")[0], for_transformers=True
    )
    parted, adapter = phi.with_adapters(load_file(folder / "model.safetensors")), folder / "vision-lora"
    adapter.mkdir()
    factors = {name.replace(".vision.", "."): parted[name] for name in parted if ".vision." in name}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 10}))
    save_file(
        {name.replace(".base_layer", ""): parted[name] for name in parted if ".lora_" not in name},
        folder / "model.safetensors",
    )
    for own, authors in zip(map(GgufFile, projectors.converted(folder)), map(GgufFile, files("phi4mm")), strict=True):
        assert own.tensors.keys() == authors.tensors.keys()
        for name, tensor in own.tensors.items():
            np.testing.assert_array_equal(tensor.numpy(), authors.tensors[name].numpy(), name)
    save_file({name: values[:1] for name, values in factors.items()}, adapter / "adapter_model.safetensors")
    with pytest.raises(ModelFileError, match="does not fit its other factor"):
        projectors.converted(folder)


def test_llama_4_files_may_have_a_norm_under_gemmas_name(tmp_path, files):
    model, projector = files("llama4")
    norms = {name: tensor for name, tensor in GgufFile(projector).tensors.items() if ".ln2." in name}
    renamed = dict.fromkeys(norms) | {name.replace("ln2", "attn_post_norm"): tensor for name, tensor in norms.items()}
    assert (
        error_from_recorded("llama4", model, engine.rewrite(projector, tmp_path / "new.gguf", tensors=renamed)) < 1e-3
    )
