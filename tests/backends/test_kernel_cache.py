import importlib
import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import include_api as api
from pyllama.backends.cpu import specs
from pyllama.backends.cpu.code_cache import kernel_library, kernel_sources, object_code
from pyllama.backends.cpu.isa import ISAS, choose_isa, host_isas, target_machine
from pyllama.backends.cpu.simd.build import optimized_module
from pyllama.errors import ArgumentError
from pyllama.ggml import GgmlType
from tests.support import commands, engine

DOUBLE = """
    import sys
    from pyllama.backends.cpu import CpuBackend
    from pyllama.ggml import Graph, placeholder
    x = placeholder((1, 2))
    print(CpuBackend().compile(Graph([x + x])).run({x: [[1, 2]]})[0].tolist(), "numba" in sys.modules)
"""
COMPILED, CACHED = "[[2.0, 4.0]] True", "[[2.0, 4.0]] False"


def double(cache, **variables):
    done = commands.script(DOUBLE, PYLLAMA_CACHE=cache, **variables)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode().strip()


def test_two_first_runs_at_once_leave_a_cache_that_needs_no_numba(tmp_path):
    with ThreadPoolExecutor() as pool:
        assert set(pool.map(double, [tmp_path, tmp_path])) - {CACHED} == {COMPILED}
    assert double(tmp_path) == CACHED
    assert {path.suffix for path in (tmp_path / "kernels").iterdir()} == {".bin"}


def test_cut_flipped_and_swapped_cache_files_are_compiled_again(tmp_path):
    double(tmp_path)
    cut, flipped, swapped = (tmp_path / "kernels").iterdir()
    swapped.write_bytes(cut.read_bytes())
    cut.write_bytes(cut.read_bytes()[:200])
    flipped.write_bytes(flipped.read_bytes()[:-300] + b"\xcc" * 300)
    assert [double(tmp_path), double(tmp_path)] == [COMPILED, CACHED]


@pytest.mark.skipif(len(host_isas()) < 2, reason="this CPU runs only one instruction set")
def test_a_cache_from_another_cpu_is_not_used(tmp_path):
    runs = [double(tmp_path, PYLLAMA_CPU=isa.name) for isa in (host_isas()[0], host_isas()[1], host_isas()[0])]
    assert runs == [COMPILED, COMPILED, CACHED]


def test_it_works_with_no_writable_cache(tmp_path):
    (tmp_path / "file").touch()
    done = commands.script(DOUBLE, PYLLAMA_CACHE=tmp_path / "file" / "cache")
    assert done.stdout.decode().strip() == COMPILED
    assert done.stderr.decode().count("set PYLLAMA_CACHE") == 1


def test_an_instruction_set_that_the_cpu_lacks_is_refused():
    with pytest.raises(ArgumentError, match=r"'sse9'.*portable"):
        choose_isa("sse9")


def test_batch_size_and_context_length_cause_no_compile(tiny_model, monkeypatch):
    ctx = engine.context(tiny_model, n_ctx=6000, n_seq_max=2)
    api.llama_decode(ctx, api.llama_batch_get_one([5]))
    library, used = kernel_library(choose_isa()), set()
    get = library.get
    monkeypatch.setattr(library, "get", lambda *key: used.add(key) or get(*key))
    api.llama_decode(engine.context(tiny_model), api.llama_batch_get_one([5]))
    for_one_token = set(used)
    for count in (2, 5, 13, 2048, 2048, 700, 1):
        assert api.llama_decode(ctx, api.llama_batch_get_one([7] * count)) == 0
    assert used == for_one_token


def undefined_symbols(elf):
    start, size, count = struct.unpack_from("<Q10xHH", elf, 0x28)
    sections = [struct.unpack_from("<4xI16xQQI", elf, start + index * size) for index in range(count)]
    [(_, table, length, names)] = [section for section in sections if section[0] == 2]
    symbols = struct.iter_unpack("<I2xH16x", elf[table : table + length])
    return [elf[sections[names][1] + name :].split(b"\0")[0] for name, section in symbols if name and not section]


