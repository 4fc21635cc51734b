"""llama-perplexity: measures how well a model predicts a text, or how far it is from a base model."""

import argparse
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from pyllama.common.evaluation.chunks import SMALLEST_CHUNK, USUAL_CHUNK_SIZE, separate_chunks, sliding_chunks
from pyllama.common.evaluation.divergence import compare_by_chunk
from pyllama.common.evaluation.logits_file import LOGITS_FILE, SavedLogits, save_logits
from pyllama.common.evaluation.perplexity import surprise_by_chunk
from pyllama.errors import ArgumentError, UnsupportedError
from pyllama.files import check_output

from .chunk_report import print_comparison, print_perplexity
from .flags.model import add_context_flags, add_model_flags, chunk_context, context_params, input_files, load_model
from .flags.mpi import run_model_tool
from .flags.parser import Parser, integer_from
from .flags.source import model_path
from .flags.text import add_corpus_flags, corpus_text

_OTHER_SCORES = {"hellaswag": "HellaSwag", "winogrande": "Winogrande", "multiple_choice": "multiple choice"}


def _parser() -> Parser:
    parser = Parser("llama-perplexity", "Measure how well a model predicts a text, or how far it is from a base model.")
    add_model_flags(parser.add_argument_group("model"))
    group = parser.add_argument_group("text and measure")
    add_corpus_flags(group)
    add = group.add_argument
    add("--ppl-stride", type=integer_from(0), default=0, metavar="N", help="slide a window by N, and score its last N")
    add("--ppl-output-type", type=int, choices=(0, 1), default=0, help="1 prints a line for each chunk (default: 0)")
    add(
        "--save-all-logits",
        "--kl-divergence-base",
        dest="logits",
        type=Path,
        metavar="FILE",
        help="save the model's predictions there or, with --kl-divergence, read the base model's",
    )
    add("--kl-divergence", action="store_true", help="compare with the base model, on the text in its file")
    for score in _OTHER_SCORES:
        add(f"--{score.replace('_', '-')}", action="store_true", help=argparse.SUPPRESS)
        add(f"--{score.replace('_', '-')}-tasks", dest=score, help=argparse.SUPPRESS)
    size_help = f"tokens in a chunk (default: {USUAL_CHUNK_SIZE})"
    add_context_flags(parser.add_argument_group("context"), SMALLEST_CHUNK, size_help)
    return parser


def _measure(args: argparse.Namespace, text: str | None) -> None:
    if text is None:
        raise ArgumentError("give the text to measure on: -f FILE")
    if args.ppl_stride and args.logits:
        raise ArgumentError("--ppl-stride cannot be given with --save-all-logits, whose file has chunks side by side")
    path = model_path(args)
    if args.logits:
        check_output(args.logits, input_files(args, path), LOGITS_FILE)
    size = args.ctx_size or USUAL_CHUNK_SIZE
    model = load_model(args, path, context_params(args, size + (args.ppl_stride or 0) // 2))
    tokens = model.vocab.tokenize(text, add_special=True, parse_special=False)
    if args.ppl_stride:
        chunks = sliding_chunks(tokens, size, args.ppl_stride, args.chunks)
    else:
        chunks = separate_chunks(tokens, size, args.chunks)
    context = chunk_context(args, model, chunks.size)
    surprises = save_logits(context, chunks, args.logits) if args.logits else surprise_by_chunk(context, chunks)
    with closing(surprises):
        print_perplexity(surprises, chunks, as_table=args.ppl_output_type == 1)


def _compare(args: argparse.Namespace, text: str | None) -> None:
    if not args.logits:
        raise ArgumentError("--kl-divergence needs the base model's predictions: --kl-divergence-base FILE")
    for flag, value in (("--ppl-stride", args.ppl_stride), ("--ppl-output-type", args.ppl_output_type)):
        if value:
            raise ArgumentError(f"{flag} cannot be given with --kl-divergence")
    saved = SavedLogits(args.logits, args.chunks)
    chunks = saved.chunks
    if args.ctx_size not in (None, chunks.size):
        raise ArgumentError(f"-c is {args.ctx_size}, but {args.logits} has chunks of {chunks.size}; leave -c out")
    model = load_model(args, model_path(args), context_params(args, chunks.size))
    saved.require_vocabulary(model.hparams.n_vocab)
    if text is not None:
        tokens = model.vocab.tokenize(text, add_special=True, parse_special=False)
        if tokens[: len(chunks.tokens)] != chunks.tokens:
            flag = "-f" if args.file else "-p"
            raise ArgumentError(f"{args.logits} has other tokens than the text of {flag}; leave {flag} out to use them")
    print_comparison(compare_by_chunk(chunk_context(args, model, chunks.size), saved), chunks)


def _run(args: argparse.Namespace) -> None:
    for score, name in _OTHER_SCORES.items():
        if getattr(args, score):
            raise UnsupportedError(f"--{score.replace('_', '-')}: the {name} score is not supported")
    (_compare if args.kl_divergence else _measure)(args, corpus_text(args))


def main(argv: Sequence[str] | None = None) -> int:
    return run_model_tool(_parser(), argv, _run)
