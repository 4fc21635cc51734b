"""Rewrites a model with other weight types, a few rows at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from pyllama.backends.cpu import CpuBackend
from pyllama.backends.cpu.encoder import encode
from pyllama.convert.output import as_shards, write_files
from pyllama.convert.quantize.choice import QuantizeOptions, TypeChoice, choose_types
from pyllama.convert.source import SourceModel, layer_of
from pyllama.core.loading.layout import GivenContents, Layout
from pyllama.errors import ArgumentError, ModelFileError
from pyllama.ggml.gguf.metadata import Metadata
from pyllama.ggml.gguf.writer import PlannedFile, PlannedTensor
from pyllama.ggml.quants import FORMATS, Plain
from pyllama.ggml.types import Floats
from pyllama.models.layouts.ollama import mend_ollama_layout

_QUANTIZATION_VERSION = 2


def _by_stored_name(importance: Mapping[str, Floats], source: SourceModel) -> dict[str, Floats]:
    """A matrix has the names that a loaded model gives its tensors, which Ollama's files may not."""
    tensors = {entry.name: entry.tensor for entry in source.entries}
    mend_ollama_layout(layout := Layout(GivenContents(Metadata(source.keys), dict(source.keys), tensors), {}))
    return {layout.stored_names.get(name, name): values for name, values in importance.items()}


class Quantization:
    """A plan for quantizing a model. Making one decides and checks everything, and reads no weights."""

    def __init__(self, source: SourceModel, options: QuantizeOptions) -> None:
        if source.keys.get("general.type") == "imatrix" or not source.entries:
            raise ModelFileError(f"{source.files[0]} holds no weights to quantize")
        if options.importance:
            options = replace(options, importance=_by_stored_name(options.importance, source))
        n_layers = 1 + max(layer_of(entry.name) for entry in source.entries)
        made = {"general.file_type": options.recipe.number} if options.recipe else {}
        made["general.quantization_version"] = _QUANTIZATION_VERSION
        self._source = source.with_overrides({**made, **options.overrides}).without_layers(options.pruned_layers)
        self._options = options
        _ = PlannedFile(self._source.keys, []).nbytes  # refuses a key that cannot be written
        self.choices = choose_types(self._source, n_layers, options)

    def missing_importance(self) -> str | None:
        """Why this cannot be written, if that is so."""
        lacking = next((choice for choice in self.choices if choice.lacks_importance), None)
        if lacking is None:
            return None
        cure = "the one given has no entry for it" if self._options.importance else "make one with llama-imatrix"
        return f"{lacking.entry.tensor.name} would be {lacking.type.name}, which needs an importance matrix; {cure}"

    def summary(self) -> str:
        """Sizes, and the bits a weight that they come to."""
        tensors = [choice.entry.tensor for choice in self.choices]
        weights = sum(tensor.size for tensor in tensors)
        sizes = {"model": sum(t.nbytes for t in tensors), "quant": sum(choice.nbytes for choice in self.choices)}
        lines = [
            f"{name} size = {n / 2**20:.2f} MiB ({8 * n / weights:.2f} bits a weight)" for name, n in sizes.items()
        ]
        if fallbacks := sum(choice.fell_back for choice in self.choices):
            lines.append(f"{fallbacks} of {len(tensors)} tensors have rows that do not fit their type, and got another")
        return "\n".join(lines)

    def write(self, target: Path, other_inputs: Sequence[Path] = ()) -> list[Path]:
        """The files written. With `keep_split`, `target` is the start of their names."""
        if reason := self.missing_importance():
            raise ArgumentError(reason)
        source, backend = self._source, CpuBackend(self._options.threads)
        planned = [(choice.entry.shard, self._planned(choice, backend)) for choice in self.choices]
        if self._options.keep_split:
            shards = [[tensor for at, tensor in planned if at == shard] for shard in range(source.n_shards)]
            files = as_shards(Path(str(target).removesuffix(".gguf")), source.keys, shards)
        else:
            files = {target: PlannedFile(source.keys, [tensor for _, tensor in planned])}
        write_files(files, [*source.files, *other_inputs])
        return list(files)

    def _planned(self, choice: TypeChoice, backend: CpuBackend) -> PlannedTensor:
        tensor, name = choice.entry.tensor, choice.entry.name
        # Floats that keep their type pass through the encoder too, which refuses a NaN.
        if choice.type == tensor.type and not (self._options.recipe and isinstance(FORMATS.get(tensor.type), Plain)):
            return PlannedTensor.copy_of(tensor, name)
        pieces = partial(encode, backend, tensor, choice.type, choice.importance)
        return PlannedTensor(name, tensor.shape, choice.type, pieces)
