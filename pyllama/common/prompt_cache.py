"""The file of --prompt-cache, which keeps a prompt's KV cache from one run to the next."""

import logging
from pathlib import Path
from typing import Literal

from pyllama.common.generation import Engine, GenerationParams, Reply
from pyllama.common.generation.prompt import Prompt, has_media, text_end
from pyllama.core.memory.pages import common_length
from pyllama.files import check_output, output_path
from pyllama.runtime.state import ALL_SEQUENCES, load_prompt_file, save_state_file

log = logging.getLogger(__name__)

Saves = Literal["nothing", "the first prompt", "everything"]


class PromptCache:
    """The saved state of a context of one sequence. A file that cannot be loaded raises, and is not replaced."""

    def __init__(self, path: Path, saves: Saves, engine: Engine) -> None:
        self._path, self._saves, self._engine = path, saves, engine
        self._saved: list[int] = []
        if saves != "nothing":
            check_output(path, {})  # loading it says more exactly what is wrong with a file of another kind
        if path.exists() and (path.is_dir() or path.stat().st_size):
            engine.restore(0, self._load)
        log.info("%s holds %d tokens", path, len(self._saved))

    def _load(self, _sequence: int) -> list[int]:
        self._saved = load_prompt_file(self._engine.context, self._path, ALL_SEQUENCES)
        return self._saved

    def _save(self, _sequence: int, tokens: list[int]) -> None:
        if common_length(self._saved, tokens) < len(tokens):  # after a shift there may be less than the file has
            save_state_file(self._engine.context, output_path(str(self._path)), ALL_SEQUENCES, tokens)
            self._saved = tokens

    def keep_prompt(self, prompt: Prompt) -> Reply | None:
        """If the prompt is to be saved, prefill and save it, and say how the prefill went. It stops at an image."""
        prompt = prompt[: text_end(prompt, 0, len(prompt))]
        if self._saves == "nothing":
            return None
        if self._saves == "the first prompt":
            self._saves = "nothing"
        if common_length(self._saved, prompt) == len(prompt):
            return None
        [prefill] = self._engine.run([(prompt, GenerationParams(max_tokens=0))])
        self._engine.export(prompt, self._save)
        return prefill

    def keep_reply(self, tokens: Prompt) -> None:
        if self._saves == "everything" and not has_media(tokens):
            self._engine.export(tokens, self._save)
