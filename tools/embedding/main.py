"""llama-embedding: the embeddings of texts, or the ranks of pairs of them."""

import argparse
import re
from collections.abc import Sequence

import numpy as np

from pyllama.common.embedding import embed, joined_tokens, normalize, truncated
from pyllama.core.pooling import Pooling
from pyllama.core.running.context import MAX_SEQUENCES, Context
from pyllama.core.tokenizer import Vocab
from pyllama.errors import ArgumentError
from pyllama.runtime import constants as c
from pyllama.runtime.context import open_context

from ..console import note, write
from ..flags.adapters import add_adapter_flags, apply_adapters
from ..flags.model import POOLINGS, add_context_flags, add_model_flags, context_params, fit_context, load_model
from ..flags.mpi import run_model_tool
from ..flags.parser import Parser, integer_from, switch
from ..flags.source import model_path
from ..flags.text import argument_text, given_text
from .report import FORMATS, Report

_ATTENTIONS = {"causal": c.LLAMA_ATTENTION_TYPE_CAUSAL, "non-causal": c.LLAMA_ATTENTION_TYPE_NON_CAUSAL}
_PACKED = 32  # inputs in a batch; each takes at least a page of the cache


def _parser() -> Parser:
    parser = Parser("llama-embedding", "Print the embeddings of texts, or rank pairs of them.")
    add_model_flags(parser.add_argument_group("model"))
    group = parser.add_argument_group("input")
    add = group.add_argument
    add("-p", "--prompt", metavar="TEXT", help="the texts, one on each line")
    add("-f", "--file", metavar="FILE", help="a file of them")
    switch(group, "-e --escape", "--no-escape", True, r"read \n, \t and the like in arguments (default)")
    add("--embd-separator", metavar="STRING", help="what parts the texts (default: a line end)")
    add("--cls-separator", metavar="STRING", default="\t", help="what parts a pair that is ranked (default: a tab)")
    add("--truncate", action="store_true", help="cut a text that is too long to embed, in place of refusing it")
    add("--verbose-prompt", action="store_true", help="show each text's tokens, on standard error")
    add = parser.add_argument_group("output").add_argument
    add("--pooling", choices=POOLINGS, help="(default: the model's)")
    add("--attention", choices=_ATTENTIONS, help="(default: the model's)")
    add(
        "--embd-normalize",
        type=integer_from(-1),
        metavar="N",
        help="-1: none; 0: to the range of int16; 1: taxicab; 2: Euclidean; above: p-norm (default: 2; -1 for ranks)",
    )
    add("--embd-output-format", choices=FORMATS, default="", metavar="FORMAT", help="array, json, json+ or raw")
    group = parser.add_argument_group("context")
    add_context_flags(group, 0, "the most tokens of one text (default: the model's, if it fits)")
    group.add_argument(
        "-np",
        "--parallel",
        type=integer_from(1, MAX_SEQUENCES),
        default=_PACKED,
        metavar="N",
        help=f"the most texts in a batch (default: {_PACKED})",
    )
    add_adapter_flags(parser.add_argument_group("adapters"))
    return parser


def _separator(text: str, flag: str, escape: bool) -> str:
    if not text:
        raise ArgumentError(f"{flag} cannot be empty")
    return argument_text(text, flag, escape)


def _prompts(args: argparse.Namespace) -> list[str]:
    text = given_text(args.prompt, args.file, ("-p", "-f"), args.escape)
    if text is None:
        raise ArgumentError("give the texts: -p TEXT, or -f FILE")
    if args.file is not None and not text.strip():
        raise ArgumentError(f"{args.file} holds no text")
    if args.embd_separator is not None:
        return text.split(_separator(args.embd_separator, "--embd-separator", args.escape))
    lines = re.split(r"\r\n?|\n", text)
    while args.file is not None and not lines[-1].strip():  # others stay, so that results are numbered as lines are
        lines.pop()
    return lines


def _context(args: argparse.Namespace, n_prompts: int) -> Context:
    params = context_params(args, args.ctx_size or 0)
    params.embeddings, params.n_seq_max = True, min(args.parallel, n_prompts)
    params.pooling_type = POOLINGS.get(args.pooling, c.LLAMA_POOLING_TYPE_UNSPECIFIED)
    params.attention_type = _ATTENTIONS.get(args.attention, c.LLAMA_ATTENTION_TYPE_UNSPECIFIED)
    model = load_model(args, model_path(args), params)
    fit_context(args, model, params, shared=True)  # texts are prefilled in a cache of their own
    context = open_context(model, params)
    apply_adapters(args, context)
    return context


def _show_tokens(vocab: Vocab, prompts: Sequence[str], inputs: Sequence[list[int]]) -> None:
    for at, (prompt, tokens) in enumerate(zip(prompts, inputs, strict=True)):
        note(f"prompt {at}: {prompt!r} has {len(tokens)} tokens")
        for token in tokens:
            note(f"{token:6} -> {vocab.piece(token, True).decode(errors='backslashreplace')!r}")


def _embed(args: argparse.Namespace) -> None:
    prompts, between = _prompts(args), _separator(args.cls_separator, "--cls-separator", args.escape)
    context = _context(args, len(prompts))
    model, pooling = context.model, context.options.pooling
    ranks = pooling == Pooling.RANK
    inputs = [joined_tokens(model.vocab, text.split(between) if ranks else [text], True) for text in prompts]
    if args.truncate and not ranks:
        inputs = [truncated(context, tokens) for tokens in inputs]
    if args.verbose_prompt:
        _show_tokens(model.vocab, prompts, inputs)
    kind = (-1 if ranks else 2) if args.embd_normalize is None else args.embd_normalize
    rows = np.vstack([normalize(result, kind) for result in embed(context, inputs)])
    for piece in Report(prompts, rows, pooling, model.architecture.labels, kind == 0).pieces(args.embd_output_format):
        write(piece)


def main(argv: Sequence[str] | None = None) -> int:
    return run_model_tool(_parser(), argv, _embed)
