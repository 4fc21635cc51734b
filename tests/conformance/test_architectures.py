"""Each small model beside transformers, llama.cpp and llama.cpp's converter. Run with -s to see the errors."""

import re
from functools import cache

import numpy as np
import pytest

from pyllama.ggml import GgufFile
from tests.conformance.converter import ConverterError, llama_cpp_converter
from tests.conformance.record_architectures import checkpoint_shapes, llama_cpp_logits, transformers_logits
from tests.support import architectures, engine
from tests.support.architectures import CASES, CHECKPOINTS, EXACT, TOKENS

every_case = pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.llama_cpp_aborts])
convertible = pytest.mark.parametrize("name", [name for name, case in CHECKPOINTS.items() if not case.converter_fails])


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    """A case's checkpoint, its file and its logits."""
    folder = tmp_path_factory.mktemp("architectures")

    @cache
    def get(name):
        if name in CHECKPOINTS:
            path = architectures.converted(architectures.write_checkpoint(folder / name, name, checkpoint_shapes(name)))
        else:
            path = architectures.gguf(folder, name)
        return folder / name, path, engine.logits_of(path, TOKENS, **EXACT)

    return get


@pytest.fixture(scope="module")
def their_file(ours):
    """What llama.cpp's converter writes."""
    with llama_cpp_converter() as convert:
        yield lambda name, **options: convert(*ours(name)[:2], **options)


@pytest.mark.parametrize("name", [name for name, case in CHECKPOINTS.items() if not case.shapes])
def test_logits_match_transformers(ours, name):
    checkpoint, _, logits = ours(name)
    error = engine.relative_error(logits, transformers_logits(name, checkpoint))
    print(f"\n{name}: {error:.1e} from transformers")
    assert error < 1e-4


def test_groups_of_128_tokens_match_transformers(ours):
    checkpoint, path, _ = ours("deepseek4")
    logits = engine.logits_of(path, TOKENS * 3, **EXACT | {"n_ctx": 512})
    assert engine.relative_error(logits, transformers_logits("deepseek4", checkpoint, TOKENS * 3)) < 1e-4


@every_case
def test_logits_match_llama_cpp_on_our_file(ours, name):
    _, path, logits = ours(name)
    error = engine.relative_error(logits, llama_cpp_logits(path))
    print(f"\n{name}: {error:.1e} from llama.cpp")
    assert (error < 2e-3) != bool(CASES[name].unlike_llama_cpp)


def _differences(own, theirs):
    """Keys that only we write are not counted, as long as llama.cpp computes the same with them."""
    for key, value in theirs.metadata.items():
        if not key.startswith("general.") and not _same(own.metadata.get(key), value):
            yield key
    for tensor in own.tensors.keys() | theirs.tensors.keys():
        if not _same(*(file.tensors[tensor].numpy() if tensor in file.tensors else None for file in (own, theirs))):
            yield tensor


def _same(one, other):
    one, other = np.asarray(one), np.asarray(other)
    are_floats = "f" == one.dtype.kind == other.dtype.kind
    return one.shape == other.shape and (np.allclose(one, other, 1e-6, 0) if are_floats else (one == other).all())


@pytest.mark.parametrize("name", [name for name, case in CHECKPOINTS.items() if case.converter_fails])
def test_the_converter_fails_where_a_case_says_so(their_file, name):
    with pytest.raises(ConverterError):
        their_file(name)


@convertible
def test_both_converters_write_the_same_keys_and_tensors(ours, their_file, name):
    found, known = (
        sorted(_differences(GgufFile(ours(name)[1]), GgufFile(their_file(name)))),
        CASES[name].unlike_converter,
    )
    assert [one for one in found if not any(re.fullmatch(pattern, one) for pattern in known)] == []
    assert [pattern for pattern in known if not any(re.fullmatch(pattern, one) for one in found)] == []


@convertible
@pytest.mark.parametrize("options", [{}, {"fuse_qkv": True, "fuse_gate_up_exps": True}], ids=["usual", "fused"])
def test_the_converters_file_runs(ours, their_file, name, options):
    """With our logits or, where the file cannot say what the model computes, with llama.cpp's."""
    path, expected = their_file(name, **options), ours(name)[2]
    logits = engine.logits_of(path, TOKENS, **EXACT)
    if CASES[name].llama_cpp_aborts and CASES[name].unlike_converter:
        assert np.isfinite(logits).all()
    elif (CASES[name].unlike_converter or CASES[name].unlike_llama_cpp) and engine.relative_error(
        logits, expected
    ) >= 1e-4:
        assert engine.relative_error(logits, llama_cpp_logits(path)) < 2e-3
    else:
        assert engine.relative_error(logits, expected) < 1e-4
