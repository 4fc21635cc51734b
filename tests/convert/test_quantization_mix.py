import pytest
from pyllama_tools.quantize import main

from pyllama.convert.quantize.quantization_mix import fitted
from pyllama.convert.quantize.recipes import parse_recipe
from pyllama.ggml import GgmlType
from tests.support import probes, skeletons


@pytest.mark.parametrize("name", skeletons.SKELETONS)
def test_each_tensor_gets_the_type_that_llama_cpp_gives_it(name, tmp_path, capsys):
    runs = skeletons.dry_runs(tmp_path, name)
    for (label, arguments), expected in zip(runs.items(), probes.recorded("quantization_mixes")[name], strict=True):
        assert main(arguments) == 0
        out, err = capsys.readouterr()
        types = {line.split()[0]: line.split()[-3] for line in out.splitlines() if "->" in line}
        assert probes.digest((types, "needs an importance matrix" in err)) == expected, label


@pytest.mark.parametrize(("given", "name"), [("q4_k_m", "Q4_K_M"), ("15", "Q4_K_M"), ("Q3_k", "Q3_K_M"), (0, "F32")])
def test_a_type_is_known_by_name_alias_or_number(given, name):
    assert parse_recipe(given).name == name


@pytest.mark.parametrize(
    ("type", "columns", "expected"), [("Q1_0", 576, "Q4_0"), ("Q4_K", 40, "F16"), ("Q8_0", 40, "F16")]
)
def test_fallbacks_that_the_recorded_models_do_not_reach(type, columns, expected):
    assert fitted(GgmlType[type], columns).name == expected
