"""llama-convert: a Hugging Face folder or repository to a GGUF file."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pyllama.common.locate import parse_repository
from pyllama.convert.file_types import FILE_TYPES, parse_file_type
from pyllama.errors import ArgumentError

from .arguments import Parser, add_hub_flags
from .console import note, run_tool


def _parser() -> Parser:
    parser = Parser("llama-convert", "Convert a Hugging Face model to GGUF.")
    parser.add_argument("model", help="a folder, or a repository as USER/MODEL")
    parser.add_argument(
        "--outtype",
        type=str.lower,
        choices=[*(type.name.lower() for type in FILE_TYPES), "auto"],
        default="auto",
        help="the type of the matrices; auto is bf16 for a bfloat16 model and otherwise f16 (default: auto)",
    )
    parser.add_argument(
        "-o", "--outfile", default=".", help="a file, or a folder for MODEL-TYPE.gguf (default: this folder)"
    )
    parser.add_argument("--model-name", help="the name to record (default: that of the folder or repository)")
    parser.add_argument("--remote", action="store_true", help="take MODEL as a repository even if it is a folder too")
    add_hub_flags(parser)
    return parser


def _source(args: argparse.Namespace) -> tuple[Path, str]:
    """The checkpoint's folder, and the model's name."""
    path = Path(args.model)
    if not args.remote and path.is_dir():
        return path, path.resolve().name
    if not args.remote and (path.exists() or path.is_absolute() or args.model.startswith(".")):
        raise ArgumentError(f"{path} is not a folder")
    from pyllama.common.hub import Repository

    name, quant = parse_repository(args.model)
    if quant:
        raise ArgumentError(f"give the type with --outtype, not as :{quant}")
    repository = Repository(name, args.hf_token, args.offline)
    return repository.download_checkpoint(repository.files()), name.rpartition("/")[2]


def _convert(args: argparse.Namespace) -> None:
    from pyllama.convert.checkpoint import Checkpoint
    from pyllama.convert.huggingface import convert

    folder, name = _source(args)
    type = Checkpoint(folder).main_type() if args.outtype == "auto" else parse_file_type(args.outtype)
    target = Path(args.outfile)
    if target.is_dir() or args.outfile.endswith(("/", os.sep)):
        target /= f"{name}-{type.name}.gguf"
    convert(folder, target, type, args.model_name or name)
    note(f"Wrote {target} ({target.stat().st_size / 2**20:.1f} MiB)")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse(argv)
    return run_tool("llama-convert", args.verbose, lambda: _convert(args))


if __name__ == "__main__":
    sys.exit(main())
