"""llama-cpp-python's chat handlers for images. Here one only names a projector, whose file says what it is."""

import os
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from pyllama.common.hub.locate import HubOptions, hub_files
from pyllama.errors import ArgumentError
from pyllama.files import StrPath
from pyllama.runtime.params import checked_path

# Vicuna's turns, with an image on a line of its own, as LLaVA was trained.
_LLAVA = (
    "{% if messages[0].role != 'system' %}A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions. {% endif %}"
    "{% for message in messages %}{{ '' if message.role == 'system' else message.role.upper() + ': ' }}"
    "{% for part in ([{'text': message.content}] if message.content is string else message.content) %}"
    "{{ '<image>\\n' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
# ChatML, with ### to end a turn, and a message's images before its text.
_OBSIDIAN = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% set parts = [{'type': 'text', 'text': message.content}] if message.content is string else message.content %}"
    "{% for part in parts if part.type == 'image' %}<image>{% endfor %}"
    "{% for part in parts if part.type == 'text' %}{{ part.text }}{% endfor %}"
    "{{ '\\n###\\n' if message.role == 'system' else '###\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


class MTMDChatHandler:
    template: ClassVar[str | None] = None  # for a model that has none

    def __init__(self, clip_model_path: StrPath, verbose: bool = True, use_gpu: bool = True) -> None:
        self.clip_model_path, self.verbose, self.use_gpu = checked_path(clip_model_path), verbose, use_gpu
        if not os.path.exists(self.clip_model_path):
            raise ArgumentError(f"clip_model_path is {self.clip_model_path}, which does not exist")

    @classmethod
    def from_pretrained(
        cls,
        repo_id: str,
        filename: str,
        local_dir: StrPath | None = None,
        local_dir_use_symlinks: bool | str = "auto",
        cache_dir: StrPath | None = None,
        **options: Any,
    ) -> Self:
        """`filename` may be a glob."""
        return cls(hub_files(repo_id, [filename], local_dir, cache_dir, HubOptions(must_run=False)), **options)

    def __call__(self, *, llama: Any, messages: Sequence[Any], **options: Any) -> Any:
        return llama._answer_for(self, llama._chat_call(messages, **options))


class Llava15ChatHandler(MTMDChatHandler):
    template = _LLAVA


class Llava16ChatHandler(Llava15ChatHandler):
    pass


class ObsidianChatHandler(Llava15ChatHandler):
    template = _OBSIDIAN

    def __call__(self, *, llama: Any, messages: Sequence[Any], **options: Any) -> Any:
        """The reply also stops at ###, which is no token of its own."""
        given = options.get("stop") or []
        stop = [*given, "###"] if isinstance(given, list | tuple) else [given, "###"]
        return super().__call__(llama=llama, messages=messages, **options | {"stop": stop})


class Qwen25VLChatHandler(MTMDChatHandler):
    pass


class Gemma3ChatHandler(MTMDChatHandler):
    template = "gemma"
