"""Builds one kernel into object code that needs nothing outside itself."""

import importlib
from collections.abc import Hashable

import llvmlite.binding as llvm
from llvmlite import ir

from pyllama.backends.cpu.isa import Isa, target_machine
from pyllama.backends.cpu.simd.bridge import ROUTINES, KernelSource, float_parameters
from pyllama.backends.cpu.simd.values import F64, I64, Trace, Value, alike, current_trace


def _define_routine(module: ir.Module, symbol: str, spec: Hashable, isa: Isa) -> None:
    routine = ROUTINES[symbol]
    kind = ir.FunctionType(I64, [F64 if is_float else I64 for is_float in float_parameters(routine)])
    function = ir.Function(module, kind, symbol)
    entry, body = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(body)
    builder = ir.IRBuilder(body)
    token = current_trace.set(Trace(builder, isa))
    try:
        result = routine(spec, *map(Value, function.args))
        builder.ret(alike(0 if result is None else result)[0].raw)
    finally:
        current_trace.reset(token)
    function.attributes.add("nounwind")
    if len(function.blocks) > 2:  # a loop gets its registers to itself
        function.attributes.add("noinline")
    set.add(function.attributes, '"no-builtins"')  # or LLVM turns loops into calls of memset; llvmlite lacks the name


def _define_entry(module: ir.Module, symbol: str, source: KernelSource) -> None:
    """The form that every kernel has in a plan: (address of the arguments, task, scratch)."""
    kinds = [I64 if kind == "int" else F64 for kind in source.parameters.values()]
    inner = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64, I64, *kinds]), source.compiled.native_name)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), symbol)
    builder = ir.IRBuilder(entry.append_basic_block())
    table, task, scratch = entry.args
    places = [builder.inttoptr(builder.add(table, I64(8 * at)), ir.PointerType()) for at in range(len(kinds))]
    builder.call(inner, [task, scratch, *(builder.load(at, typ=kind) for at, kind in zip(places, kinds, strict=True))])
    builder.ret_void()


def optimized_module(name: str, spec: Hashable, isa: Isa, symbol: str) -> tuple[KernelSource, llvm.ModuleRef]:
    module_name, _, function_name = name.partition(".")
    source = getattr(importlib.import_module(f"pyllama.backends.cpu.kernels.{module_name}"), function_name)
    module = llvm.parse_assembly(source.compiled.inspect_llvm(), llvm.create_context())
    module.triple, module.data_layout = isa.triple, str(target_machine(isa).target_data)
    routines = ir.Module()
    routines.triple, routines.data_layout = module.triple, module.data_layout
    for function in module.functions:
        if function.name in ROUTINES:
            _define_routine(routines, function.name, spec, isa)
    _define_entry(routines, symbol, source)
    module.link_in(llvm.parse_assembly(str(routines), module._context))
    module.verify()
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False  # done by hand
    passes = llvm.create_pass_builder(target_machine(isa), options)
    passes.getModulePassManager().run(module, passes)
    needed = [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]
    if needed:
        raise AssertionError(f"the kernel {name} can raise or allocate: it calls {needed}")
    return source, module


def build(name: str, spec: Hashable, isa: Isa, symbol: str) -> tuple[dict[str, str], bytes]:
    """The kernel's parameters, and an object file that defines it as `symbol`."""
    source, module = optimized_module(name, spec, isa, symbol)
    return source.parameters, target_machine(isa).emit_object(module)
