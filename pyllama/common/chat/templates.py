"""Chooses a template, and compiles it once."""

import json
import logging
import time
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING

from pyllama.common.chat.fields import Json
from pyllama.core.chat.builtin_templates import BUILTIN_TEMPLATES
from pyllama.core.model import Model
from pyllama.errors import TemplateError

if TYPE_CHECKING:
    from pyllama.core.chat.template import ChatTemplate

log = logging.getLogger(__name__)

CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_KEY = "tokenizer.chat_template"
_DATES = {"date_string": "%d %b %Y", "datetime": "%b %d %Y"}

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


def variables_of(template: str) -> frozenset[str]:
    """The names of the variables that a template may read."""
    return frozenset() if _known(template) in BUILTIN_TEMPLATES else _jinja(template).variables


def acts_on(template: str, text: str, is_sign: Callable[[str], bool]) -> bool:
    """Whether a template may do more than copy some signs in `text`. `is_sign` says if a string has any of them."""
    if _known(template) in BUILTIN_TEMPLATES:
        return False
    jinja = _jinja(template)
    return jinja.escapes or any(is_sign(pattern) and pattern in text for pattern in jinja.patterns)


def compiled(template: str) -> Render:
    if builtin := BUILTIN_TEMPLATES.get(_known(template)):
        return lambda messages, prompt, _: builtin.render([(m["role"], m["content"] or "") for m in messages], prompt)
    jinja = _jinja(template)

    def render(messages: list[Json], prompt: bool, variables: Json) -> str:
        defaults: Json = {"tools": None, "documents": None}
        defaults |= {name: time.strftime(form) for name, form in _DATES.items() if name in jinja.variables}
        if "functions" in jinja.variables and "tools" not in jinja.variables:
            tools = variables.get("tools")
            defaults["functions"] = json.dumps(tools, ensure_ascii=False, indent=2) if tools else ""
        return jinja.render(messages, prompt, **defaults | variables)

    return render


@lru_cache(maxsize=16)
def _jinja(source: str) -> "ChatTemplate":
    from pyllama.core.chat.template import ChatTemplate  # Jinja is slow to import

    return ChatTemplate(source)
