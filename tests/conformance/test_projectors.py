"""The small models that see, beside transformers, llama.cpp and its converter. Run with -s to see the figures."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.mtmd import LlamaCppVision
from pyllama.ggml import GgufFile, constant
from tests.conformance import oracles
from tests.conformance.record_projectors import transformers_embeddings
from tests.support import engine, projectors
from tests.support.projectors import CASES

IN_LLAMA_CPP = {name: case for name, case in CASES.items() if not case.llama_cpp_lacks}


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.own_shapes])
def test_embeddings_are_transformers_for_images_of_other_shapes(tmp_path, name):
    vision = projectors.load(*projectors.files(tmp_path, name))
    folder = projectors.write_checkpoint(tmp_path / "plain", name, projectors.recorded(name)[0], for_transformers=True)
    for size in (CASES[name].size[::-1], (57, 57), (200, 33), (21, 30)):
        image = projectors.image(*size)
        error = engine.relative_error(
            projectors.embeddings(vision, image), transformers_embeddings(name, folder, image)
        )
        print(f"\n{name} {size}: {error:.2g} from transformers")
        assert error < 1e-3


def _without_what_llama_cpp_mistakes(projector):
    """Of LLaVA and MobileVLM: it puts the class token last, and does not join tiles into rows."""
    file = GgufFile(projector)
    if not file.metadata.flag("clip.has_llava_projector", False):
        return projector
    table = file.tensors["v.position_embd.weight"].numpy()["v.class_embd" in file.tensors :]
    keys = {"clip.use_gelu": True, "clip.vision.mm_patch_merge_type": "flat"}
    tensors = {"v.class_embd": None, "v.position_embd.weight": constant(table)}
    return engine.rewrite(projector, projector.with_name("mmproj-plainer.gguf"), keys, tensors)


@pytest.mark.parametrize("name", IN_LLAMA_CPP)
@pytest.mark.parametrize("recipe", ["F32", "Q8_0"])
def test_llama_cpp_runs_our_files(tmp_path, name, recipe):
    (model, projector), image = projectors.files(tmp_path, name, recipe), projectors.image(*CASES[name].plain_size)
    LlamaCppVision(model, projector)
    if reason := CASES[name].unlike_llama_cpp:
        pytest.skip(f"llama.cpp loads it, but {reason}")
    files = model, _without_what_llama_cpp_mistakes(projector)
    theirs = LlamaCppVision(*files).embeddings(np.asarray(image))
    if "clip.vision.image_grid_pinpoints" in GgufFile(projector).metadata:  # it has the whole after the two tiles
        theirs = np.roll(theirs, len(theirs) // 3, axis=0)
    if name == "llama4":  # it has a tile's tokens column after column
        theirs = theirs.reshape(4, 4, -1).swapaxes(0, 1).reshape(theirs.shape)
    ours = np.delete(projectors.embeddings(projectors.load(*files), image), CASES[name].marks, axis=0)
    error = engine.relative_error(ours, theirs)
    print(f"\n{name} {recipe}: {error:.2g} from llama.cpp")
    assert error < (2e-3 if recipe == "F32" else 3e-2)


def test_llama_cpp_differs_on_llava_by_the_place_of_the_class_token(tmp_path):
    """With the positions moved to where it has the tokens, its rows are those of the next patches."""
    (model, projector), image = projectors.files(tmp_path, "llava"), projectors.image(32, 32)
    table = np.roll(GgufFile(projector).tensors["v.position_embd.weight"].numpy(), -1, axis=0)
    moved = engine.rewrite(projector, tmp_path / "moved.gguf", tensors={"v.position_embd.weight": constant(table)})
    ours = projectors.embeddings(projectors.load(model, projector), image)
    as_it_is, mended = (LlamaCppVision(model, path).embeddings(np.asarray(image)) for path in (projector, moved))
    assert engine.relative_error(mended[:-1], ours[1:]) < 2e-3 < 0.1 < engine.relative_error(as_it_is, ours)


def test_a_layer_of_gemma_4_may_scale_its_output(tmp_path):
    """transformers' encoder has no such scale."""
    (model, projector), image = projectors.files(tmp_path, "gemma4"), projectors.image(*CASES["gemma4"].plain_size)
    scale = {"v.blk.0.out_scale.weight": constant(np.float32([0.5]))}
    scaled = engine.rewrite(projector, tmp_path / "scaled.gguf", tensors=scale)
    theirs = LlamaCppVision(model, scaled).embeddings(np.asarray(image))
    ours, plain = (projectors.embeddings(projectors.load(model, path), image) for path in (scaled, projector))
    assert engine.relative_error(ours, theirs) < 2e-3 < 0.1 < engine.relative_error(plain, theirs)


