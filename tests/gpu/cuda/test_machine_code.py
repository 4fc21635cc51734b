"""What the hot kernels assemble to, for an A100, an H100 and an RTX 5090."""

from functools import partial

import pytest

from pyllama.backends.cuda.renderer import CudaRenderer, features_of
from pyllama.backends.gpu.language.kernel import trace
from pyllama.backends.gpu.language.routine import Storage
from pyllama.ggml.extent import EXACT_ROWS
from tests.gpu.cuda.hot_kernels import HOT_MODELS, hot_kernels
from tests.gpu.cuda.sass import PREFETCHES, disassembled
from tests.gpu.units import steps_of
from tests.support import scan_cases

ARCHITECTURES = (80, 90, 120)
MATRIX_INSTRUCTIONS = {"F32": None, "F16": "HMMA.16816.F32", "BF16": "HMMA.16816.F32.BF16"}


def with_code(kernels, architecture):
    return [*zip(kernels, disassembled([kernel.routine for kernel in kernels], architecture), strict=True)]


def matrices_of(kernel):
    buffers = [one for one in kernel.routine.parameters if isinstance(one, Storage)]
    return [one for one in buffers if one.name.endswith(("of_matrix", "of_second"))]


def check_matrix_instructions(kernel, code):
    """Integer ones for any quantized type. There are none for F32, which only routers have."""
    expected = {MATRIX_INSTRUCTIONS.get(product["type"].name, "IMMA") for product in kernel.products} - {None}
    found = {one.opcode if one.name == "HMMA" else one.name for one in code.instructions if "MMA" in one.name}
    assert expected <= found, kernel


def check_weight_loads(kernel, accesses):
    """Only scales come in less than 16 bytes, and those are at most an eighth of a block."""
    assert matrices_of(kernel), kernel
    loads = [
        one for one in accesses if one.instruction.name.startswith("LDG") and one.buffers <= {*matrices_of(kernel)}
    ]
    for matrix in matrices_of(kernel):
        sizes = [load.nbytes for load, buffers, _ in loads if matrix in buffers]
        assert 16 * sizes.count(16) >= 7 / 8 * sum(sizes) > 0, (kernel, matrix.name, sizes)


def check_wait(kernel, code, accesses):
    """Only what never changes is read before it. A short pass asks for its weights then, unless they are routed."""
    assert code.count("PREEXIT"), kernel  # griddepcontrol.launch_dependents
    early = [access for access in accesses if access.is_before_wait]
    for access in (one for one in early if one.instruction.name not in PREFETCHES):
        assert access.buffers, (kernel, access)
        assert all(buffer.is_constant for buffer in access.buffers), (kernel, access)
    if min(kernel.tokens) <= EXACT_ROWS and not any(product["experts"] for product in kernel.products):
        assert set(matrices_of(kernel)) <= {buffer for access in early for buffer in access.buffers}, kernel


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("label", HOT_MODELS)
def test_hot_kernels_use_tensor_cores_load_weights_widely_and_early_and_do_not_spill(label, architecture):
    """One test, since compiling is nearly all of its time."""
    features = features_of(architecture)
    pairs = with_code(hot_kernels(HOT_MODELS[label], features), architecture)
    assert not [kernel for kernel, code in pairs if code.count("STL", "LDL")]
    for tokens in (32, 64, 512):
        assert {"matmul", "attend_flash"} <= {kernel.unit.name for kernel, _ in pairs if tokens in kernel.tokens}
    for kernel, code in pairs:
        accesses = code.accesses()
        if kernel.unit.name == "attend_flash":
            assert code.count(MATRIX_INSTRUCTIONS["F16"]), kernel
        if kernel.unit.name == "matmul":
            check_matrix_instructions(kernel, code)
        if kernel.unit.name.startswith(("matmul", "matvec")):
            check_weight_loads(kernel, accesses)
        if architecture >= 90:
            check_wait(kernel, code, accesses)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_bf16_tiles_use_tensor_cores(architecture):
    kernels = hot_kernels(HOT_MODELS["1B F16"]._replace(recipe="BF16"), features_of(architecture), [512])
    pairs = with_code([kernel for kernel in kernels if kernel.unit.name == "matmul"], architecture)
    assert {product["type"].name for kernel, _ in pairs for product in kernel.products} == {"BF16"}
    for kernel, code in pairs:
        check_matrix_instructions(kernel, code)
        check_weight_loads(kernel, code.accesses())
        assert not code.count("STL", "LDL"), kernel


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("griddepcontrol.launch_dependents;", "griddepcontrol.launch_dependents; griddepcontrol.wait;"),
        ("griddepcontrol.wait;", ""),
    ],
    ids=["a wait before the weights", "no wait"],
)
def test_a_misplaced_wait_is_seen(monkeypatch, old, new):
    kernels = hot_kernels(HOT_MODELS["1B F16"], features_of(90), [1])
    kernel = next(one for one in kernels if len(one.products) == 1)
    source = CudaRenderer.source
    monkeypatch.setattr(CudaRenderer, "source", lambda self: source(self).replace(old, new))
    [(_, code)] = with_code([kernel], 90)
    with pytest.raises(AssertionError):
        check_wait(kernel, code, code.accesses())


def test_a_scan_keeps_a_state_of_rwkvs_size_in_registers():
    features = features_of(90)
    steps = steps_of(partial(scan_cases.wkv_scan, width=64, erases=True), features)
    [routine] = [trace(unit, features) for unit in {step.unit for step in steps} if unit.name == "wkv_scan"]
    assert not disassembled([routine], 90)[0].count("STL", "LDL")
