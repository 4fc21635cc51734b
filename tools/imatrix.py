"""llama-imatrix: collects an importance matrix from a text, or merges, converts or summarizes existing ones."""

import argparse
import glob
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path

from pyllama import progress
from pyllama.common.evaluation.chunks import SMALLEST_CHUNK, USUAL_CHUNK_SIZE, separate_chunks
from pyllama.common.evaluation.imatrix import ImatrixCollector, layer_statistics, require_same_model, weight_statistics
from pyllama.common.evaluation.perplexity import Estimate, surprise_by_chunk
from pyllama.convert.quantize.imatrix_file import (
    IMPORTANCE_FILE,
    ImportanceMatrix,
    read_importance,
    write_importance,
    write_importance_dat,
)
from pyllama.errors import ArgumentError
from pyllama.files import check_output

from .chunk_report import print_perplexity
from .console import note, write
from .flags.model import add_context_flags, add_model_flags, chunk_context, context_params, input_files, load_model
from .flags.mpi import run_model_tool
from .flags.parser import Parser, file_list, integer_from, switch
from .flags.source import model_path
from .flags.text import add_corpus_flags, corpus_text

log = logging.getLogger("pyllama.imatrix")

_WRITERS = {"gguf": write_importance, "dat": write_importance_dat}
_USUAL_OUTPUT, _USUAL_FREQUENCY = Path("imatrix.gguf"), 10
_FOR_COLLECTING = ("chunks", "from_chunk", "output_frequency", "save_frequency", "process_output", "parse_special")
_FOR_WRITING = ("file", "prompt", "output_file", "output_format")


def _parser() -> Parser:
    parser = Parser("llama-imatrix", "Collect an importance matrix, with which llama-quantize loses less.")
    add_model_flags(parser.add_argument_group("model"))
    group = parser.add_argument_group("text")
    add_corpus_flags(group)
    add = group.add_argument
    add("--chunk", "--from-chunk", dest="from_chunk", type=integer_from(0), metavar="N", help="skip the first N chunks")
    add("--parse-special", action="store_true", help="read control tokens that are spelled out in the text")
    switch(group, "--ppl", "--no-ppl", True, "print the perplexity too (default)")
    add = parser.add_argument_group("matrix").add_argument
    add(
        "-o", "--output", "--output-file", dest="output_file", type=Path, metavar="FILE", help="(default: imatrix.gguf)"
    )
    add("--output-format", choices=_WRITERS, help="dat is the form from before GGUF (default: gguf)")
    add("-ofreq", "--output-frequency", type=integer_from(1), metavar="N", help="write every N chunks (default: 10)")
    add("--save-frequency", type=integer_from(0), metavar="N", help="keep a copy, FILE.at_CHUNKS, every N chunks")
    add("--process-output", action="store_true", help="collect for the output matrix too")
    add(
        "--in-file", type=file_list, action="extend", default=[], metavar="FILE,...", help="matrices to add; repeatable"
    )
    add("--show-statistics", action="store_true", help="summarize the matrices of --in-file, and write nothing")
    size_help = f"tokens in a chunk (default: {USUAL_CHUNK_SIZE})"
    add_context_flags(parser.add_argument_group("context"), SMALLEST_CHUNK, size_help)
    return parser


@dataclass(frozen=True)
class _ImatrixOutput:
    path: Path
    format: str
    inputs: dict[Path, str]  # that it must not replace

    def write(self, matrix: ImportanceMatrix, suffix: str = "") -> None:
        target = Path(f"{self.path}{suffix}")
        check_output(target, self.inputs, IMPORTANCE_FILE)
        _WRITERS[self.format](target, matrix)
        log.info("wrote %s after %d chunks", target, matrix.chunk_count)

    def finish(self, matrix: ImportanceMatrix) -> None:
        self.write(matrix)
        if idle := [name for name, entry in matrix.entries.items() if not entry.counts.all()]:
            log.warning(
                "%d weights, such as %s, have experts that no token went to; read more text", len(idle), idle[0]
            )
        note(f"Wrote {self.path}: {len(matrix.entries)} weights, {matrix.chunk_count} chunks")


