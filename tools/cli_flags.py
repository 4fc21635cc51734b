"""llama-cli's flags, which are llama.cpp's, and the options that they stand for."""

import argparse
import os
import re
from dataclasses import fields, replace

from pyllama.api import constants as c
from pyllama.api.params import llama_context_params, llama_model_params
from pyllama.common.sampling import SamplingOptions
from pyllama.errors import ArgumentError
from pyllama.files import read_text
from pyllama.ggml.metadata import Metadata

from .arguments import Parser, add_hub_flags, integer_from

_ESCAPES = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_FLASH_ATTENTION = {"auto": -1, "off": 0, "0": 0, "on": 1, "1": 1}
_ROPE_FLAGS = (
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_ext_factor",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
)


def _switch(group: argparse._ArgumentGroup, on: str, off: str, default: bool | None, help: str) -> None:
    name = on.split()[-1].removeprefix("--").replace("-", "_")
    group.add_argument(*on.split(), dest=name, action="store_true", default=default, help=help)
    group.add_argument(*off.split(), dest=name, action="store_false", default=default, help="the opposite")


def _gpu_layers(text: str) -> int:
    return -1 if text in ("all", "auto") else int(text)


def _add_model_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("-m", "--model", metavar="PATH", help="a GGUF file, or a Hugging Face folder to convert")
    add("-hf", "-hfr", "--hf-repo", metavar="USER/MODEL[:QUANT]", help="a repository of GGUF files, or one to convert")
    add("-hff", "--hf-file", metavar="FILE", help="a file of that repository, in place of QUANT")
    add_hub_flags(group)
    _switch(group, "--mmap", "--no-mmap", True, "map the file, rather than read it (default)")
    _switch(group, "--repack", "-nr --no-repack", True, "lay the weights out for this CPU as they load (default)")
    add("--check-tensors", action="store_true", help="refuse a model with NaN or infinite weights")
    add("--mlock", action="store_true", help="accepted, with no effect")
    add(
        "-ngl",
        "--gpu-layers",
        "--n-gpu-layers",
        type=_gpu_layers,
        default=-1,
        metavar="N",
        help="accepted, with no effect",
    )


def _add_context_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add(
        "-c",
        "--ctx-size",
        type=integer_from(0),
        default=0,
        metavar="N",
        help="tokens of context (default: the model's)",
    )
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
    add("--rope-scaling", choices=("none", "linear", "yarn"), help="(default: the model's)")
    add("--rope-scale", type=float, metavar="N", help="stretch the context N times")
    for name in _ROPE_FLAGS:
        add(f"--{name.replace('_', '-')}", type=float, metavar="N", help="(default: the model's)")
    add("--yarn-orig-ctx", type=integer_from(0), default=0, metavar="N", help="(default: the model's)")
    _switch(group, "--warmup", "--no-warmup", True, "accepted; no warm-up is needed")


def _add_prompt_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("-p", "--prompt", help="the first message, or the text to complete")
    add("-f", "--file", metavar="FILE", help="read the prompt from a file")
    add("-sys", "--system-prompt", metavar="PROMPT", help="the system message")
    add("-sysf", "--system-prompt-file", metavar="FILE", help="read the system message from a file")
    _switch(group, "-e --escape", "--no-escape", True, r"read \n, \t and the like in -p, -sys and -r (default)")
    add("-n", "--predict", "--n-predict", type=integer_from(-2), default=-1, metavar="N", help="most tokens in a reply")
    add("-r", "--reverse-prompt", action="append", default=[], metavar="TEXT", help="end a reply at TEXT; repeatable")
    _switch(
        group, "-cnv --conversation", "-no-cnv --no-conversation", None, "chat (default if the model has a template)"
    )
    add("-st", "--single-turn", action="store_true", help="exit after one reply")
    add("-i", "--interactive", action="store_true", help="without chat, ask for more text after each reply")
    add("-if", "--interactive-first", action="store_true", help="as -i, and ask before the first reply too")
    add("--jinja", action="store_true", help="accepted; templates are always Jinja")
    add("--special-in-messages", action="store_true", help="read control tokens that are spelled out in messages")
    add("-sp", "--special", action="store_true", help="print control tokens")
    _switch(group, "--display-prompt", "--no-display-prompt", True, "print the text that is being completed (default)")
    _switch(group, "--show-timings", "--no-show-timings", None, "print the speed of each reply (default on a terminal)")
    _switch(group, "--perf", "--no-perf", None, "accepted, with no effect")
    add("-co", "--color", choices=("on", "off", "auto"), help="accepted; the output has no colour")
    add("--simple-io", action="store_true", help="read input without line editing")


