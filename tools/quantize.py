"""llama-quantize: a model with other weight types."""

import argparse
import os
import re
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pyllama.common.hub.locate import model_source
from pyllama.convert.quantize.choice import QuantizeOptions, TypeChoice
from pyllama.convert.quantize.imatrix_file import read_importance
from pyllama.convert.quantize.quantizer import Quantization
from pyllama.convert.quantize.recipes import ALIASES, RECIPES, Recipe, find_recipe, parse_recipe, parse_tensor_type
from pyllama.errors import ArgumentError
from pyllama.files import output_path, read_text
from pyllama.ggml import GgmlType
from pyllama.ggml.types import Floats

from .console import note, write
from .flags.overrides import add_override_flag, given_overrides
from .flags.parser import Parser
from .flags.source import add_hub_flags, hub_options

_COPY = "COPY"


def _parser() -> Parser:
    parser = Parser("llama-quantize", "Quantize a model: a GGUF file, or a Hugging Face folder or repository.")
    parser.usage = "%(prog)s [flags] MODEL [OUTPUT] TYPE [THREADS]"
    names = [f"{name}={recipe.number}" for name, recipe in RECIPES.items()]
    aliases = [f"{alias} is {name}" for alias, name in ALIASES.items()]
    parser.epilog = textwrap.fill(
        f"TYPE is a name or its number: {', '.join(names)}; or {_COPY}. {', '.join(aliases)}. "
        "The IQ1 and IQ2 types, IQ3_XXS, IQ3_XS and Q2_K_S need --imatrix."
    )
    add = parser.add_argument
    add("words", nargs="*", help=argparse.SUPPRESS)
    add("--allow-requantize", action="store_true", help="take tensors that are already quantized, at a further loss")
    add("--leave-output-tensor", action="store_true", help="keep output.weight as it is")
    add("--pure", action="store_true", help="give every matrix the base type, with no quantization mix")
    add("--imatrix", type=Path, metavar="FILE", help="weigh errors by this importance matrix")
    add("--include-weights", action="append", default=[], metavar="TEXT", help="use it only for names that hold TEXT")
    add("--exclude-weights", action="append", default=[], metavar="TEXT", help="use it except for names that hold TEXT")
    add("--output-tensor-type", metavar="TYPE", help="the type of output.weight, or of a tied embedding")
    add("--token-embedding-type", metavar="TYPE", help="the type of the token embedding")
    add("--tensor-type", action="append", default=[], metavar="REGEX=TYPE", help="the type of matching tensors")
    add("--tensor-type-file", action="append", default=[], metavar="FILE", help="more of those, between white space")
    add("--prune-layers", action="append", default=[], metavar="N,N,...", help="leave these layers out")
    add("--keep-split", action="store_true", help="write as many shards as the input has")
    add_override_flag(parser)
    add("--dry-run", action="store_true", help="print the types and sizes, and write nothing")
    add_hub_flags(parser)
    return parser


def _positionals(words: list[str]) -> tuple[str, str | None, Recipe | None, int]:
    """The model, the output, the recipe (None to copy) and the threads."""
    if len(words) < 2:
        raise ArgumentError("give a model and a type: llama-quantize MODEL [OUTPUT] TYPE [THREADS]")
    is_type = find_recipe(words[1]) or re.fullmatch(rf"{_COPY}|[IT]?Q\d_\w+", words[1], re.IGNORECASE)  # even misspelt
    has_output = not is_type and len(words) > 2
    name, *rest = words[1 + has_output :]
    if len(rest) > 1 or (rest and not rest[0].isdecimal()):
        raise ArgumentError(f"only a number of threads can follow the type, not {' '.join(rest)}")
    recipe = None if name.upper() == _COPY else parse_recipe(name)
    return words[0], words[1] if has_output else None, recipe, int(rest[0]) if rest else 0