def _output(args: argparse.Namespace, model: Path | None) -> _ImatrixOutput:
    inputs = input_files(args, model)
    output = _ImatrixOutput(args.output_file or _USUAL_OUTPUT, args.output_format or "gguf", inputs)
    check_output(output.path, inputs, IMPORTANCE_FILE)
    if args.save_frequency:
        for copy in output.path.parent.glob(f"{glob.escape(output.path.name)}.at_[0-9]*"):
            if copy.suffix.removeprefix(".at_").isdecimal():
                check_output(copy, inputs, IMPORTANCE_FILE)
    if not args.output_format and output.path.suffix != ".gguf":
        log.warning("%s is written as GGUF, despite its name; --output-format dat gives the old form", output.path)
    return output


def _collect(args: argparse.Namespace, text: str, earlier: ImportanceMatrix | None) -> None:
    path = model_path(args)
    size = args.ctx_size or USUAL_CHUNK_SIZE
    output, model = _output(args, path), load_model(args, path, context_params(args, size))
    if earlier:
        require_same_model(earlier, model)
    tokens = model.vocab.tokenize(text, add_special=True, parse_special=args.parse_special)
    chunks = separate_chunks(tokens, size, args.chunks, args.from_chunk or 0)
    context = chunk_context(args, model, chunks.size)
    collector = ImatrixCollector(context, args.file, args.process_output, earlier)

    def saved_on_the_way(surprises: Iterable[Estimate]) -> Iterator[Estimate]:
        for surprise in surprises:
            collector.end_chunk()
            if collector.chunk_count % (args.output_frequency or _USUAL_FREQUENCY) == 0:
                output.write(collector.matrix())
            if args.save_frequency and collector.chunk_count % args.save_frequency == 0:
                output.write(collector.matrix(), f".at_{collector.chunk_count}")
            yield surprise

    if args.ppl:
        print_perplexity(saved_on_the_way(surprise_by_chunk(context, chunks)), chunks)
    else:
        for done, _ in enumerate(saved_on_the_way(surprise_by_chunk(context, replace(chunks, scored=0))), 1):
            progress.report("Reading the text", done, chunks.count)
    output.finish(collector.matrix())


def _show_statistics(matrix: ImportanceMatrix) -> None:
    weights = weight_statistics(matrix)
    lines = [
        f"Layer  {'Tensor':<20} {'Σ(Act²)':>12} {'Min':>9} {'Max':>12} {'μ':>9} {'σ':>9} {'% Active':>8} {'N':>7} "
        f"{'Entropy':>8} {'E (norm)':>8} {'ZD':>7} {'CosSim':>7}"
    ]
    lines += [
        f"{'-' if w.layer is None else w.layer:>5}  {w.kind:<20} {w.total:12.2f} {w.min:9.4f} {w.max:12.4f} "
        f"{w.mean:9.2f} {w.deviation:9.2f} {w.active_share:8.2%} {w.columns:7d} {w.entropy:8.4f} "
        f"{w.entropy_share:8.2%} {w.high_share:7.2%} {w.similarity:7.4f}"
        for w in weights
    ]
    lines += ["", f"Layer {'μΣ(Act²)':>12} {'μZD':>9} {'μCosSim':>8}"]
    lines += [
        f"{s.layer:5d} {s.total:12.2f} {s.high_share:9.4%} {s.similarity:8.4f}" for s in layer_statistics(weights)
    ]
    write("\n".join(lines) + "\n")


def _refuse(args: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(args, name):
            raise ArgumentError(f"--{name.replace('_', '-')} {reason}")


def _run(args: argparse.Namespace) -> None:
    if args.show_statistics:
        _refuse(args, _FOR_WRITING + _FOR_COLLECTING, "cannot be given with --show-statistics")
        if not args.in_file:
            raise ArgumentError("--show-statistics needs a matrix: --in-file FILE")
    text = corpus_text(args)
    matrices = (read_importance(path, args.ctx_size or USUAL_CHUNK_SIZE) for path in args.in_file)
    earlier = reduce(ImportanceMatrix.merged, matrices) if args.in_file else None
    if text is not None:
        _collect(args, text, earlier)
    elif earlier is None:
        raise ArgumentError("give a text with -f, or a matrix with --in-file")
    elif args.show_statistics:
        _show_statistics(earlier)
    else:
        _refuse(args, _FOR_COLLECTING, "needs a text: -f FILE")
        _output(args, Path(args.model) if args.model else None).finish(earlier)


def main(argv: Sequence[str] | None = None) -> int:
    return run_model_tool(_parser(), argv, _run)
