"""Renders a checked conversation with a chat template."""

from pyllama.common.chat.adapt import ALL_REPAIRS, adapted, repairs_for
from pyllama.common.chat.capabilities import QUESTION, capabilities_of, marking_template
from pyllama.common.chat.fields import Json
from pyllama.common.chat.images import as_parts, has_marks, numbered
from pyllama.common.chat.repairs import ALL_ANSWERED
from pyllama.common.chat.request import Conversation
from pyllama.common.chat.templates import compiled
from pyllama.common.chat.thinking import with_thinking
from pyllama.common.chat.tool_capabilities import ToolCapabilities
from pyllama.common.chat.tool_schemas import fitted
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
        if chat.tools and native and native.lists_tools:
            chat = chat._replace(tools=fitted(self._template, chat.tools))
        needed = repairs_for(self._template, bool(chat.tools), native)
        if not prompt and "tool_calls" in chat.messages[-1]:  # the prompt is to end with them
            needed -= {ALL_ANSWERED}
        refusals = []
        # No sample can foresee all that a template refuses. The last resort writes calls and results as text.
        for calls, repairs in ((native, needed), (native, needed | ALL_REPAIRS), (None, ALL_REPAIRS)):
            try:
                return self._text(adapted(chat, self._capabilities, calls, repairs), prompt)
            except TemplateLimitError:
                raise
            except TemplateError as error:
                refusals.append(error)
        raise refusals[0]

    def _text(self, chat: Conversation, prompt: bool) -> str:
        vocab, capabilities = self._vocab, self._capabilities
        names = {f"{role}_token": vocab.texts[t] for role, t in vocab.roles.tokens.items() if t != NO_TOKEN}
        variables = (
            names | with_thinking(self._template, chat.variables) | {"tools": chat.tools or capabilities.no_tools}
        )
        text, end = self._rendered(chat.messages, prompt, variables), capabilities.end_of_turn
        if prompt and end and chat.messages[-1]["role"] == "tool" and text.rstrip().endswith(end):
            # Gemma 4's ends the turn after a call that has content, and then opens no other.
            ended, opened = (
                self._rendered([QUESTION], one, variables | {"tools": capabilities.no_tools}) for one in (False, True)
            )
            text += opened.removeprefix(ended) if opened.startswith(ended) and ended.rstrip().endswith(end) else ""
        return text

    def _rendered(self, messages: list[Json], prompt: bool, variables: Json) -> str:
        """Few templates show the images of other roles than the user, so those stay marks in the text."""
        own = [at for at, one in enumerate(messages) if one["role"] == "user" and has_marks(one["content"])]
        if not own or not (template := marking_template(self._template)):
            return self._render(self._capabilities.shaped(messages, variables), prompt, variables)
        messages, marks = messages.copy(), []
        for at in own:
            parts, more = as_parts(messages[at]["content"])
            messages[at] = messages[at] | {"content": parts}
            marks += more
        return numbered(compiled(template)(self._capabilities.shaped(messages, variables), prompt, variables), marks)
