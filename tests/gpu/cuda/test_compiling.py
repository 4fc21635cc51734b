"""NVRTC needs no GPU."""

import pytest

from pyllama.backends.cuda import compiler
from pyllama.backends.gpu.source import source_of
from pyllama.errors import ComputeError
from tests.gpu.units import OUTSIDE_GRAPHS, steps_of, uncalled
from tests.support.op_cases import CASES


def test_the_op_cases_call_every_kernel():
    assert not uncalled([step for build in CASES.values() for step in steps_of(build)])


@pytest.mark.parametrize("name", CASES)
def test_kernels_compile_for_turing_ampere_and_hopper(name):
    for unit in {*OUTSIDE_GRAPHS, *(step.unit for step in steps_of(CASES[name]))}:
        for architecture in (75, 80, 90):
            assert compiler.machine_code(source_of(unit, compiler.DIALECT), architecture).startswith(b"\x7fELF")


def test_machine_code_is_kept_and_a_damaged_file_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path))
    compiled, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *arguments: compiled.append(1) or real(*arguments))
    source = source_of(OUTSIDE_GRAPHS[0], compiler.DIALECT)
    code = compiler.machine_code(source, 80)
    assert (compiler.machine_code(source, 80), len(compiled)) == (code, 1)
    [path] = (tmp_path / "cuda").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert (compiler.machine_code(source, 80), len(compiled)) == (code, 2)


def test_a_failure_gives_the_compilers_words():
    with pytest.raises(ComputeError, match=r'sm_80.*"nonsense" is undefined'):
        compiler.machine_code("nonsense x;", 80)
