"""Chooses a template, and compiles it once."""

import logging
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from pyllama.common.chat.fields import Json
from pyllama.core.chat.builtin_templates import BUILTIN_TEMPLATES
from pyllama.core.model import Model
from pyllama.errors import TemplateError

log = logging.getLogger(__name__)

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_KEY = "tokenizer.chat_template"

Render = Callable[[list[Json], bool, Json], str]  # from messages, add_generation_prompt and the other variables


def choose_template(model: Model, name_or_source: str | None, with_tools: bool = False) -> str:
    """Resolve a built-in name or Jinja source to a template for ChatFormat. None stands for the model's own."""
    if name_or_source is not None:
        return _known(name_or_source)
    for key in (f"{_KEY}.tool_use", _KEY) if with_tools else (_KEY, f"{_KEY}.tool_use"):
        if own := model.metadata.string(key, ""):
            return own
    if model.loaded_architecture and model.architecture.encoder:
        raise TemplateError(f"a {model.architecture.name} model answers one text, and has no chat template")
    log.warning("this model has no chat template, so ChatML is used")
    return CHATML


def _known(template: str) -> str:
    if not isinstance(template, str):
        raise TemplateError(f"a chat template is a name or Jinja source, not {type(template).__name__}")
    if template.strip() in BUILTIN_TEMPLATES:
        return template.strip()
    if "{{" not in template and "{%" not in template:
        raise TemplateError(
            f"{template!r:.60} is neither Jinja nor a built-in chat template: {', '.join(BUILTIN_TEMPLATES)}"
        )
    return template


@lru_cache(maxsize=16)
def compiled(template: str) -> Render:
    if builtin := BUILTIN_TEMPLATES.get(_known(template)):
        return lambda messages, prompt, _: builtin.render([(m["role"], m["content"] or "") for m in messages], prompt)
    from pyllama.core.chat.template import ChatTemplate  # Jinja is slow to import

    jinja = ChatTemplate(template)
    unset: dict[str, Any] = {"tools": None, "documents": None}
    return lambda messages, prompt, variables: jinja.render(messages, prompt, **unset | variables)
