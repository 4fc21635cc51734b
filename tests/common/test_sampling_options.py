import math
from dataclasses import replace

import numpy as np
import pytest

import include_api as api
from pyllama.common.sampling import SamplingOptions
from pyllama.ggml.gguf.metadata import Metadata
from tests.support import probes
from tests.support import sampler_cases as cases


@pytest.fixture(scope="module")
def handle(smol):
    return api.llama_model_get_vocab(smol)


@pytest.fixture(scope="module")
def vocab(handle):
    return handle._target


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "top-k top-p min-p temp-ext dist"),
        ({"temp": 1, "top_k": 0, "top_p": 1, "min_p": 0}, "dist"),
        ({"temp": 0, "top_n_sigma": 1}, "greedy"),
        ({"temp": 0, "typ_p": 0.5, "ignore_eos": True}, "logit-bias top-k typical greedy"),
        ({"temp": 0, "dynatemp_range": 1, "samplers": ["temp"]}, "temp-ext dist"),
        ({"temp": 0, "samplers": ["top-k"]}, "top-k dist"),
        ({"samplers": ["adaptive-p", "Nucleus", "infill", "topk"]}, "top-p infill top-k adaptive-p"),
        ({"mirostat": 1, "penalty_repeat": 2}, "temp mirostat"),
        ({"mirostat": 2, "logit_bias": {5: 1}}, "logit-bias temp mirostat-v2"),
    ],
)
def test_the_chain_has_only_samplers_that_do_something(options, names, vocab):
    assert [sampler.name for sampler in SamplingOptions(**options).chain(vocab).samplers] == names.split()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("typical-min-keep", {"samplers": ["top_k", "typ_p"], "top_k": 200, "typ_p": 0.01, "min_keep": 7}),
        ("mirostat", {"mirostat": 1, "temp": 1}),
        ("mirostat-v2", {"mirostat": 2, "temp": 1}),
        ("adaptive-p", {"samplers": ["min_p", "adaptive_p"], "min_p": 0.02, "adaptive_target": 0.3}),
        (
            "all",
            {"penalty_repeat": 1.1, "penalty_freq": 0.1, "penalty_present": 0.1, "dry_multiplier": 0.8}
            | {"top_n_sigma": 3, "top_p": 0.98, "min_p": 0.01, "xtc_probability": 0.5, "dynatemp_range": 0.3},
        ),
    ],
)
def test_options_reach_their_samplers(name, options, handle, vocab):
    chain = api.llama_sampler(SamplingOptions(cases.SEED, **options).chain(vocab))
    answer, expected = cases.summary(cases.play(chain, cases.rounds(handle))), probes.recorded("sampler_rounds")[name]
    assert (answer["left"], answer["tokens"]) == (expected["left"], expected["tokens"])


def test_ignore_eos_outweighs_a_bias(vocab):
    options, logits = SamplingOptions(temp=0, logit_bias={vocab.eos: 9, 77: 5}), np.zeros(len(vocab), np.float32)
    assert options.chain(vocab).sample(logits) == vocab.eos
    assert replace(options, ignore_eos=True).chain(vocab).sample(logits) == 77


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temp", math.nan), ("temp", "hot"), ("top_k", 1.5), ("top_p", -0.1), ("min_p", 2), ("seed", None)),
        *(("penalty_last_n", -2), ("penalty_repeat", 0), ("dry_base", 0.5), ("dry_penalty_last_n", -2)),
        *(("xtc_probability", 1.5), ("adaptive_decay", 1), ("mirostat", 3), ("samplers", ["best"])),
        *(("samplers", "top_k"), ("dry_sequence_breakers", [""]), ("logit_bias", [5]), ("logit_bias", {"5": 1})),
        *(("logit_bias", {5: math.inf}), ("logit_bias", {5: math.nan}), ("logit_bias", {49152: 1})),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value, vocab):
    with pytest.raises(api.ArgumentError, match=name):
        SamplingOptions(**{name: value}).chain(vocab)


def test_every_key_of_advice_is_taken():
    values = ["top-k;temp", 7, 0.5, 0.25, 0.75, 0.125, 1.5, 9, 1.25, 2, 3.0, 0.375]
    keys = [api.llama_model_meta_key_str(index) for index in range(len(values))]
    advised = {key.split(".")[-1]: value for key, value in zip(keys[1:], values[1:], strict=True)}
    options = SamplingOptions(seed=3).with_advice(Metadata(dict(zip(keys, values, strict=True))))
    assert options == SamplingOptions(seed=3, samplers=["top_k", "temperature"], **advised)


def test_unusable_advice_is_passed_over_with_a_warning(caplog):
    advice = {"general.sampling.sequence": "best", "general.sampling.mirostat": 9, "general.sampling.top_k": 3}
    assert SamplingOptions().with_advice(Metadata(advice)) == SamplingOptions(top_k=3)
    assert ["sampling.mirostat" in caplog.text, "sampling.sequence" in caplog.text] == [True, True]
