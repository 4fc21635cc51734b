"""The prompts of llama.cpp's /completion. Any text may come in an object, with images beside it."""

from functools import partial
from itertools import groupby
from typing import Any

from pyllama.common.chat.images import ImageSource
from pyllama.common.generation.prompt import MARKER, MediaCell, MediaStart, Prompt, as_tokens
from pyllama.common.prompts import prompt_with_images, raw_prompt
from pyllama.core.tokenizer import Vocab
from pyllama.errors import field_errors

from ...errors import Json, invalid
from ...images import require_few
from ...prompts import PromptField, several, tokens_of
from ...service import Service


def _text(given: Any, place: str) -> Any:
    if isinstance(given, dict) and not isinstance(given := given.get("prompt_string"), str):
        raise invalid(f"{place}.prompt_string", "should be a text")
    return given


def _sources(given: Any, place: str) -> list[ImageSource]:
    if not isinstance(given, dict) or (files := given.get("multimodal_data")) is None:
        return []
    if not isinstance(files, list) or not all(isinstance(file, str) for file in files):
        raise invalid(f"{place}.multimodal_data", "should be a list of files in base64")
    urls = (file if file.startswith("data:") else f"data:;base64,{file}" for file in files)
    return [ImageSource(url, f"{place}.multimodal_data[{at}]") for at, url in enumerate(urls)]


def completion_prompts(service: Service, given: PromptField | Json) -> list[Prompt]:
    is_list = isinstance(given, list)
    items = given if isinstance(given, list) else [given]
    objects = {at: f"prompt[{at}]" if is_list else "prompt" for at, one in enumerate(items) if isinstance(one, dict)}
    texts = [_text(one, objects.get(at, "")) for at, one in enumerate(items)]
    images = {at: found for at, place in objects.items() if (found := _sources(items[at], place))}
    places = [source.where for sources in images.values() for source in sources]
    prompts, opening = several(texts if is_list else texts[0], "prompt"), partial(raw_prompt, service.model)
    if places and any(type(one) is int for one in items):
        raise invalid(places[0], "a prompt with images cannot be part of a list of tokens")
    require_few(places)
    with service.request_images("prompt") as sight:

        def tokens(at: int) -> Prompt:
            if at not in images:
                return tokens_of(service.vocab, prompts[at], "prompt", opening)
            if not sight:
                raise invalid(places[0], "this is an image, but this model has no vision projector (mmproj)")
            parts = sight.all_parts(images[at])
            with field_errors(f"{objects[at]}.prompt_string"):
                return prompt_with_images(service.vocab, texts[at], parts)

        return list(map(tokens, range(len(prompts))))


def prompt_text(vocab: Vocab, prompt: Prompt) -> str:
    """With a marker for each chunk of an image."""
    runs = ((is_text, list(run)) for is_text, run in groupby(prompt, lambda cell: not isinstance(cell, MediaCell)))
    return "".join(
        vocab.detokenize(as_tokens(run), False, True).decode(errors="replace")
        if is_text
        else MARKER * sum(isinstance(cell, MediaStart) for cell in run)
        for is_text, run in runs
    )
