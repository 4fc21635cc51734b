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
from pyllama.common.chat.syntaxes import END_OF_ANSWER, END_OF_CALL, HERMES, ReplyForm
from pyllama.common.chat.tool_capabilities import ToolCapabilities, tool_capabilities_of
from pyllama.common.chat.tools import ReplyConstraints
from pyllama.common.generation import GenerationParams
from pyllama.common.generation.prompt import PromptItem, prompt_of
from pyllama.common.generation.reasoning_budget import REASONING_TAGS, ReasoningBudget
from pyllama.core.grammar import Constraint
from pyllama.core.sampling.base import Sampler
from pyllama.core.tokenizer.vocab import Fragment, Vocab
from pyllama.errors import FieldError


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
        native = tool_capabilities_of(self._template) if chat.tools or has_calls else None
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
        form = form._replace(syntax=(native.syntax if native else HERMES) if chat.tools else None)
        stops = self._stops()
        spelled = [f for markup in form.markup for f in vocab.split_special(markup, True)]
        shown = frozenset(f for f in spelled if isinstance(f, int) and is_control(vocab, f)) - vocab.roles.eog
        constraint = reply_constraint(vocab, form, constraints, stops)
        return ChatPrompt(
            self._encoded(fragments, images), images.shown(text), constraint, stops, shown, form, constraints
        )

    def _text(self, chat: Conversation, native: ToolCapabilities | None, request: ChatRequest) -> str:
        prompt = request.add_generation_prompt
        text = self._renderer.text(chat, native, prompt)
        # Some templates begin the reasoning whatever enable_thinking says.
        begun = [think_tags.end for think_tags in REASONING_TAGS if text.rstrip().endswith(think_tags.start)]
        return text + "".join(begun) if prompt and request.reasoning is False else text

    def _form(self, text: str, request: ChatRequest) -> ReplyForm:
        form = ReplyForm(parse_reasoning=request.parse_reasoning, may_think=request.reasoning is not False)
        if self._capabilities.has_channels:
            return form._replace(has_channels=True)
        tail = text.rstrip() if request.add_generation_prompt else ""
        for think_tags in REASONING_TAGS:
            if tail.endswith(think_tags.end):
                break
            if tail.endswith(think_tags.start):
                return form._replace(think_tags=think_tags, is_thinking=True)
            if think_tags.start in self._template or think_tags.end in self._template:
                return form._replace(think_tags=think_tags)
        return form

    def _stops(self) -> list[str]:
        """Where the vocabulary has the token, it knows best whether that ends generation."""
        ends = [END_OF_CALL, END_OF_ANSWER] if self._capabilities.has_channels else [self._capabilities.end_of_turn]
        return [end for end in ends if self._vocab.split_special(end, True) == [end]]

    def _encoded(self, fragments: list[Fragment], images: ChatImages) -> list[PromptItem]:
        """BOS comes once, whoever adds it."""
        vocab = self._vocab
        first = next((f for f in fragments if not isinstance(f, str) or f.strip()), None)
        tokens: list[PromptItem] = [vocab.bos] * (vocab.add_bos and first != vocab.bos)
        for at, one in enumerate(images.placed(fragments)):
            if at and isinstance(one, str):
                tokens += vocab.encode_repeated(one)
            else:
                tokens += vocab.encode_fragments([one], at == 0) if isinstance(one, str | int) else prompt_of([one])
        return tokens
