"""The flags that load a model and set up its context, and the parameters that they stand for."""

import argparse
import logging
from pathlib import Path

from pyllama.api.system import llama_print_system_info
from pyllama.core.devices.context_size import Neighbours, file_bytes
from pyllama.core.devices.placement import ContextBudget
from pyllama.core.memory.kv_cache import CACHE_TYPES
from pyllama.core.model import Model
from pyllama.core.pooling import Pooling
from pyllama.core.running.context import Context
from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.ggml.gguf.shards import shard_names
from pyllama.runtime import constants as c
from pyllama.runtime.context import default_n_ctx, open_context
from pyllama.runtime.model import describe, open_model
from pyllama.runtime.offload import budget_of
from pyllama.runtime.params import kv_overrides, llama_context_params, llama_model_params

from .devices import add_device_flags, placement_fields
from .overrides import add_override_flag, given_overrides
from .parser import integer_from, switch
from .source import add_source_flags

log = logging.getLogger("pyllama.tools")

POOLINGS = {pooling.name.lower(): int(pooling) for pooling in Pooling}
_FLASH_ATTENTION = {"auto": -1, "off": 0, "0": 0, "on": 1, "1": 1}
_ROPE_FLAGS = (
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_ext_factor",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
)


def add_model_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add_source_flags(group)
    switch(group, "--mmap", "--no-mmap", True, "map the file, rather than read it (default)")
    switch(group, "--repack", "-nr --no-repack", True, "lay the weights out for this CPU as they load (default)")
    add("--check-tensors", action="store_true", help="refuse a model with NaN or infinite weights")
    add_override_flag(group)
    add("--numa", choices=("distribute", "isolate", "numactl"), help="accepted, with no effect")
    add("--mlock", action="store_true", help="accepted, with no effect")
    add_device_flags(group)


def add_context_flags(group: argparse._ArgumentGroup, min_size: int, size_help: str) -> None:
    add = group.add_argument
    add("-c", "--ctx-size", type=integer_from(min_size), metavar="N", help=size_help)
    add("-b", "--batch-size", type=integer_from(1), default=2048, metavar="N", help="tokens a batch (default: 2048)")
    add(
        "-ub",
        "--ubatch-size",
        type=integer_from(1),
        default=512,
        metavar="N",
        help="tokens computed at once (default: 512)",
    )
    add("-t", "--threads", type=int, default=-1, metavar="N", help="threads (default: one for each core)")
    add("-tb", "--threads-batch", type=int, metavar="N", help="threads for prompts (default: as --threads)")
    add("-fa", "--flash-attn", choices=_FLASH_ATTENTION, default="auto", help="accepted; attention is always fused")
    for letter, part in (("k", "keys"), ("v", "values")):
        add(f"-ct{letter}", f"--cache-type-{letter}", choices=CACHE_TYPES, default="f16", help=f"how {part} are cached")
    add("--swa-full", action="store_true", help="keep every cell of windowed layers")
    add("--rope-scaling", choices=("none", "linear", "yarn"), help="(default: the model's)")
    add("--rope-scale", type=float, metavar="N", help="stretch the context N times")
    for name in _ROPE_FLAGS:
        add(f"--{name.replace('_', '-')}", type=float, metavar="N", help="(default: the model's)")
    add("--yarn-orig-ctx", type=integer_from(0), default=0, metavar="N", help="(default: the model's)")
    switch(
        group, "--warmup", "--no-warmup", True, "in the server, compile the kernels before the first request (default)"
    )


def add_shift_flags(group: argparse._ArgumentGroup) -> None:
    switch(group, "--context-shift", "--no-context-shift", False, "when the context is full, drop its older half")
    help = "first tokens that a shift keeps; -1 is the prompt"
    group.add_argument("--keep", type=integer_from(-1), default=0, metavar="N", help=help)