def _add_sampling_flags(group: argparse._ArgumentGroup) -> None:
    usual = SamplingOptions()
    group.add_argument("-s", "--seed", type=integer_from(-1, 2**32 - 1), metavar="N", help="(default: -1, at random)")
    for flags, name, meaning in (
        ("--temp --temperature", "temp", "0 always takes the likeliest token"),
        ("--top-k", "top_k", "0 is off"),
        ("--top-p", "top_p", "1 is off"),
        ("--min-p", "min_p", "0 is off"),
        ("--repeat-last-n", "penalty_last_n", "the tokens that penalties look at; -1 is all"),
        ("--repeat-penalty", "penalty_repeat", "1 is off"),
        ("--presence-penalty", "penalty_present", "0 is off"),
        ("--frequency-penalty", "penalty_freq", "0 is off"),
    ):
        default = getattr(usual, name)
        group.add_argument(
            *flags.split(), dest=name, type=type(default), metavar="N", help=f"{meaning} (default: {default})"
        )
    group.add_argument("--ignore-eos", action="store_true", help="never choose a token that ends the reply")


def make_parser() -> Parser:
    parser = Parser("llama-cli", "Chat with a model, or let it complete a text.")
    _add_model_flags(parser.add_argument_group("model"))
    _add_prompt_flags(parser.add_argument_group("prompt and reply"))
    _add_sampling_flags(parser.add_argument_group("sampling", "A model's file may set other defaults."))
    _add_context_flags(parser.add_argument_group("context"))
    return parser


def model_params(args: argparse.Namespace) -> llama_model_params:
    return llama_model_params(
        n_gpu_layers=args.gpu_layers,
        use_mmap=args.mmap,
        use_mlock=args.mlock,
        check_tensors=args.check_tensors,
        use_extra_bufts=args.repack,
    )


def context_params(args: argparse.Namespace) -> llama_context_params:
    params = llama_context_params(
        n_ctx=args.ctx_size,
        n_batch=args.batch_size,
        n_ubatch=args.ubatch_size,
        n_threads=args.threads,
        n_threads_batch=args.threads if args.threads_batch is None else args.threads_batch,
        rope_scaling_type=getattr(c, f"LLAMA_ROPE_SCALING_TYPE_{(args.rope_scaling or 'unspecified').upper()}"),
        flash_attn_type=_FLASH_ATTENTION[args.flash_attn],
        yarn_orig_ctx=args.yarn_orig_ctx,
        **{name: getattr(args, name) for name in _ROPE_FLAGS if getattr(args, name) is not None},
    )
    if args.rope_scale is not None:
        if args.rope_freq_scale is not None or not 0 < args.rope_scale < float("inf"):
            raise ArgumentError("--rope-scale must be above 0, and cannot be given with --rope-freq-scale")
        params.rope_freq_scale = 1 / args.rope_scale
    return params


def sampling_options(args: argparse.Namespace, metadata: Metadata) -> SamplingOptions:
    given = {field.name: getattr(args, field.name) for field in fields(SamplingOptions)}
    return replace(SamplingOptions().with_advice(metadata), **{k: v for k, v in given.items() if v is not None})


def argument_text(text: str, flag: str, escape: bool) -> str:
    """The text of a command-line argument, which is bytes to the system."""

    def unescaped(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[2].decode()) if match[2] else _ESCAPES.get(match[1], match[1])

    data = text.encode(errors="surrogateescape") if os.name == "nt" else os.fsencode(text)
    try:
        return (re.sub(rb"""\\(?:([nrt'"\\])|x([0-9a-fA-F]{2}))""", unescaped, data) if escape else data).decode()
    except UnicodeDecodeError as error:
        raise ArgumentError(f"the text of {flag} is not valid UTF-8 at byte {error.start}") from None


def without_final_line_end(text: str) -> str:
    """Editors end a file with one, which is no part of what was written."""
    return text.removesuffix("\n").removesuffix("\r") if text.endswith("\n") else text


def given_text(text: str | None, path: str | None, flags: tuple[str, str], escape: bool) -> str | None:
    """From an argument or a file. Backslashes in a file are only text."""
    if text is not None and path is not None:
        raise ArgumentError(f"give either {flags[0]} or {flags[1]}, not both")
    if path is not None:
        return without_final_line_end(read_text(path))
    return None if text is None else argument_text(text, flags[0], escape)
