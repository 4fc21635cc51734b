import numpy as np
import pytest
from pyllama_tools.quantize import main

from pyllama.convert.quantize.choice import QuantizeOptions, choose_types
from pyllama.convert.quantize.quantization_mix import fitted
from pyllama.convert.quantize.recipes import parse_recipe
from pyllama.convert.source import Entry, SourceModel
from pyllama.ggml import GgmlType, constant
from tests.support import probes, skeletons


@pytest.mark.parametrize("name", skeletons.SKELETONS)
def test_each_tensor_gets_the_type_that_llama_cpp_gives_it(name, tmp_path, capsys):
    runs = skeletons.dry_runs(tmp_path, name)
    for (label, arguments), expected in zip(runs.items(), probes.recorded("quantization_mixes")[name], strict=True):
        assert main(arguments) == 0
        out, err = capsys.readouterr()
        types = {line.split()[0]: line.split()[-3] for line in out.splitlines() if "->" in line}
        assert probes.digest((types, "needs an importance matrix" in err)) == expected, label


def test_q2_0_keeps_more_bits_in_the_embedding_and_the_output(tmp_path, capsys):
    """The types are those that llama.cpp 1.0 chose."""
    model, _ = skeletons.write(tmp_path, "eight-experts")
    assert main(["--dry-run", str(model), "Q2_0"]) == 0
    types = {line.split()[0]: line.split()[-3] for line in capsys.readouterr().out.splitlines() if "->" in line}
    names = ("token_embd", "output", "blk.0.attn_q", "blk.0.attn_v", "blk.0.ffn_down_exps")
    assert [types[f"{name}.weight"] for name in names] == ["Q4_K", "Q6_K", "Q2_0", "Q8_0", "Q2_0"]


@pytest.mark.parametrize(
    ("architecture", "name", "expected"),
    [
        ("llama", "attn_gate", "Q4_K"),
        ("muse-spark", "attn_gate", "Q8_0"),
        ("limite", "attn_gate", "F32"),
        ("glm5-next", "attn_q_b", "Q8_0"),
        ("inkling2", "attn_k_conv", "F32"),
    ],
)
def test_an_architecture_spares_the_matrices_that_llama_cpp_does(architecture, name, expected):
    tensor = constant(np.zeros((2, 256), np.float32), name=f"blk.0.{name}.weight")
    source = SourceModel({"general.architecture": architecture}, [Entry(tensor, tensor.name)], [])
    [choice] = choose_types(source, 1, QuantizeOptions(parse_recipe("Q4_K_M")))
    assert choice.type.name == expected


@pytest.mark.parametrize(("given", "name"), [("q4_k_m", "Q4_K_M"), ("15", "Q4_K_M"), ("Q3_k", "Q3_K_M"), (0, "F32")])
def test_a_type_is_known_by_name_alias_or_number(given, name):
    assert parse_recipe(given).name == name


@pytest.mark.parametrize(
    ("type", "columns", "expected"),
    [("Q1_0", 576, "Q4_0"), ("Q2_0", 96, "Q4_0"), ("Q4_K", 40, "F16"), ("Q8_0", 40, "F16")],
)
def test_fallbacks_that_the_recorded_models_do_not_reach(type, columns, expected):
    assert fitted(GgmlType[type], columns).name == expected
