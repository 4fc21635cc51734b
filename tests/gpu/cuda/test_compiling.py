"""NVRTC needs no GPU."""

from functools import cache

import pytest

from pyllama.backends.cuda import compiler
from pyllama.backends.cuda.renderer import CudaRenderer, features_of
from pyllama.backends.gpu.language.kernel import trace
from pyllama.errors import ComputeError
from tests.gpu.units import steps_of, uncalled
from tests.support.op_cases import CASES

SOURCE = 'extern "C" __global__ void axpy(float *x) { x[0] = x[1] * x[2] + x[3]; }'


@cache
def case_steps(features):
    return [step for build in CASES.values() for step in steps_of(build, features)]


def test_the_op_cases_call_every_kernel():
    assert not uncalled(case_steps(features_of(90)))


def traits(options, owner):
    """Each option of a kernel that could bring other instructions with it."""
    for name, value in options:
        if type(value) is tuple:
            yield from traits(value, owner)
        elif name in ("element", "tile"):
            yield owner, getattr(value, "element", value)
        elif name == "type":
            yield value


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
def test_every_kernel_and_every_weight_format_assembles(architecture):
    """Each once. The emulation has NVRTC check the source of every variant that it runs."""
    features, covered = features_of(architecture), set()
    for unit in dict.fromkeys(step.unit for step in case_steps(features)):
        own = {one for part in unit.parts for one in (part.function, *traits(part.options, part.function))}
        if own - covered:
            covered |= own
            source = CudaRenderer(trace(unit, features)).source()
            assert compiler.machine_code(source, architecture).startswith(b"\x7fELF")


def test_machine_code_is_kept_and_a_damaged_file_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path))
    compiled, real = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *arguments: compiled.append(1) or real(*arguments))
    code = compiler.machine_code(SOURCE, 80)
    assert (compiler.machine_code(SOURCE, 80), len(compiled)) == (code, 1)
    [path] = (tmp_path / "cuda").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert (compiler.machine_code(SOURCE, 80), len(compiled)) == (code, 2)


def test_machine_code_that_was_made_with_other_options_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setenv("PYLLAMA_CACHE", str(tmp_path))
    unfused = compiler.machine_code(SOURCE, 80)
    monkeypatch.setattr(compiler, "_OPTIONS", ("--fmad=true", "--no-cache"))
    assert compiler.machine_code(SOURCE, 80) != unfused


def test_a_failure_gives_the_compilers_words():
    with pytest.raises(ComputeError, match=r'sm_80.*"nonsense" is undefined'):
        compiler.machine_code("nonsense x;", 80)
