"""llama-convert: a Hugging Face model or PEFT adapter, in a folder or repository, to a GGUF file."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from pyllama.common.hub.locate import PROJECTOR_RECIPE, HubOptions, base_model, checkpoint_folder
from pyllama.convert.quantize.recipes import parse_recipe
from pyllama.errors import ArgumentError
from pyllama.files import check_output

from .console import note
from .flags.parser import Parser
from .flags.source import add_hub_flags, hub_options


def _parser() -> Parser:
    parser = Parser("llama-convert", "Convert a Hugging Face model, or a PEFT LoRA adapter, to GGUF.")
    parser.add_argument("model", help="a folder, or a repository as USER/MODEL")
    parser.add_argument(
        "--outtype",
        type=str.lower,
        choices=["f32", "f16", "bf16", "q8_0", "auto"],
        default="auto",
        help="the type of the matrices; auto is bf16 for a bfloat16 model, f16 for another, and an adapter's own "
        "(default: auto)",
    )
    parser.add_argument(
        "--base-model-id",
        "--base",
        dest="base",
        metavar="MODEL",
        help="an adapter's base model: a folder, a repository or a GGUF file (default: the one that it names)",
    )
    parser.add_argument(
        "-o", "--outfile", default=".", help="a file, or a folder for MODEL-TYPE.gguf (default: this folder)"
    )
    parser.add_argument(
        "--mmproj", action="store_true", help="write the model's projector, as mmproj-MODEL-TYPE.gguf; auto is then f16"
    )
    parser.add_argument("--model-name", help="the name to record (default: that of the folder or repository)")
    parser.add_argument("--remote", action="store_true", help="take MODEL as a repository even if it is a folder too")
    add_hub_flags(parser)
    return parser


def _target(args: argparse.Namespace, name: str, type_name: str) -> Path:
    target = Path(args.outfile)
    return target / f"{name}-{type_name}.gguf" if target.is_dir() or args.outfile.endswith(("/", os.sep)) else target


def _convert_model(args: argparse.Namespace, folder: Path, name: str) -> Path:
    from pyllama.convert.hf.checkpoint import Checkpoint
    from pyllama.convert.hf.converter import convert

    if args.base:
        raise ArgumentError(f"--base is for adapters, but {args.model} has no adapter_config.json")
    recipe = parse_recipe(Checkpoint(folder).main_type().name if args.outtype == "auto" else args.outtype)
    target = _target(args, name, recipe.name)
    convert(folder, target, recipe, args.model_name or name, keeps_fp8=args.outtype == "auto")
    return target


def _convert_projector(args: argparse.Namespace, folder: Path, name: str) -> Path:
    from pyllama.convert.hf.projector import convert_projector

    if args.base:
        raise ArgumentError("--base is for adapters, and cannot be given with --mmproj")
    recipe = PROJECTOR_RECIPE if args.outtype == "auto" else parse_recipe(args.outtype)
    target = _target(args, f"mmproj-{name}", recipe.name)
    convert_projector(folder, target, recipe, args.model_name or name)
    return target


def _convert_adapter(args: argparse.Namespace, folder: Path, name: str, hub: HubOptions) -> Path:
    from pyllama.convert.hf.peft import PeftAdapter, base_architecture

    adapter = PeftAdapter(folder)
    if not (args.base or adapter.base_name):
        raise ArgumentError("the adapter does not name its base model; give that with --base")
    base = base_model(args.base or adapter.base_name, hub)
    type = adapter.own_type() if args.outtype == "auto" else parse_recipe(args.outtype).base
    target = _target(args, name, type.name)
    check_output(target, dict.fromkeys(_model_files(base), "the base model"))
    adapter.convert(base_architecture(base), target, type, args.model_name or name)
    return target


def _model_files(path: Path) -> list[Path]:
    return [*path.glob("*.json"), *path.glob("*.safetensors")] if path.is_dir() else [path]


def _convert(args: argparse.Namespace) -> None:
    hub = hub_options(args)
    folder, name = checkpoint_folder(args.model, hub, args.remote, args.mmproj)
    # A folder with both holds a merged model, unless --base says otherwise.
    is_adapter = (folder / "adapter_config.json").is_file() and (
        args.base or not any(folder.glob("model*.safetensors"))
    )
    if args.mmproj:
        target = _convert_projector(args, folder, name)
    else:
        target = _convert_adapter(args, folder, name, hub) if is_adapter else _convert_model(args, folder, name)
    note(f"Wrote {target} ({target.stat().st_size / 2**20:.1f} MiB)")


def main(argv: Sequence[str] | None = None) -> int:
    return _parser().run(argv, _convert)
