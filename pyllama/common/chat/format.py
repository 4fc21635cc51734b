"""Turns a chat request into the tokens of a prompt, and all that is needed to generate and read its reply."""

from dataclasses import dataclass, replace

from pyllama.common.chat.capabilities import capabilities_of
from pyllama.common.chat.escaping import guarded, is_control, trusted
from pyllama.common.chat.grammar import reply_constraint
from pyllama.common.chat.images import ChatImages, Sight
from pyllama.common.chat.parser import ReplyParser
from pyllama.common.chat.prefill import Prefill, earlier, require_continuable
from pyllama.common.chat.rendering import Renderer
from pyllama.common.chat.request import ChatRequest, Conversation, checked
from pyllama.common.chat.syntax.description import ReplyForm
from pyllama.common.chat.syntax.learn_layout import layout_after, layout_of
from pyllama.common.chat.syntax.markup import before, is_tag
from pyllama.common.chat.syntax.written import HERMES
from pyllama.common.chat.tool_capabilities import ToolCapabilities, tool_capabilities_of
from pyllama.common.chat.tools import ReplyConstraints
from pyllama.common.generation import GenerationParams
from pyllama.common.generation.prompt import PromptItem, prompt_of
from pyllama.common.generation.reasoning_budget import ReasoningBudget
from pyllama.core.grammar import Constraint
from pyllama.core.sampling.base import Sampler
from pyllama.core.tokenizer.vocab import Fragment, Vocab
from pyllama.errors import FieldError

_TAIL = 1000  # characters at the end of a prompt, which hold any markup that it leaves open


@dataclass(frozen=True)
class ChatPrompt:
    """A chat as tokens, with what its template and tools require of the reply."""

    tokens: list[PromptItem]
    text: str  # as the template wrote it, with a marker for each chunk of an image
    constraint: Constraint | None
    stops: list[str]  # what ends the template's turns, if the vocabulary has no token for it
    shown: frozenset[int]  # the control tokens that must be spelled out in the reply
    form: ReplyForm
    constraints: ReplyConstraints

    def applied_to(self, params: GenerationParams) -> GenerationParams:
        """`params`, with this chat's stop strings, markup and reasoning tags, and its constraint if it has one."""
        stops, constraint = [*params.stops, *self.stops], self.constraint or params.constraint
        shown = params.shown or self.shown
        return replace(params, stops=stops, constraint=constraint, shown=shown, reasoning=self.form.reasoning)

    def parser(self) -> ReplyParser:
        """Make a parser of reasoning, content and tool calls. Each reply needs its own."""
        choice = self.constraints.choice
        functions = {} if choice == "none" else self.constraints.functions
        return ReplyParser(self.form, functions, choice == "required", self.constraints.schema is not None)


def limit_reasoning(sampler: Sampler, vocab: Vocab, form: ReplyForm, most: int) -> Sampler:
    """Wrap a sampler in a reasoning budget, for a loop of one's own. The engine takes it from GenerationParams."""
    return ReasoningBudget(sampler, vocab, form.reasoning, most)


