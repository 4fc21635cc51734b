"""The kernels under WebGPU's default limits, with no optional feature, and under smaller bindings."""

import pytest

from pyllama.api.model import core_model
from pyllama.backends.gpu.backend import GpuDevice
from pyllama.backends.gpu.language.kernel import trace
from pyllama.errors import OutOfMemoryError
from pyllama.ggml import GgmlType, ops
from pyllama.ggml.ops import expert_ops
from tests.gpu import small_cases
from tests.gpu.running import check_case
from tests.gpu.units import PLAIN, steps_of
from tests.gpu.webgpu.plain import plain_device, plain_driver
from tests.support import engine, op_cases, tiny

MORE_CASES = ("get_rows-IQ2_S", "store_cells-20", "store_cells-Q8_0-96", "attention-wide", "routing", "norms")
CASES = small_cases.CASES | {name: op_cases.CASES[name] for name in MORE_CASES}


@pytest.mark.parametrize("name", CASES)
def test_the_default_limits_suffice(device, name):
    check_case(plain_device(device), CASES[name])


@pytest.mark.parametrize("type", op_cases.QUANTS, ids=lambda type: type.name)
def test_a_few_normed_tokens_fit_the_default_shared_memory(type):
    def build(c):
        x = ops.rms_norm(c.floats(2, 4096), c.vector(4096), 1e-5)
        gate, up = (ops.matmul(x, c.matrix(type, 16, 4096)) for _ in range(2))
        return [ops.activate(gate, "silu", up)]

    [step] = steps_of(build)
    assert trace(step.unit, PLAIN).shared_bytes <= PLAIN.shared_bytes


@pytest.mark.parametrize("name", ["attention-F16", "top_candidates", "mixture-softmax"])
def test_kernels_in_the_form_that_direct3d_compiles_give_the_same(device, name):
    driver = plain_driver(device)
    driver.features = driver.features._replace(checks_barriers=True)
    check_case(GpuDevice(driver), CASES[name])


@pytest.fixture(scope="module")
def narrow(device):
    """Its bindings hold 128 KiB, where a real adapter's hold at least 128 MiB."""
    return GpuDevice(plain_driver(device, maxStorageBufferBindingSize=128 << 10))


@pytest.mark.parametrize("type", [GgmlType.F16, GgmlType.Q8_0], ids=lambda type: type.name)
def test_weights_and_results_larger_than_a_binding_are_taken_in_parts(narrow, type):
    def build(c):
        matrix, stack = c.matrix(type, 2100, 128), c.matrix(type, 256, 128, count=9)
        products = [ops.matmul(c.activations(tokens, 128), matrix) for tokens in (1, 40)]
        experts = expert_ops.expert_matmul(c.activations(3, 128), stack, c.indices([0, 4, 8], 9))
        return [*products, experts, ops.get_rows(matrix, c.indices([2099, 0, 1000], 2100))]

    check_case(narrow, build)


def test_a_model_is_divided_between_two_devices(device, tmp_path, monkeypatch):
    path, both = engine.tiny_gguf(tmp_path, type=GgmlType.F32), [device, plain_device(device)]
    for one in both:
        monkeypatch.setattr(one, "fault", lambda: None)
    own, cpu = engine.load(path, devices=both, tensor_split=[1, 2]), engine.load(path, devices=[])
    assert core_model(own).placement.devices == both
    logits = (engine.decode_all(engine.context(model), tiny.TOKENS[:40]) for model in (own, cpu))
    assert engine.relative_error(*logits) < 2e-3


def test_a_cache_larger_than_a_binding_is_refused_and_a_smaller_one_works(narrow, tmp_path, monkeypatch):
    monkeypatch.setattr(narrow, "fault", lambda: None)  # to save compiling its kernels
    path = engine.tiny_gguf(tmp_path, type=GgmlType.F32)
    model = engine.load(path, devices=[narrow], n_gpu_layers=99)
    with pytest.raises(OutOfMemoryError, match=f"a context of 8192 has .* in one layer, and {narrow.name} can reach"):
        engine.context(model, n_ctx=8192)
    own, cpu = (engine.context(one, n_ctx=256) for one in (model, engine.load(path, devices=[])))
    assert engine.relative_error(*(engine.decode_all(ctx, tiny.TOKENS[:40]) for ctx in (own, cpu))) < 2e-3
