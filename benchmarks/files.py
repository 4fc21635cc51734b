"""The model files that benchmarks run. They are made once, and kept."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "build" / "models"
REPOSITORIES = {
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "GPT-2": "openai-community/gpt2",
}


def tool(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def run(name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [tool(name), *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(done.stderr)
    return done


def quantized(name: str, source: object, type: str, *flags: object) -> Path:
    path = FOLDER / f"{name}.gguf"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        run("llama-quantize", *flags, source, path, type)
    return path


def model(size: str, type: str) -> Path:
    return quantized(f"{size}-{type}", REPOSITORIES[size], type)
