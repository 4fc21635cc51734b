"""llama-tokenize: prints the tokens of a text."""

import argparse
import sys
from collections.abc import Sequence

from pyllama.errors import ArgumentError
from pyllama.files import decode_text, read_text
from pyllama.runtime.model import open_model
from pyllama.runtime.params import llama_model_params

from .console import write
from .flags.parser import Parser, switch
from .flags.source import add_source_flags, model_path
from .flags.text import argument_text, with_escapes_read


def _parser() -> Parser:
    parser = Parser("llama-tokenize", "Print the tokens of a text. Only the model's vocabulary is loaded.")
    add_source_flags(parser.add_argument_group("model"))
    parser.set_defaults(vocab_only=True)
    group = parser.add_argument_group("text and output")
    add = group.add_argument
    add("-p", "--prompt", metavar="TEXT", help="the text")
    add("-f", "--file", metavar="FILE", help="read the text from a file")
    add("--stdin", action="store_true", help="read the text from standard input")
    switch(group, "-e --escape", "--no-escape", True, r"read \n, \t and the like, wherever the text is from (default)")
    add("--no-bos", action="store_true", help="add no BOS, even if the model wants one")
    add("--no-parse-special", action="store_true", help="take control tokens that are spelled out as plain text")
    add("--ids", action="store_true", help="print only the ids, as [1, 2, 3]")
    add("--show-count", action="store_true", help="print the number of tokens too")
    return parser


def _text(args: argparse.Namespace) -> str:
    """A final line end is kept, because it is a token."""
    if args.prompt is not None:
        return argument_text(args.prompt, "-p", args.escape)
    if args.file is not None:
        origin, text = args.file, read_text(args.file)
    elif sys.stdin is None:
        raise ArgumentError("standard input is closed")
    else:
        origin, text = "standard input", decode_text(sys.stdin.buffer.read(), "standard input")
    return with_escapes_read(text, origin) if args.escape else text


def _run(args: argparse.Namespace) -> None:
    if (args.prompt is not None) + (args.file is not None) + args.stdin != 1:
        raise ArgumentError("give the text with exactly one of -p, -f and --stdin")
    vocab = open_model(model_path(args), llama_model_params(vocab_only=True)).vocab
    tokens = vocab.tokenize(_text(args), vocab.add_bos and not args.no_bos, not args.no_parse_special)
    if args.ids:
        write(f"{tokens}\n")
    else:
        pieces = {token: vocab.piece(token, special=True).decode(errors="surrogateescape") for token in set(tokens)}
        write("".join(f"{token:6d} -> '{pieces[token]}'\n" for token in tokens))
    if args.show_count:
        write(f"Total number of tokens: {len(tokens)}\n")


def main(argv: Sequence[str] | None = None) -> int:
    return _parser().run(argv, _run)
