"""llama-gguf-split: one GGUF file to several, or back."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from pyllama.convert.output import SplitOptions, plan_merge, plan_split, write_files
from pyllama.convert.source import SourceModel
from pyllama.errors import ArgumentError, OutputError
from pyllama.files import output_path

from .console import write
from .flags.parser import Parser, integer_from


def _size(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d{0,9})([MG])", text.strip().upper(), re.ASCII)
    if not match:
        raise argparse.ArgumentTypeError(f"must be a whole number with M or G, such as 500M, not {text}")
    return int(match[1]) * {"M": 10**6, "G": 10**9}[match[2]]


def _parser() -> Parser:
    parser = Parser("llama-gguf-split", "Split a GGUF file into shards, or merge shards into one file.")
    parser.add_argument("input", type=Path, help="a GGUF file, or any shard of one")
    parser.add_argument("output", help="the start of the shards' names, or the merged file")
    operation, limit = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    operation.add_argument("--split", action="store_true", help="split (default)")
    operation.add_argument("--merge", action="store_true", help="merge")
    limit.add_argument("--split-max-tensors", type=integer_from(1), metavar="N", help="in a shard (default: 128)")
    limit.add_argument(
        "--split-max-size", type=_size, metavar="N(M|G)", help="millions or billions of bytes of tensors"
    )
    parser.add_argument("--no-tensor-first-split", action="store_true", help="give the first shard only the keys")
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and write nothing")
    return parser


def _run(args: argparse.Namespace) -> None:
    if args.merge and (args.split_max_tensors or args.split_max_size or args.no_tensor_first_split):
        raise ArgumentError("--merge writes one file, so it takes none of the flags for splitting")
    output = output_path(args.output)
    if args.merge and output.exists():
        raise OutputError(f"cannot write {args.output}: it exists already")
    source = SourceModel.from_gguf(args.input)
    max_tensors = args.split_max_tensors or SplitOptions.max_tensors
    options = SplitOptions(max_tensors, args.split_max_size, args.no_tensor_first_split)
    files = plan_merge(source, output) if args.merge else plan_split(source, output, options)
    if not args.dry_run:
        write_files(files, source.files)
    for path, file in files.items():
        write(f"{path}: {len(file.tensors)} tensors, {file.nbytes / 1e6:.1f} MB\n")


def main(argv: Sequence[str] | None = None) -> int:
    return _parser().run(argv, _run)