class ChatFormat:
    """A chat template bound to a vocabulary, which turns chats into prompts. `template` is Jinja source or a name.

    Control tokens that are spelled out anywhere in a request stay text, unless `special_in_messages`.
    With `sight`, messages may have `image_url` parts.
    """

    def __init__(
        self, vocab: Vocab, template: str, special_in_messages: bool = False, sight: Sight | None = None
    ) -> None:
        self._vocab, self._template, self._renderer = vocab, template, Renderer(vocab, template)
        self._special_in_messages, self._sight = special_in_messages, sight
        self._capabilities = capabilities_of(template)

    def prepare(self, request: ChatRequest) -> ChatPrompt:
        vocab = self._vocab
        chat, constraints, sources = checked(request)
        request = replace(request, reasoning=chat.variables.get("enable_thinking"))
        last, images = chat.messages[-1], ChatImages(sources, self._sight)
        if request.continue_final_message:
            require_continuable(chat.messages)
            chat, request = earlier(chat), replace(request, add_generation_prompt=True)
        has_calls = any(message["role"] == "tool" or "tool_calls" in message for message in chat.messages)
        native = tool_capabilities_of(self._template, chat.variables) if chat.tools or has_calls else None
        if constraints.choice == "none" and not (native and native.lists_tools):
            chat = chat._replace(tools=[])
        # A model that was never taught to call tools would not know when to stop.
        constraints = constraints._replace(parallel=constraints.parallel and native is not None and native.has_parallel)

        def written(chat: Conversation, prompt: bool) -> str:
            return self._text(chat, native, replace(request, add_generation_prompt=prompt))

        prefill = Prefill.of(last, self._form(written(chat, True), request)) if request.continue_final_message else None
        if prefill and prefill.content.strip() and constraints.schema is not None:
            raise FieldError("response_format", "cannot constrain an answer that the last message has begun")
        chat = prefill.added_to(chat) if prefill else chat

        def render(chat: Conversation) -> str:
            text = prefill.text(chat, written) if prefill else written(chat, request.add_generation_prompt)
            return images.spelled(text)

        if self._special_in_messages:
            text, fragments = trusted(vocab, render(chat))
        else:
            text, fragments = guarded(vocab, self._template, chat, render)
        form = prefill.form if prefill else self._form(text, request)
        if chat.tools:
            syntax = native.syntax if native else HERMES
            is_open = constraints.choice == "auto" and all(
                name in constraints.functions for name in filter(None, constraints.names)
            )
            syntax = syntax._replace(takes_any_name=syntax.takes_any_name and is_open)
            form = form._replace(syntax=syntax, calls_in_text=not native, functions=tuple(constraints.functions))
        stops = self._stops(form)
        spelled = [f for markup in form.markup for f in vocab.split_special(markup, True)]
        shown = frozenset(f for f in spelled if isinstance(f, int) and is_control(vocab, f)) - vocab.roles.eog
        constraint = reply_constraint(vocab, form, constraints, stops)
        return ChatPrompt(
            self._encoded(fragments, images), images.shown(text), constraint, stops, shown, form, constraints
        )

    def _text(self, chat: Conversation, native: ToolCapabilities | None, request: ChatRequest) -> str:
        prompt = request.add_generation_prompt
        text = self._renderer.text(chat, native, prompt)
        if not prompt or request.reasoning is not False:
            return text
        # Some templates begin the reasoning whatever enable_thinking says.
        form = self._form(text, request)
        tags = form.layout.think_tags
        return text + tags.end if form.begins_in == "reasoning" and tags and tags.start else text

    def _form(self, text: str, request: ChatRequest) -> ReplyForm:
        """The form of the reply to a prompt, but for its calls."""
        tail = text[-_TAIL:] if request.add_generation_prompt else ""
        layout = layout_after(layout_of(self._template), tail)
        form = ReplyForm(
            None, layout, may_think=request.reasoning is not False, parse_reasoning=request.parse_reasoning
        )
        opened = layout.answer_starts[:1] if layout.has_sections else layout.think_ends
        if any(before(tail, markup) is not None for markup in opened):
            return form._replace(begins_in="answer")
        if tail and layout.think_tags and before(tail, layout.think_tags.start) is not None:
            return form._replace(begins_in="reasoning")
        return form

    def _stops(self, form: ReplyForm) -> list[str]:
        """What ends a turn, and nothing else. Where the vocabulary has the token, it knows best whether that does."""
        inner = "\n".join([*form.layout.markup, *(form.syntax.markup if form.syntax else ())])
        ends = dict.fromkeys([self._capabilities.end_of_turn, *form.layout.endings, *form.endings])
        spelled = [end for end in ends if self._vocab.split_special(end, True) == [end]]
        return [end for end in spelled if end not in inner and is_tag(end)]

    def _encoded(self, fragments: list[Fragment], images: ChatImages) -> list[PromptItem]:
        """BOS comes once, whoever adds it."""
        vocab = self._vocab
        first = next((f for f in fragments if not isinstance(f, str) or f.strip()), None)
        tokens: list[PromptItem] = [vocab.bos] * (vocab.add_bos and first != vocab.bos)
        for at, run in enumerate(images.placed(fragments)):
            if not isinstance(run, list):
                tokens += prompt_of([run])
            elif at:
                tokens += vocab.encode_repeated(run)
            else:
                tokens += vocab.encode_fragments(run[:1], True) + vocab.encode_repeated(run[1:])
        return tokens