def input_files(args: argparse.Namespace, path: Path | None) -> dict[Path, str]:
    """What an output must not replace: the text, and the model at `path` with its other parts or its checkpoint."""
    files = [path.with_name(name) for name in shard_names(path.name)] if path else []
    if args.model:
        from pyllama.convert.source import checkpoint_paths  # which a start from a GGUF file does not need

        files += checkpoint_paths(Path(args.model))
    return dict.fromkeys(files, "the model") | ({Path(args.file): "the text"} if args.file else {})


def context_budget(args: argparse.Namespace, params: llama_context_params) -> ContextBudget:
    """A context whose size was left open is fitted once the model is loaded."""
    budget = budget_of(params)._replace(has_mtp_layer="draft-mtp" in (getattr(args, "spec_type", None) or ()))
    return budget._replace(n_ctx=None) if args.ctx_size is None and not params.n_ctx else budget


def load_model(args: argparse.Namespace, path: Path, context: llama_context_params, reserved: int = 0) -> Model:
    """Its devices keep room for that context, and the first of them `reserved` bytes more."""
    params = llama_model_params(
        use_mmap=args.mmap,
        use_mlock=args.mlock,
        check_tensors=args.check_tensors,
        use_extra_bufts=args.repack,
        kv_overrides=kv_overrides(given_overrides(args)),
        **placement_fields(args),
    )
    model = open_model(path, params, context_budget(args, context)._replace(reserved=reserved))
    if log.isEnabledFor(logging.INFO):  # which starts every driver
        log.info("%s: %s\n%s", path, describe(model), llama_print_system_info())
    return model


def fit_context(args: argparse.Namespace, model: Model, params: llama_context_params, *, shared: bool) -> None:
    """Without a size from -c, set the one that memory has room for. The room may be `shared` with a second cache."""
    if params.n_ctx:
        return
    files: list[Path | None] = [getattr(args, "projector_path", None)]
    if hasattr(args, "spec_type"):
        from .speculation import draft_file  # which only the tools that generate import

        files.append(draft_file(args, model))
    restored = file_bytes([getattr(args, "prompt_cache", None)])
    beside = Neighbours(file_bytes(files), has_second_cache=shared, restored_bytes=restored)
    params.n_ctx = default_n_ctx(model, context_budget(args, params), beside)


def context_params(args: argparse.Namespace, n_ctx: int) -> llama_context_params:
    params = llama_context_params(
        n_ctx=n_ctx,
        n_batch=args.batch_size,
        n_ubatch=args.ubatch_size,
        n_threads=args.threads,
        n_threads_batch=args.threads if args.threads_batch is None else args.threads_batch,
        rope_scaling_type=getattr(c, f"LLAMA_ROPE_SCALING_TYPE_{(args.rope_scaling or 'unspecified').upper()}"),
        flash_attn_type=_FLASH_ATTENTION[args.flash_attn],
        type_k=CACHE_TYPES[args.cache_type_k],
        type_v=CACHE_TYPES[args.cache_type_v],
        swa_full=args.swa_full,
        offload_kqv=args.kv_offload,
        op_offload=args.op_offload,
        yarn_orig_ctx=args.yarn_orig_ctx,
        **{name: getattr(args, name) for name in _ROPE_FLAGS if getattr(args, name) is not None},
    )
    if args.rope_scale is not None:
        if args.rope_freq_scale is not None or not 0 < args.rope_scale < float("inf"):
            raise ArgumentError("--rope-scale must be above 0, and cannot be given with --rope-freq-scale")
        params.rope_freq_scale = 1 / args.rope_scale
    return params


def require_continuation(model: Model) -> None:
    """For the tools that decode one run of tokens, with no input for an encoder."""
    if (kind := model.architecture).encoder or kind.is_diffusion:
        raise UnsupportedError(f"a {kind.name} model cannot be measured: it answers a prompt, and does not continue it")


def chunk_context(args: argparse.Namespace, model: Model, size: int) -> Context:
    """A context that holds one chunk of `size` tokens."""
    require_continuation(model)
    if size > (positions := model.architecture.n_positions):
        raise ArgumentError(f"a chunk has {size} tokens, but this model has only {positions} positions")
    return open_context(model, context_params(args, size))
