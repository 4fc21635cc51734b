"""Other systems, as far as Linux can stand in for them."""

import ctypes
import mmap
import os
import platform
import re
import struct
import sys
from functools import partial
from types import SimpleNamespace

import llvmlite.binding as llvm
import numpy as np
import psutil
import pytest

from pyllama import files
from pyllama.backends import code_files
from pyllama.backends.cpu import CpuBackend, backend, code_cache, host, isa, pool, specs
from pyllama.backends.cpu.isa import ISAS, choose_isa, target_machine
from pyllama.backends.cpu.simd.build import optimized_module
from pyllama.ggml import GgmlType, Graph, ReferenceBackend, buffer, index_input, placeholder
from pyllama.ggml.gguf import reader
from pyllama.ggml.ops.attention_ops import store_keys
from tests.support import engine, tiny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="this is the other system")


@pytest.fixture(params=["darwin", "win32"])
def elsewhere(request, monkeypatch, tmp_path):
    """What Python's documentation gives to Linux alone, or to Unix alone, is taken away."""
    for module in (buffer, files, host):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform=request.param))
    for name in ("_CGROUP", "_OWN_CGROUPS", "_MEMORY", "_CPUS"):
        monkeypatch.setattr(host, name, tmp_path / "absent")
    lacking = "MADV_|MAP_|PROT_" if request.param == "win32" else "MADV_HUGEPAGE"
    for module in (buffer, reader):
        kept = {name: value for name, value in vars(mmap).items() if not re.match(lacking, name)}
        monkeypatch.setattr(module, "mmap", SimpleNamespace(**kept))
    monkeypatch.setattr(host, "os", SimpleNamespace(cpu_count=os.cpu_count))
    if request.param == "win32":
        monkeypatch.setitem(sys.modules, "resource", None)
    else:
        monkeypatch.delattr(psutil.Process, "cpu_affinity")


def test_a_model_gives_the_same_logits_without_what_only_linux_has(tiny_path, tiny_model, elsewhere):
    expected = engine.decode_all(engine.context(tiny_model), tiny.TOKENS[:9])
    for use_mmap in (True, False):
        found = engine.decode_all(engine.context(engine.load(tiny_path, use_mmap=use_mmap)), tiny.TOKENS[:9])
        np.testing.assert_array_equal(found, expected)


def test_memory_and_physical_cores_are_known_without_linuxs_files(elsewhere, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=8 << 20, available=3 << 20))
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8 if logical else 4)
    monkeypatch.setattr(host, "_allowed_cpus", lambda: set(range(8)))
    assert (host.memory(), host.usable_threads(), host.default_threads()) == ((3 << 20, 8 << 20), 8, 4)


def test_losing_the_race_for_a_cache_file_that_cannot_be_replaced_is_no_cause_to_warn(tmp_path, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError

    code_files.write_sealed(tmp_path / "a.bin", b"code")
    monkeypatch.setattr(os, "replace", refuse)
    code_files.write_sealed(tmp_path / "a.bin", b"code")
    assert (caplog.text, list(tmp_path.iterdir())) == ("", [tmp_path / "a.bin"])


def build_for(monkeypatch, triple):
    monkeypatch.setattr(isa, "llvm", SimpleNamespace(**vars(llvm) | {"get_process_triple": lambda: triple}))
    monkeypatch.setattr(llvm.targets, "os", SimpleNamespace(name="nt" if "windows" in triple else "posix"))


def undefined_in_mach_o(code):
    at = 32
    while struct.unpack_from("<I", code, at) != (2,):  # LC_SYMTAB
        at += struct.unpack_from("<I", code, at + 4)[0]
    table, count, names = struct.unpack_from("<3I", code, at + 8)
    symbols = struct.iter_unpack("<IB11x", code[table : table + 16 * count])
    return [code[names + name :].split(b"\0")[0] for name, kind in symbols if kind & 0xE == 0]


def test_on_apple_silicon_kernels_need_nothing_from_outside_and_leave_x18_alone(monkeypatch):
    build_for(monkeypatch, "arm64-apple-darwin23.0.0")
    machine = target_machine(ISAS["neon"])
    calling = llvm.parse_assembly("declare void @g()\ndefine void @f() {\ncall void @g()\nret void\n}")
    assert undefined_in_mach_o(machine.emit_object(calling)) == [b"_g"]
    for name, spec in [("runner.lead", None), ("matmul.matmul", specs.Weights(GgmlType.Q4_0, True))]:
        _, module = optimized_module(name, spec, ISAS["neon"], "kernel")
        assert undefined_in_mach_o(machine.emit_object(module.clone())) == []
        assert not re.search(r"\b[xw]18\b", machine.emit_assembly(module))


# Calls in Windows' convention from Linux's, and stands in for the system's functions.
BRIDGE = """
define void @enter(ptr %function, i64 %a, i64 %b, i64 %c) {
  call win64cc void %function(i64 %a, i64 %b, i64 %c)
  ret void
}
define win64cc void @nothing() { ret void }
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
def test_kernels_for_windows_run_in_its_calling_convention_with_its_stack_probe(monkeypatch):
    def stored_keys(on):
        x, cell_ids, cache = placeholder((9, 1, 1024)), index_input((9,), 64), on.zeros((1, 1, 1024, 64), GgmlType.Q8_0)
        feeds = {x: np.random.RandomState(0).standard_normal(x.shape), cell_ids: np.arange(9)}
        on.compile(Graph([], [store_keys(cache, x, cell_ids)])).run(feeds)
        return cache.storage.read()

    bridge = llvm.create_mcjit_compiler(llvm.parse_assembly(BRIDGE), target_machine(choose_isa()))
    bridge.finalize_object()
    bridge.close = lambda: None  # a worker may still be in it
    enter = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(bridge.get_function_address("enter"))
    nothing = ctypes.c_void_p(bridge.get_function_address("nothing"))
    system = SimpleNamespace(
        ntdll={"__chkstk": nothing}, kernel32=SimpleNamespace(SwitchToThread=nothing, Sleep=nothing)
    )
    build_for(monkeypatch, "x86_64-pc-windows-msvc")
    monkeypatch.setattr(ctypes, "windll", system, raising=False)
    for module in (code_cache, pool):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(pool, "_Native", lambda address: partial(enter, address))
    monkeypatch.setattr(backend, "kernel_library", code_cache.KernelLibrary)
    windows = CpuBackend(2)
    loaded, load = [], llvm.ObjectFileRef.from_data
    monkeypatch.setattr(llvm.ObjectFileRef, "from_data", lambda code: loaded.append(code) or load(code))
    assert llvm.address_of_symbol("__chkstk") == nothing.value  # without it, LLVM would end the process
    np.testing.assert_array_equal(stored_keys(windows), stored_keys(ReferenceBackend()))
    assert any(b"__chkstk" in code for code in loaded)
