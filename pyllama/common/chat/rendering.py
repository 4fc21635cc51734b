"""Renders a checked conversation with a chat template."""

from pyllama.common.chat.adapt import adapted, completed
from pyllama.common.chat.capabilities import capabilities_of, marking_template
from pyllama.common.chat.fields import Json
from pyllama.common.chat.images import as_parts, has_marks, numbered
from pyllama.common.chat.request import Conversation
from pyllama.common.chat.templates import compiled
from pyllama.common.chat.thinking import with_thinking
from pyllama.common.chat.tool_capabilities import ToolCapabilities
from pyllama.core.chat.budget import TemplateLimitError
from pyllama.core.tokenizer.special import NO_TOKEN
from pyllama.core.tokenizer.vocab import Vocab
from pyllama.errors import TemplateError


class Renderer:
    """A chat template, with the special tokens' variables that a vocabulary gives it."""

    def __init__(self, vocab: Vocab, template: str) -> None:
        self._vocab, self._template, self._render = vocab, template, compiled(template)
        self._capabilities = capabilities_of(template)

    def text(self, chat: Conversation, native: ToolCapabilities | None, prompt: bool) -> str:
        """Adapt the conversation to the template and render it. `prompt` is add_generation_prompt."""
        vocab = self._vocab
        chat = adapted(chat, self._capabilities, native)
        names = {f"{role}_token": vocab.texts[t] for role, t in vocab.roles.tokens.items() if t != NO_TOKEN}
        variables = (
            names | with_thinking(self._template, chat.variables) | {"tools": chat.tools or self._capabilities.no_tools}
        )
        try:
            text = self._rendered(chat.messages, prompt, variables)
        except TemplateError as error:
            if isinstance(error, TemplateLimitError) or completed(chat.tools) == chat.tools:
                raise
            text = self._rendered(chat.messages, prompt, variables | {"tools": completed(chat.tools)})
        return text

    def _rendered(self, messages: list[Json], prompt: bool, variables: Json) -> str:
        """Few templates show the images of other roles than the user, so those stay marks in the text."""
        own = [at for at, one in enumerate(messages) if one["role"] == "user" and has_marks(one["content"])]
        if not own or not (template := marking_template(self._template)):
            return self._render(self._capabilities.shaped(messages), prompt, variables)
        messages, marks = messages.copy(), []
        for at in own:
            parts, more = as_parts(messages[at]["content"])
            messages[at] = messages[at] | {"content": parts}
            marks += more
        return numbered(compiled(template)(self._capabilities.shaped(messages), prompt, variables), marks)
