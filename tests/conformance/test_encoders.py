"""T5 and Nomic BERT beside transformers, llama.cpp and llama.cpp's converter. Run with -s to see the errors."""

import os

import llama_cpp
import numpy as np
import pytest
import torch
from transformers.models.t5.modeling_t5 import T5Attention

from pyllama.core.positions.alibi import relative_position_buckets
from pyllama.ggml import GgmlType, GgufFile
from tests.conformance import oracles, record_encoders
from tests.conformance.converter import llama_cpp_converter
from tests.support import commands, engine, tiny
from tests.support import encoder_models as models
from tests.support.encoder_models import CONFIGS, DECODERS, SOURCE, TARGET

# Those with usual settings, and the scale that llama.cpp leaves out of their logits.
IN_LLAMA_CPP = {"t5": 64**-0.5, "flan-t5": 1, "t5encoder": 1, "nomic-bert": 1}


def llama_cpp_outputs(path, decodes):
    model = llama_cpp.llama_model_load_from_file(os.fsencode(path), llama_cpp.llama_model_default_params())
    params = llama_cpp.llama_context_default_params()
    params.n_threads = params.n_threads_batch = 1
    params.type_k = params.type_v = GgmlType.F32
    params.embeddings, params.pooling_type, params.flash_attn_type = True, 0, 0
    ctx = llama_cpp.llama_init_from_model(model, params)

    def run(function, tokens, get, width):
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert function(ctx, llama_cpp.llama_batch_get_one(array, len(tokens))) == 0
        return np.array([get(ctx, at)[:width] for at in range(len(tokens))])

    found = {"states": run(llama_cpp.llama_encode, SOURCE, llama_cpp.llama_get_embeddings_ith, 64)}
    if decodes:
        found["logits"] = run(llama_cpp.llama_decode, TARGET, llama_cpp.llama_get_logits_ith, tiny.N_VOCAB)
    llama_cpp.llama_free(ctx)
    llama_cpp.llama_model_free(model)
    return found


def worst_error(found, expected):
    assert found.keys() == expected.keys()
    return max(engine.relative_error(found[kind], expected[kind]) for kind in found)


@pytest.mark.parametrize("name", CONFIGS)
def test_outputs_match_transformers(tmp_path, name):
    error = worst_error(models.outputs(models.gguf(tmp_path, name)), record_encoders.outputs(tmp_path / "own", name))
    print(f"\n{name}: {error:.1e} from transformers")
    assert error < 1e-4


@pytest.mark.parametrize("name", IN_LLAMA_CPP)
def test_outputs_match_llama_cpp_on_our_file(tmp_path, name):
    path = models.gguf(tmp_path, name)
    expected = llama_cpp_outputs(path, name in DECODERS)
    if name in DECODERS:
        expected["logits"] *= IN_LLAMA_CPP[name]
    error = worst_error(models.outputs(path), expected)
    print(f"\n{name}: {error:.1e} from llama.cpp")
    assert error < 2e-3


def test_the_converters_files_have_our_keys_and_tensors_and_give_the_same_bits(tmp_path):
    with llama_cpp_converter() as convert:
        for name in IN_LLAMA_CPP:
            # For nomic-bert the converter needs both spellings of the keys, or it takes transformers' default sizes.
            both = CONFIGS[name] | models.NOMIC_IN_TRANSFORMERS if name == "nomic-bert" else None
            own = models.gguf(tmp_path, name, config=both)
            theirs = convert(tmp_path / name, own)
            ours, other = GgufFile(own), GgufFile(theirs)
            keys = {
                key: value for key, value in other.metadata.items() if key.startswith(f"{name.removeprefix('flan-')}.")
            }
            assert {key: ours.metadata.get(key) for key in keys} == keys
            assert ours.tensors.keys() == other.tensors.keys() - {"dec.blk.0.cross_attn_rel_b.weight"}
            assert worst_error(models.outputs(theirs), models.outputs(own)) == 0


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("n_buckets", "reach"), [(32, 128), (32, 256), (64, 256), (8, 20)])
def test_buckets_are_those_of_transformers(n_buckets, reach, causal):
    expected = T5Attention._relative_position_bucket(torch.arange(-reach, reach + 1), not causal, n_buckets, reach)
    assert relative_position_buckets(n_buckets, reach, causal).tolist() == expected.tolist()


def test_a_mixture_gives_t5s_tensors_llama_cpps_types(from_hub, tmp_path):
    source, target = from_hub(models.FLAN), tmp_path / "flan.gguf"
    commands.output("llama-quantize", source, target, "Q4_K_M")
    expected, _ = oracles.llama_cpp_types(["--dry-run", source, "Q4_K_M"])
    assert {name: tensor.type.name for name, tensor in GgufFile(target).tensors.items()} == expected


def test_llama_cli_translates_as_transformers_does_also_from_the_converters_file(tmp_path):
    theirs = oracles.llama_cpp_convert(oracles.checkpoint_folder(models.FLAN), tmp_path / "flan.gguf", "f16")
    for prompt, expected in zip(models.PROMPTS, record_encoders.translations(), strict=True):
        assert commands.output("llama-cli", "-hf", models.FLAN, "-p", prompt).strip() == expected
        assert commands.output("llama-cli", "-m", theirs, "--temp", 0, "-p", prompt).strip() == expected
