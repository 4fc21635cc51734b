"""Each sampler against that of llama.cpp build 9222, on the same logits; and the flags against llama-completion's."""

import re

import numpy as np
import pytest

import include_api as api
from pyllama.common.sampling import SamplingOptions
from tests.conformance import libllama, oracles
from tests.support import engine, probes
from tests.support import sampler_cases as cases
from tests.tools.test_sampling_flags import parsed


@pytest.fixture(scope="module")
def vocab_path(smol_path, tmp_path_factory):
    return cases.vocab_file(smol_path, tmp_path_factory.mktemp("vocab"))


@pytest.fixture(scope="module")
def vocab(vocab_path):
    return engine.load_vocab(vocab_path)


@pytest.fixture(scope="module", params=["made up", "from a model"])
def rounds(request, vocab, smol):
    if request.param == "made up":
        return [each for seed in range(3) for each in cases.rounds(vocab, seed)]
    tokens = api.llama_tokenize(vocab, probes.PROSE, False, False)[:60]
    logits = engine.decode_all(engine.context(smol), tokens)
    ids = np.arange(logits.shape[1], dtype=np.int32)
    return [cases.Round([token], ids, row) for token, row in zip(tokens, logits, strict=True)]


def assert_alike(steps, vocab, path, rounds):
    expected = libllama.ask(libllama.play, steps, path, rounds)
    for ours, theirs in zip(cases.play(cases.chain_of(steps, vocab), rounds), expected, strict=True):
        assert (len(ours.ids), ours.token) == (len(theirs.ids), theirs.token)
        ours, theirs = ours.possible(), theirs.possible()
        np.testing.assert_array_equal(ours.ids, theirs.ids)
        np.testing.assert_allclose(ours.logits, theirs.logits, rtol=1e-5, atol=1e-5)  # exp and log round differently
        np.testing.assert_allclose(ours.p, theirs.p, atol=1e-5)


@pytest.mark.parametrize("name", cases.CHAINS)
def test_the_same_tokens_are_left_and_drawn(name, vocab, vocab_path, rounds):
    assert_alike(cases.CHAINS[name], vocab, vocab_path, rounds)


@pytest.mark.parametrize("name", [name for name in cases.CHAINS if name.startswith(("dry", "infill"))])
def test_those_that_read_text_agree_on_a_sentencepiece_vocabulary(name):
    path = engine.public_data("vocab/ggml-vocab-llama-spm.gguf")
    vocab = engine.load_vocab(path)
    assert_alike(cases.CHAINS[name], vocab, path, cases.rounds(vocab))


def test_every_flag_is_known_and_has_the_same_default():
    section = oracles.llama_cpp_tool("llama-completion", "--help").stdout.split("- sampling params -")[1]
    entries = re.split(r"\n(?=-)", section.split("\n-----")[0])[1:]
    assert len(entries) > 30
    for entry in (entry for entry in entries if not re.match(r"--grammar|-jf?,", entry)):
        default = re.search(r"\(default:\s+([^,)\s]+)", entry)
        for flag in re.findall(r"-[\w-]+", re.match(r"(-[\w-]+,?\s+)+", entry)[0]):
            if flag in ("-s", "--seed"):
                assert parsed([flag, default[1]]).seed == -1
            elif flag in ("-bs", "--backend-sampling", "--ignore-eos"):
                assert parsed([flag]).ignore_eos == (flag == "--ignore-eos")
            elif default:
                assert parsed([flag, default[1]]) == SamplingOptions(), flag
            else:
                assert parsed([flag, "1+1"]) != SamplingOptions(), flag


@pytest.mark.parametrize(
    "words",
    [
        "--temp 0.7",
        "--mirostat 1",
        "--mirostat 2 -l 5+1",
        "--sampler-seq atikx --xtc-probability 0.5",
        "--samplers temp;nucleus;typical-p;top-k;min-p;top-n-sigma --typical 0.9 --top-nsigma 2",
        "--dry-multiplier 1 --repeat-penalty 1.1 --ignore-eos",
    ],
)
def test_flags_make_the_same_chain(words, smol_path, vocab):
    done = oracles.llama_cpp_tool("llama-completion", "-m", smol_path, *f"-no-cnv -p a -n 1 -t 1 {words}".split())
    listed = re.search(r"sampler chain: logits -> (.*)", done.stderr)[1].split()[::2]
    chain = parsed(words.split()).chain(vocab._target)
    assert [sampler.name for sampler in chain.samplers] == [name for name in listed if not name.startswith("?")]
