import re

import numpy as np
import pytest

from pyllama.core.vision.chunk import ImageChunk
from pyllama.errors import ArgumentError, LlamaError, ModelFileError, UnsupportedError
from pyllama.ggml import GgufFile
from pyllama.models.vision import all_projectors
from tests.support import engine, projectors
from tests.support.fake_device import FakeDevice
from tests.support.projectors import CASES, embeddings, image, load

every_case = pytest.mark.parametrize("name", CASES)


def test_every_projector_has_a_case(tmp_path):
    covered = {GgufFile(projectors.files(tmp_path, name)[1]).metadata["clip.projector_type"] for name in CASES}
    assert covered == {kind.name for kind in all_projectors()}


@every_case
@pytest.mark.parametrize("recipe", ["F32", "Q8_0"])
def test_embeddings_are_the_recorded_ones(tmp_path, name, recipe):
    found = embeddings(load(*projectors.files(tmp_path, name, recipe)), image(*CASES[name].size))
    assert engine.relative_error(found, projectors.recorded(name)[1]) < (CASES[name].limit if recipe == "F32" else 5e-2)


@every_case
def test_a_device_gives_the_same(tmp_path, name):
    files, drawn, device = projectors.files(tmp_path, name), image(*CASES[name].size), FakeDevice("A")
    on_device = load(*files, devices=[device])
    free = device.memory().free
    np.testing.assert_array_equal(embeddings(on_device, drawn), embeddings(load(*files), drawn))
    assert device.memory().free < free


@every_case
def test_thin_and_tiny_images_are_encoded(tmp_path, name):
    vision = load(*projectors.files(tmp_path, name))
    for size in ((1, 1), (1, 3000), (3000, 1), (2, 5), (700, 3)):
        chunks = [part for part in vision.parts(image(*size)) if isinstance(part, ImageChunk)]
        assert chunks
        assert [vision.encode(one).shape for one in chunks] == [
            (one.n_tokens, vision.projector.n_out) for one in chunks
        ]


@every_case
def test_a_damaged_key_is_refused_or_harmless(tmp_path, name):
    model, projector = projectors.files(tmp_path, name)
    counts = [
        key for key, value in GgufFile(projector).metadata.items() if type(value) is int and key.startswith("clip.")
    ]
    for key in counts:
        for value in (0, 7, 2**31 - 1, "text"):
            damaged = engine.rewrite(projector, tmp_path / "damaged.gguf", {key: value})
            try:
                vision = load(model, damaged)
            except LlamaError as error:
                message = str(error)
                assert message.startswith(str(damaged))
            else:
                assert len(embeddings(vision, image(40, 30))), (key, value)
    unread = engine.rewrite(projector, tmp_path / "unread.gguf", {"clip.vision.unknown_count": 7})
    np.testing.assert_array_equal(*(embeddings(load(model, path), image(40, 30)) for path in (projector, unread)))


def test_older_files_have_the_feed_forward_matrices_under_each_others_names(tmp_path):
    model, projector = projectors.files(tmp_path, "idefics3")
    tensors = GgufFile(projector).tensors
    other = {name: re.sub("up|down", lambda m: {"up": "down", "down": "up"}[m[0]], name) for name in tensors}
    older = engine.rewrite(projector, tmp_path / "older.gguf", tensors={n: tensors[other[n]] for n in tensors})
    np.testing.assert_array_equal(*(embeddings(load(model, path), image(9, 9)) for path in (projector, older)))


def test_the_wrong_file_is_named_for_what_it_is(tmp_path):
    model, projector = projectors.files(tmp_path, "idefics3")
    with pytest.raises(ModelFileError, match="not a vision projector"):
        load(model, model)
    with pytest.raises(ModelFileError, match="a vision projector, not a model"):
        load(projector, projector)
    with pytest.raises(ArgumentError, match="embeddings of width 64, and this model takes 32"):
        load(engine.tiny_gguf(tmp_path, sizes={"hidden_size": 32}), projector)
    with pytest.raises(UnsupportedError, match=r"'cogvlm' is not supported; those that are: .*idefics3"):
        load(model, engine.rewrite(projector, tmp_path / "other.gguf", {"clip.projector_type": "cogvlm"}))
