"""The table of architectures in docs/models.md. `python -m tests.support.model_table` rewrites it."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks import pages
from pyllama.convert.hf.converter import folder_architecture
from pyllama.models import all_architectures
from tests.support import architectures, embedders, encoder_models, tiny_encoders


def _converted_to(config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return folder_architecture(Path(folder)).name


def oracles():
    """By architecture, where its small model's expected results come from. transformers goes first."""
    files = [case for name, case in architectures.CASES.items() if name not in architectures.CHECKPOINTS]
    found = {
        case.architecture: "llama.cpp" for case in (*files, *embedders.FILES.values(), *embedders.DIFFUSION.values())
    }
    checkpoints = architectures.CHECKPOINTS.values()
    found |= {_converted_to(case.config): "llama.cpp" for case in checkpoints if case.shapes}
    configs = [case.config for case in checkpoints if not case.shapes]
    configs += [*embedders.CONFIGS.values(), *encoder_models.CONFIGS.values(), *tiny_encoders.CONFIGS.values()]
    return found | dict.fromkeys(map(_converted_to, configs), "transformers")


def table():
    checked, rows = oracles(), []
    for kind in sorted(all_architectures(), key=lambda kind: kind.name):
        summary = sys.modules[kind.__module__].__doc__.partition("\n")[0].removesuffix(".")
        classes = ", ".join(f"`{name}`" for name in vars(kind).get("hf_classes", ()))
        rows.append([f"`{kind.name}`", summary, classes, checked[kind.name]])
    return pages.table(["GGUF name", "Runs", "Converts from", "Checked against"], rows, text_columns=4)


if __name__ == "__main__":
    pages.replace_section("models.md", "models", table())
