"""The small models that see, beside transformers, llama.cpp and its converter. Run with -s to see the figures."""

import re

import numpy as np
import pytest

from benchmarks.mtmd import LlamaCppVision
from pyllama.ggml import GgufFile
from tests.conformance import oracles
from tests.conformance.record_projectors import transformers_embeddings
from tests.support import engine, projectors
from tests.support.projectors import CASES

every_case = pytest.mark.parametrize("name", CASES)


@every_case
def test_embeddings_are_transformers_for_pictures_of_other_shapes(tmp_path, name):
    vision = projectors.load(*projectors.files(tmp_path, name))
    for size in (CASES[name].size[::-1], (57, 57), (200, 33)):
        image = projectors.picture(*size)
        error = engine.relative_error(
            projectors.embeddings(vision, image), transformers_embeddings(name, tmp_path / name, image)
        )
        print(f"\n{name} {size}: {error:.2g} from transformers")
        assert error < 1e-3


@every_case
@pytest.mark.parametrize("recipe", ["F32", "Q8_0"])
def test_llama_cpp_runs_our_files(tmp_path, name, recipe):
    files, image = projectors.files(tmp_path, name, recipe), projectors.picture(*CASES[name].plain_size)
    theirs = LlamaCppVision(*files).embeddings(np.asarray(image))
    error = engine.relative_error(projectors.embeddings(projectors.load(*files), image), theirs)
    print(f"\n{name} {recipe}: {error:.2g} from llama.cpp")
    assert error < (2e-3 if recipe == "F32" else 3e-2)


@every_case
def test_both_converters_write_the_same_projector(tmp_path, name):
    model, ours = projectors.files(tmp_path, name)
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
    image = projectors.picture(*CASES[name].plain_size)
    found = (projectors.embeddings(projectors.load(model, path), image) for path in (ours, theirs))
    assert engine.relative_error(*found) < 1e-3
