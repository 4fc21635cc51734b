import math

import pytest
from pyllama_tools.flags.parser import Parser
from pyllama_tools.flags.sampling import add_sampling_flags, sampling_options

from pyllama.common.sampling import SamplingOptions
from pyllama.ggml.gguf.metadata import Metadata


def parsed(words, advice=()):
    parser = Parser("test", "")
    add_sampling_flags(parser.add_argument_group("sampling"))
    return sampling_options(parser.parse(words), Metadata(dict(advice)))


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("", {}),
        ("-s 5 --temperature 0 --ignore-eos -bs", {"seed": 5, "temp": 0, "ignore_eos": True}),
        ("--typical-p 0.5 --top-nsigma 2 --dynatemp-exp 3", {"typ_p": 0.5, "top_n_sigma": 2, "dynatemp_exponent": 3}),
        ("--mirostat 2 --mirostat-lr 0.5 --mirostat-ent 3", {"mirostat": 2, "mirostat_eta": 0.5, "mirostat_tau": 3}),
        ("--samplers temp;typical-p;", {"samplers": ["temperature", "typ_p"]}),
        ("--samplers xtc --sampling-seq ika", {"samplers": ["infill", "top_k", "adaptive_p"]}),
        ("-l 5+1.5 -l 7-inf --logit-bias 5-.25", {"logit_bias": {5: 1.25, 7: -math.inf}}),
        (r"--dry-sequence-breaker \n --dry-sequence-breaker --", {"dry_sequence_breakers": ("\n", "--")}),
        ("--dry-sequence-breaker a --dry-sequence-breaker none", {"dry_sequence_breakers": ()}),
    ],
)
def test_flags_set_their_options(words, options, caplog):
    assert parsed(words.split()) == SamplingOptions(**options)
    assert not caplog.text


def test_flags_outrank_advice_even_when_they_give_the_default():
    advice = {"general.sampling.temp": 0.5, "general.sampling.top_k": 7}
    assert parsed(["--temp", "0.8"], advice) == SamplingOptions(top_k=7)


@pytest.mark.parametrize(
    "words",
    ["--temp nan", "--top-k x", "--mirostat 3", "--dry-base 0.5", "--samplers best", "--sampler-seq kz"]
    + [f"--logit-bias {bias}" for bias in ("5", "5+", "5+inf", "-5+1", "5+nan")],
)
def test_a_bad_value_is_refused_in_one_line_that_names_the_flag(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        parsed(words.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert words.split()[0] in line


@pytest.mark.parametrize(
    "words",
    ["--adaptive-target 0.5", "--top-k 5 --mirostat 1", "--mirostat-lr 1", "--dry-sequence-breaker a --sampler-seq k"],
)
def test_a_flag_whose_sampler_is_left_out_gets_a_warning(words, caplog):
    parsed(words.split())
    assert [message.split(" has no effect")[0] for message in caplog.messages] == words.split()[:1]
