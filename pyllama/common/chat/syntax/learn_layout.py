"""Learns from a template what surrounds its model's reasoning and answers."""

import re
from functools import lru_cache

from pyllama.common.chat.capabilities import QUESTION, capabilities_of
from pyllama.common.chat.syntax.description import Layout
from pyllama.common.chat.syntax.markup import (
    SPACE,
    after,
    atoms,
    before,
    common_prefix,
    is_tag,
    trimmed,
    units,
    without_prefixes,
)
from pyllama.common.chat.syntax.probes import CONTENT, EOS, FUNCTIONS, KEYS, THOUGHT, Prober
from pyllama.common.chat.syntax.written import HARMONY_LAYOUT, STRAYS
from pyllama.common.generation.reasoning_budget import REASONING_TAGS, ReasoningTags

_CALL = {KEYS[0]: "Zva"}


@lru_cache(maxsize=64)
def layout_of(template: str) -> Layout:
    """Learn a template's layout. It is empty if a reply is plain text."""
    if capabilities_of(template).has_channels:
        # llm-jp's tokenizer puts a space after each control token. Its template differs in this one header.
        return HARMONY_LAYOUT._replace(pads="<|constrain|> json" in template)
    prober = Prober(template)
    prompt, answer = prober.prompt(), prober.turn(content=CONTENT)
    think_tags = _shown_reasoning(prober, prompt) or _mentioned_reasoning(prober, prompt, answer)
    layout = Layout(think_tags, strays=STRAYS.get(think_tags.end, ()) if think_tags else ())
    if CONTENT not in answer:
        return layout
    lead, _, tail = answer.partition(CONTENT)
    ending = list(units(tail.partition(EOS)[0]))
    if (start := reply_start(prompt, lead, layout)).strip(SPACE):
        layout = _in_sections(prober, prompt, start, layout, ending)
        ending = [unit for unit in ending if unit.strip(SPACE) != layout.answer_end]
    return layout._replace(endings=tuple(unit.strip(SPACE) for unit in ending[:1]))


def layout_after(layout: Layout, prompt: str) -> Layout:
    """The layout after a prompt, which may open reasoning with a variant of the tag, such as `<think_fast>`."""
    if not (tags := layout.think_tags) or tags.end != _closing_tag(tags.start):
        return layout
    last = "".join(atoms(prompt)[-1:])
    if last == tags.start or not (is_tag(last) and last.startswith(tags.start[:-1])):
        return layout
    return layout._replace(think_tags=ReasoningTags(last, _closing_tag(last)), other_think_ends=(tags.end,))


def reply_start(prompt: str, lead: str, layout: Layout) -> str:
    """What a model would write of a turn's first markup: all but the prompt, and any reasoning that is empty."""
    marks = [*(layout.think_tags or ()), layout.header]
    opened = next((rest for part in _openings(layout) if (rest := before(prompt, part)) is not None), prompt)
    if (rest := after(lead, opened)) is None:
        last = "".join(units(opened)[-1:]).strip(SPACE)  # some prompts have a message that past turns lack
        rest = lead.rpartition(last)[2] if is_tag(last) and last in lead else lead[len(common_prefix(lead, opened)) :]
    return without_prefixes(rest, *marks)


def _openings(layout: Layout) -> list[str]:
    """What a prompt may end with, beyond the start of a turn."""
    tags = layout.think_tags
    return [part for part in ((tags.start + tags.end, *tags) if tags else ()) if part]


def _shown_reasoning(prober: Prober, prompt: str) -> ReasoningTags | None:
    """Some templates show reasoning only if there are tools, or only beside a call."""
    with_tools = prober._replace(has_tools=True)
    for each, calls in ((prober, ()), (with_tools, ()), (with_tools, (_CALL,))):
        lead, found, rest = each.turn(*calls, content="" if calls else CONTENT, thought=THOUGHT).partition(THOUGHT)
        between = rest.partition(FUNCTIONS[0] if calls else CONTENT)[0]
        if found and between != rest and (ends := units(between)):
            end = ends[0].strip(SPACE)
            return ReasoningTags(_think_start(prober, prompt, lead, end), end)
    return None