def _tensor_type(text: str) -> tuple[str, GgmlType]:
    pattern, _, name = text.rpartition("=")
    if not pattern:
        raise ArgumentError(f"a tensor type is written REGEX=TYPE, not {text!r:.80}")
    return pattern, parse_tensor_type(name)


def _layers(lists: list[str]) -> set[int]:
    try:
        return {int(number) for text in lists for number in text.split(",")}
    except ValueError:
        raise ArgumentError(f"--prune-layers takes numbers and commas, not {','.join(lists)!r:.80}") from None


def _importance(args: argparse.Namespace) -> tuple[dict[str, Floats], dict[str, Any]]:
    """The chosen entries, and the keys that record where they came from."""
    included, excluded = args.include_weights, args.exclude_weights
    if (included and excluded) or ((included or excluded) and not args.imatrix):
        raise ArgumentError("--include-weights and --exclude-weights need --imatrix, and exclude each other")
    if not args.imatrix:
        return {}, {}
    matrix = read_importance(args.imatrix)
    means = {
        name: values
        for name, values in matrix.means().items()
        if any(part in name for part in included or [""]) and not any(part in name for part in excluded)
    }
    if not means:
        raise ArgumentError(f"no entry of {args.imatrix} is left to use")
    keys: dict[str, Any] = {"file": args.imatrix.name, "entries_count": len(means)}
    keys |= {"dataset": os.path.basename(matrix.datasets[0])} if matrix.datasets else {}
    keys |= {"chunks_count": matrix.chunk_count} if matrix.chunk_count > 0 else {}
    return means, {f"quantize.imatrix.{key}": value for key, value in keys.items()}


def _options(args: argparse.Namespace, recipe: Recipe | None, threads: int) -> QuantizeOptions:
    typed = args.tensor_type + [word for path in args.tensor_type_file for word in read_text(path).split()]
    output, embedding = (
        None if name is None else parse_tensor_type(name)
        for name in (args.output_tensor_type, args.token_embedding_type)
    )
    if recipe is None and (typed or args.imatrix or output is not None or embedding is not None):
        raise ArgumentError(f"{_COPY} changes no tensor, so it takes neither types nor an importance matrix")
    importance, keys = _importance(args)
    return QuantizeOptions(
        recipe,
        pure=args.pure,
        allow_requantize=args.allow_requantize,
        leave_output=args.leave_output_tensor,
        output_type=output,
        embedding_type=embedding,
        tensor_types=[_tensor_type(text) for text in typed],
        importance=importance,
        overrides=keys | given_overrides(args),
        pruned_layers=_layers(args.prune_layers),
        keep_split=args.keep_split,
        threads=threads,
    )


def _line(choice: TypeChoice) -> str:
    tensor = choice.entry.tensor
    before = f"{' x '.join(map(str, tensor.shape)):>18} {tensor.type.name:>7} {tensor.nbytes / 2**20:9.2f} MiB"
    return f"{choice.entry.name:36} {before} -> {choice.type.name:>7} {choice.nbytes / 2**20:9.2f} MiB\n"


def _quantize(args: argparse.Namespace) -> None:
    model, output, recipe, threads = _positionals(args.words)
    options = _options(args, recipe, threads)
    quantization = Quantization(model_source(model, hub_options(args)), options)
    if args.dry_run:
        write("".join(map(_line, quantization.choices)))
        if reason := quantization.missing_importance():
            note(f"warning: {reason}")
    else:
        folder = Path(model) if os.path.isdir(model) else Path(model).parent if os.path.exists(model) else Path()
        name = recipe.name if recipe else _COPY
        target = folder / f"ggml-model-{name}.gguf" if output is None else output_path(output)
        for path in quantization.write(target, [Path(p) for p in (args.imatrix, *args.tensor_type_file) if p]):
            note(f"Wrote {path} as {name}")
    write(quantization.summary() + "\n")


def main(argv: Sequence[str] | None = None) -> int:
    return _parser().run(argv, _quantize)
