"""A Hugging Face model folder: its config.json and its tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pyllama.convert.hf.quantized import Joiner, Native, quantization_settings
from pyllama.convert.hf.tensor_files import Safetensors
from pyllama.convert.json_files import read_config, read_json
from pyllama.errors import ModelFileError
from pyllama.ggml.types import Array, GgmlType


class Checkpoint(Safetensors):
    """A weight that is stored in several tensors, such as codes and scales, counts as one."""

    def __init__(self, folder: Path, defaults: Mapping[str, Any] | None = None) -> None:
        self.folder, self.config = folder, read_config(folder / "config.json", defaults)
        settings = quantization_settings(folder, self.config)
        super().__init__(self._weight_files())
        self._joined: dict[str, Any] = Joiner(self, settings).joined()
        if "vision_lora" in self.config or self.config.get("model_type") == "phi4_multimodal":
            self._merge_vision_lora()
        self.shapes |= {name: weight.shape for name, weight in self._joined.items()}

    def _merge_vision_lora(self) -> None:
        """Any other adapter among the weights, such as one for speech, is left out."""
        from pyllama.convert.hf.vision_lora import merged_weights

        self._joined |= merged_weights(self.folder, self.config, self._weight_files())
        parts = [name for name in self.shapes if name.replace(".base_layer.", ".") in self._joined or ".lora_" in name]
        for name in parts:
            del self.shapes[name]

    def stored_type(self, name: str) -> GgmlType:
        return self._joined[name].type if name in self._joined else super().stored_type(name)

    def read(self, name: str, rows: slice = slice(None)) -> Array:
        """MXFP4 rows are bytes, as ggml has them."""
        return self._joined[name].read(rows) if name in self._joined else super().read(name, rows)

    def native(self, name: str) -> Native | None:
        return self._joined[name].native if name in self._joined else None

    def _weight_files(self) -> list[Path]:
        if index := read_json(self.folder / "model.safetensors.index.json").get("weight_map"):
            names = sorted({str(name) for name in index.values()}) if isinstance(index, dict) else [""]
            if any(not name or Path(name).name != name for name in names):
                raise ModelFileError(f"the weight_map in {self.folder} must name files of that folder")
            return [self.folder / name for name in names]
        files = sorted(self.folder.glob("model*.safetensors")) or sorted(self.folder.glob("*.safetensors"))
        if not files:
            raise ModelFileError(f"{self.folder} has no .safetensors files; PyTorch .bin files cannot be read")
        return files
