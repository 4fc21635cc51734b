"""llama-convert: a Hugging Face folder or repository to a GGUF file."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pyllama.common.locate import HubOptions, checkpoint_folder
from pyllama.convert.recipes import parse_recipe

from .arguments import Parser, add_hub_flags
from .console import note, run_tool


def _parser() -> Parser:
    parser = Parser("llama-convert", "Convert a Hugging Face model to GGUF.")
    parser.add_argument("model", help="a folder, or a repository as USER/MODEL")
    parser.add_argument(
        "--outtype",
        type=str.lower,
        choices=["f32", "f16", "bf16", "q8_0", "auto"],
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


def _convert(args: argparse.Namespace) -> None:
    from pyllama.convert.checkpoint import Checkpoint
    from pyllama.convert.huggingface import convert

    folder, name = checkpoint_folder(args.model, HubOptions(token=args.hf_token, offline=args.offline), args.remote)
    recipe = parse_recipe(Checkpoint(folder).main_type().name if args.outtype == "auto" else args.outtype)
    target = Path(args.outfile)
    if target.is_dir() or args.outfile.endswith(("/", os.sep)):
        target /= f"{name}-{recipe.name}.gguf"
    convert(folder, target, recipe, args.model_name or name)
    note(f"Wrote {target} ({target.stat().st_size / 2**20:.1f} MiB)")


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse(argv)
    return run_tool("llama-convert", args.verbose, lambda: _convert(args))


if __name__ == "__main__":
    sys.exit(main())
