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
from pyllama.common.chat.syntax.probes import CALL, CONTENT, EOS, FUNCTIONS, THOUGHT, Prober
from pyllama.common.chat.syntax.written import HARMONY_LAYOUT, STRAYS
from pyllama.common.generation.reasoning_budget import REASONING_TAGS, ReasoningTags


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
    ending = [unit.strip(SPACE) for unit in units(answer.partition(CONTENT)[2].partition(EOS)[0])]
    if start := answer_start(prober, layout):
        sections = _in_sections(prober, start, layout, ending)
        # Anything less is only a past turn's header, which differs from the prompt's.
        if sections.header or (sections.answer_end and any(map(is_tag, atoms(start)))):
            layout = sections
    return layout._replace(endings=tuple(unit for unit in ending if unit != layout.answer_end)[:1])


def answer_start(prober: Prober, layout: Layout) -> str:
    """What a past turn has before its answer, and a prompt does not."""
    return trimmed(reply_start(prober.prompt(), prober.turn(content=CONTENT).partition(CONTENT)[0], layout))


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
    for each, calls in ((prober, ()), (with_tools, ()), (with_tools, (CALL,))):
        lead, found, rest = each.turn(*calls, content="" if calls else CONTENT, thought=THOUGHT).partition(THOUGHT)
        between = rest.partition(FUNCTIONS[0] if calls else CONTENT)[0]
        if found and between != rest and (ends := units(between)):
            end = ends[0].strip(SPACE)
            if (start := _think_start(prober, prompt, lead, end)) or not calls:  # or else `end` only opens the calls
                return ReasoningTags(start, end)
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
    lead, opened = answer.partition(CONTENT)[0], "".join(atoms(prompt)[-1:])
    pairs = [atoms(lead)[-2:], atoms(prober.prompt(enable_thinking=False))[-2:], [opened, *atoms(lead)[-1:]]]
    if after(prompt, lead + opened) is not None and _closing_tag(opened) in prober.template:
        pairs.append([opened, _closing_tag(opened)])
    for pair in pairs:
        if len(pair) == 2 and is_tag(pair[0]) and pair[1] == _closing_tag(pair[0]):
            return ReasoningTags(*pair)
    known = prober.template + prompt  # a built-in template is only a name
    return next((tags for tags in REASONING_TAGS if tags.start in known or tags.end in known), None)


def _closing_tag(tag: str) -> str:
    return f"{tag[:1]}/{tag[1:]}"


def _in_sections(prober: Prober, start: str, layout: Layout, ending: list[str]) -> Layout:
    """Add the markup of sections, given an answer's `start` and the units of the `ending` after it."""
    lead, joint = _around_preamble(prober)
    header = _header(prober, start, layout, joint)
    layout = layout._replace(header=header, answer_starts=(trimmed(without_prefixes(start, header)) or start,))
    if joint and (preamble := trimmed(reply_start(prober.prompt(), lead, layout))) not in ("", *layout.answer_starts):
        layout = layout._replace(preamble_starts=(preamble,))
    if len(ending) > 1 and (not joint or after(joint, ending[0]) is not None):
        return layout._replace(answer_end=ending[0])
    # The turn's end may stand for the last section's. Any other then ends as reasoning does.
    return layout._replace(answer_end=layout.think_ends[0] if header and layout.think_tags else "")


def _around_preamble(prober: Prober) -> tuple[str, str]:
    """What comes before a text beside a call, and between it and the call's name. Empty if no text comes first."""
    for wants_text in (False, True):
        turn = prober._replace(has_tools=True, wants_text=wants_text).turn(CALL, content=CONTENT)
        lead, _, rest = turn.partition(CONTENT)
        if FUNCTIONS[0] in rest:
            return lead, rest.partition(FUNCTIONS[0])[0]
    return "", ""


def _header(prober: Prober, start: str, layout: Layout, before_call: str) -> str:
    """What a prompt ends with, and each later section has to write for itself."""
    if layout.think_tags:
        joint = prober.turn(content=CONTENT, thought=THOUGHT).partition(THOUGHT)[2].partition(CONTENT)[0]
        return (before(without_prefixes(joint, *layout.think_ends), start) or "").strip(SPACE)
    starts = (before_call[:length] for length in range(len(before_call), -1, -1))
    return next(filter(prober.prompt().endswith, starts)).strip(SPACE)