def _think_start(prober: Prober, prompt: str, lead: str, end: str) -> str:
    if start := (after(lead, prompt) or "").strip(SPACE):
        return start
    if (start := (after(prompt, lead) or "").strip(SPACE)) and after(start, end) is None:
        return start  # which past turns leave out
    past = prober.turn(content=CONTENT, then=QUESTION | {"content": "Zmore"}).partition(CONTENT)[0]
    shared = min((common_prefix(lead, other) for other in (past, prober.prompt(enable_thinking=False))), key=len)
    if start := lead[len(shared) :].strip(SPACE):
        return start
    # Every turn has the tag, if there is one. It then shares a word with the end.
    last = "".join("".join(units(lead)[-1:]).split()[-1:])
    return last if _names(last) & _names(end) else ""


def _names(markup: str) -> set[str]:
    return set(re.findall(r"[^\W_]{2,}", markup))


def _mentioned_reasoning(prober: Prober, prompt: str, answer: str) -> ReasoningTags | None:
    """For templates that show no reasoning: tags that stand empty or open before an answer, or else usual ones."""
    template, lead = prober.template, answer.partition(CONTENT)[0]
    opened = "".join(atoms(prompt)[-1:])
    is_new = after(prompt, lead) is not None and not lead.rstrip(SPACE).endswith(opened)
    pairs = [atoms(text)[-2:] for text in (lead, prober.prompt(enable_thinking=False))]
    pairs += [
        [opened, *atoms(lead)[-1:]],
        [opened, _closing_tag(opened) * (is_new and _closing_tag(opened) in template)],
    ]
    for pair in pairs:
        if len(pair) == 2 and is_tag(pair[0]) and pair[1] == _closing_tag(pair[0]):
            return ReasoningTags(*pair)
    return next((tags for tags in REASONING_TAGS if tags.start in template or tags.end in template), None)


def _closing_tag(tag: str) -> str:
    return f"{tag[:1]}/{tag[1:]}"


def _in_sections(prober: Prober, prompt: str, start: str, layout: Layout, ending: list[str]) -> Layout:
    """`start` is what precedes an answer, and `ending` the units after it."""
    with_tools = prober._replace(has_tools=True)
    texts = with_tools.turn(_CALL, content=CONTENT), with_tools._replace(wants_text=True).turn(_CALL, content=CONTENT)
    lead, has_preamble, rest = (texts[0] or texts[1]).partition(CONTENT)
    joints = [rest.partition(FUNCTIONS[0])[0]] if has_preamble else []
    if layout.think_tags:
        joints.append(prober.turn(content=CONTENT, thought=THOUGHT).partition(THOUGHT)[2].partition(CONTENT)[0])
    # A prompt may end with the header that each later section has to write for itself.
    closed = [without_prefixes(joint, *layout.think_ends) for joint in joints[has_preamble != "" :]]
    header = next((part for joint in closed if (part := before(joint, start)) is not None), "")
    if not closed and joints:
        header = max((joints[0][:n] for n in range(len(joints[0]) + 1) if prompt.endswith(joints[0][:n])), key=len)
    layout = layout._replace(header=header.strip(SPACE))
    start = trimmed(without_prefixes(start, header)) or trimmed(start)
    preamble = trimmed(reply_start(prompt, lead, layout)) if has_preamble and joints[0] != rest else start
    is_closed = len(ending) > 1 and not (has_preamble and joints[0] != rest and after(joints[0], ending[0]) is None)
    end = ending[0] if is_closed else "".join(layout.think_ends[:1]) if header else ""
    return layout._replace(
        answer_starts=(start,), preamble_starts=(preamble,) * (preamble not in ("", start)), answer_end=end.strip(SPACE)
    )