# That converter expects transformers 4, where the encoder is one level further down.
_OLDER_CONVERTER = """
import runpy, sys, torch, transformers
read = transformers.CLIPVisionModel.from_pretrained
transformers.CLIPVisionModel.from_pretrained = lambda folder: torch.nn.ModuleDict({"vision_model": read(folder)})
runpy.run_path(sys.argv.pop(1))
"""


@pytest.mark.parametrize("name", ["llava-padded", "llava-next-authors", "yi-vl", "mobilevlm", "mobilevlm2"])
def test_files_of_the_older_converter_give_transformers_embeddings(tmp_path, name):
    (model, ours), case, source = projectors.files(tmp_path, name), CASES[name], oracles.llama_cpp_source()
    tensors, tower = load_file(tmp_path / name / "model.safetensors"), tmp_path / name / "vit"
    save_file({key.split("tower.")[-1]: tensors[key] for key in tensors if "tower" in key}, tower / "model.safetensors")
    torch.save({key: tensors[key] for key in tensors if re.search("mm_proj|newline", key)}, tower / "llava.projector")
    config = json.loads((tmp_path / name / "config.json").read_text())
    joining = {key: config[key] for key in ("image_grid_pinpoints", "mm_patch_merge_type") if key in config}
    (tower / "config.json").write_text(json.dumps(case.config["vision_config"] | joining | {"projection_dim": 768}))
    command = [
        sys.executable,
        "-c",
        _OLDER_CONVERTER,
        source / "tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py",
    ]
    command += ["-m", tower, "--clip-model-is-vision", "--llava-projector", tower / "llava.projector"]
    command += ["--projector-type", GgufFile(ours).metadata["clip.projector_type"]]
    for key, values in projectors.COLOURS.items():
        command += [f"--{key.replace('_', '-')}", *map(str, values)]
    subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(source / "gguf-py")}, check=True, stdout=subprocess.DEVNULL
    )
    theirs = tower / "mmproj-model-f16.gguf"
    assert GgufFile(theirs).tensors.keys() == GgufFile(ours).tensors.keys()
    found = projectors.embeddings(projectors.load(model, theirs), projectors.image(*case.size))
    print(f"\n{name}: {(error := engine.relative_error(found, projectors.recorded(name)[1])):.2g} from transformers")
    assert error < 2e-3


@pytest.mark.parametrize(
    "name", [name for name, case in IN_LLAMA_CPP.items() if not (case.converter_fails or case.own_keys)]
)
def test_both_converters_write_the_same_projector(tmp_path, name):
    model, ours = projectors.files(tmp_path, name)
    if "[IMG_BREAK]" in CASES[name].tokens:  # it drops the language model's tensors before it looks for this embedding
        tensors = load_file(path := tmp_path / name / "model.safetensors")
        save_file({key.removeprefix("language_model."): values.clone() for key, values in tensors.items()}, path)
    theirs = oracles.llama_cpp_convert(tmp_path / name, tmp_path / "mmproj-theirs.gguf", "f32", "--mmproj")
    own, other = GgufFile(ours), GgufFile(theirs)

    def compared(names):
        unlike = [r"general\.", *CASES[name].unlike_converter]
        return {one for one in names if not any(re.match(pattern, one) for pattern in unlike)}

    assert compared(own.tensors) == compared(other.tensors)
    for tensor in compared(own.tensors):
        np.testing.assert_array_equal(own.tensors[tensor].numpy(), other.tensors[tensor].numpy(), tensor)
    for key in compared(other.metadata):
        assert np.array_equal(own.metadata[key], other.metadata[key]), key
    image = projectors.image(*CASES[name].plain_size)
    if bounds := {key: value for key, value in own.metadata.items() if key.endswith("_pixels")}:  # which it leaves out
        theirs = engine.rewrite(theirs, tmp_path / "bounded.gguf", bounds)
    found = (projectors.embeddings(projectors.load(model, path), image) for path in (ours, theirs))
    assert engine.relative_error(*found) < 1e-3