SPECS = [
    ("runner.lead", None),
    ("runner.follow", None),
    *(("matmul.matmul", specs.Weights(GgmlType[name], False)) for name in ("F16", "Q8_0")),
    *(("matmul.matmul", specs.Weights(GgmlType[name], True)) for name in ("Q4_0", "IQ4_NL", "IQ2_XXS")),
    ("repack.repack", specs.Weights(GgmlType.F32, False)),
    ("gather.get_rows", specs.Weights(GgmlType.Q4_K, True)),
    ("rowwise.transform_rows", specs.RowwiseSpec(True, True, specs.ActivationFormat(32, 8, True, False))),
    ("elementwise.map_rows", specs.ElementwiseSpec("gelu", "mul")),
    *((f"routing.{name}", None) for name in ("softmax", "sparse_mixer", "top_k", "sort_choices", "mix_experts")),
    ("streams.mix_streams", specs.MixSpec(True, True)),
    ("pooling.softmax_pool", specs.PoolSpec(True, True)),
    ("elementwise.to_indices", None),
    ("streams.gates", 4),
    ("streams.sinkhorn", specs.SinkhornSpec(4, True)),
    ("elementwise.affine", None),
    ("elementwise.concat", None),
    ("convolution.causal_conv", specs.ConvolutionSpec(4, True, "softplus")),
    *(("ssm_scan.ssm_scan", specs.SsmSpec(32, rates)) for rates in (0, 4)),
    ("wkv.wkv_scan", specs.WkvSpec(16, True)),
    ("delta_rule.delta_rule", specs.DeltaSpec(32, True)),
    ("ngram_hash.ngram_hash", specs.NgramSpec((3, 5), 2, (7,), (0,))),
    ("rope.rope_table", None),
    ("rope.rope", specs.RopeSpec(8, 128, True)),
    ("cells.store_cells", specs.CellSpec(64, True)),
    ("cells.store_cells", specs.CellSpec(64, True, GgmlType.Q4_0)),
    ("cells.store_cells", specs.CellSpec(64, False, GgmlType.Q8_0)),
    ("cells.store_cells", specs.CellSpec(64, False, GgmlType.BF16)),
    ("squares.add_column_squares", None),
    ("attention.attention", specs.AttentionSpec(128, 128)),
    ("attention.attention", specs.AttentionSpec(64, 32, GgmlType.Q4_0, GgmlType.Q4_0)),
    ("encode.widen", specs.Weights(GgmlType.BF16, False)),
    ("encode.encode", specs.EncodeSpec(GgmlType.Q4_1, True)),
    ("limits.read", 2),
    ("limits.multiply", True),
]


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF objects")
@pytest.mark.parametrize("isa", ISAS)
def test_no_kernel_needs_a_symbol_from_outside(isa):
    for name, spec in SPECS:
        assert undefined_symbols(object_code(name, spec, ISAS[isa])[1].code) == [], name


@pytest.mark.parametrize(
    ("isa", "instruction"),
    [("avx512vnni", r"vpdpbusd.*zmm"), ("avxvnni", r"{vex}\s+vpdpbusd"), ("avx2", "vpmaddubsw"), ("neon", r"sdot\s")],
)
def test_each_form_multiplies_with_its_own_instruction(isa, instruction):
    _, module = optimized_module("matmul.matmul", specs.Weights(GgmlType.Q4_0, True), ISAS[isa], "kernel")
    assert re.search(instruction, target_machine(ISAS[isa]).emit_assembly(module))


@pytest.mark.skipif(sys.platform != "linux", reason="reads ELF objects")
def test_the_check_for_symbols_finds_one():
    import llvmlite.binding as llvm

    module = llvm.parse_assembly("declare void @outside()\ndefine void @f() {\ncall void @outside()\nret void\n}")
    assert undefined_symbols(target_machine(ISAS["portable"]).emit_object(module)) == [b"outside"]


def test_ctrl_c_while_numba_loads_does_not_break_the_next_compile(tmp_path):
    interrupted = """
    import _thread, sys
    class Interrupter:
        def find_spec(self, name, *_):
            if name == "numba.core.types.npytypes":
                sys.meta_path.remove(self)
                _thread.interrupt_main()
    sys.meta_path.insert(0, Interrupter())
    from pyllama.backends.cpu import CpuBackend
    from pyllama.ggml import Graph, placeholder
    try:
        CpuBackend().compile(Graph([placeholder((1, 2)) + placeholder((1, 2))]))
    except KeyboardInterrupt:
        print("interrupted")
    """
    done = commands.script(interrupted + DOUBLE, PYLLAMA_CACHE=tmp_path)
    assert done.stdout.decode().splitlines() == ["interrupted", COMPILED]


def test_the_cache_is_keyed_by_every_module_that_kernels_import():
    sources = kernel_sources()
    texts = (path.read_text(encoding="utf-8") for path in sources if "cpu" in path.parts[-5:])
    names = {name for text in texts for name in re.findall(r"^ *from (pyllama\.ggml\S*) import", text, re.MULTILINE)}
    assert "pyllama.ggml.ops.expert_ops" in names
    assert [name for name in names if Path(importlib.import_module(name).__file__) not in sources] == []
