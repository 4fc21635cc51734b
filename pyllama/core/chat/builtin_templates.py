"""The built-in templates: the chat formats that llama.cpp knows by name, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

_OTHER = "*"
_C_SPACE = " \t\n\v\f\r"


@dataclass(frozen=True)
class BuiltinTemplate:
    """A chat format that needs no Jinja.

    Each mapping is by role, with "*" for any other. A message whose role has no turn is left out.
    A turn can hold {text}, {trimmed}, {role}, {Role}, {ROLE} and {held}.
    """

    turns: Mapping[str, str]
    prompt: str = ""  # begins the assistant's turn
    start: str = ""
    first: Mapping[str, str] = field(default_factory=dict)  # the first message's turn, where that differs
    lead: Mapping[str, str] = field(default_factory=dict)  # before the first message; "" is the role of none
    after: Mapping[str, str] = field(default_factory=dict)  # between a message and the next
    end: Mapping[str, str] = field(default_factory=dict)  # after the last message
    holds_system: bool = False  # system turns wait for the next turn with {held}

    def render(self, messages: Sequence[tuple[str, str]], add_generation_prompt: bool) -> str:
        """From pairs of role and text."""
        parts = [self.start, _by_role(self.lead, messages[0][0]) if messages else self.lead.get("", "")]
        held = ""
        for index, (role, text) in enumerate(messages):
            form = (index == 0 and _by_role(self.first, role)) or _by_role(self.turns, role)
            roles = {"role": role, "Role": role[:1].upper() + role[1:], "ROLE": role.upper()}
            turn = form.format(text=text, trimmed=text.strip(_C_SPACE), held=held and f"{held}\n\n", **roles)
            if self.holds_system and role == "system":
                held += turn
                continue
            held = "" if "{held}" in form else held
            parts += [turn, _by_role(self.after if index + 1 < len(messages) else self.end, role)]
        return "".join(parts) + self.prompt * add_generation_prompt


def _by_role(texts: Mapping[str, str], role: str) -> str:
    return texts.get(role, texts.get(_OTHER, ""))


def _roles(other: str = "", **turns: str) -> dict[str, str]:
    return {_OTHER: other, **turns}


def _uniform(turn: str, start: str = "", only: str = _OTHER, **turns: str) -> BuiltinTemplate:
    """The same turn for each role, or for `only` some. The prompt is the assistant's, up to its text."""
    prompt = turns.get("assistant", turn).replace("{trimmed}", "{text}").partition("{text}")[0]
    return BuiltinTemplate(
        dict.fromkeys(only.split(), turn) | turns, prompt.format(role="assistant", ROLE="ASSISTANT"), start
    )


def _llama2(system: str, reopening: str = "[INST] ", text: str = "{text}") -> BuiltinTemplate:
    turns = _roles(f"{text}</s>", system=system.format(text), user=f"{text} [/INST]")
    return BuiltinTemplate(turns, start="[INST] ", after=_roles(reopening, system="", user=""))


def _mistral(opening: str, user: str, assistant: str) -> BuiltinTemplate:
    turns = _roles(assistant, system="{text}\n\n", user=user)
    return BuiltinTemplate(turns, lead=_roles(opening), after=_roles(opening, system="", user=""))


def _mistral_v7(text: str) -> BuiltinTemplate:
    return BuiltinTemplate(
        _roles(f"{text}</s>", system=f"[SYSTEM_PROMPT]{text}[/SYSTEM_PROMPT]", user=f"[INST]{text}[/INST]")
    )


def _vicuna(system: str) -> BuiltinTemplate:
    return BuiltinTemplate(
        _roles(system=system, user="USER: {text}\n", assistant="ASSISTANT: {text}</s>\n"), "ASSISTANT:"
    )


_THREE = "system user assistant"
_SYS = "<<SYS>>\n{}\n<</SYS>>\n\n"
_BAILING = _uniform("<role>{ROLE}</role>{text}", user="<role>HUMAN</role>{text}")
_NO_THINKING = "<role>SYSTEM</role>detailed thinking off<|role_end|>"
_COMMAND_R = "<|START_OF_TURN_TOKEN|><|{ROLE}_TOKEN|>{trimmed}<|END_OF_TURN_TOKEN|>"
_EXAONE, _EXAONE_USER = "[|{role}|]{trimmed}[|endofturn|]\n", "[|user|]{trimmed}\n"
_GRANITE = "<|start_of_role|>{role}<|end_of_role|>{text}<|end_of_text|>\n"
_GRANITE_CALL = _GRANITE.replace("{text}", "<|tool_call|>{text}")
_HUNYUAN_SYSTEM = {"system": "{text}<｜hy_place▁holder▁no▁3｜>"}
_KIMI = "<|im_{role}|>{role}<|im_middle|>{text}<|im_end|>"
_PANGU = {"system": "系统", "user": "用户", "assistant": "助手", "tool": "工具", "function": "方法"}

BUILTIN_TEMPLATES = {
    "bailing": _BAILING,
    "bailing-think": replace(_BAILING, prompt=f"{_BAILING.prompt}<think>"),
    "bailing2": replace(
        _uniform("<role>{ROLE}</role>{text}<|role_end|>", user="<role>HUMAN</role>{text}<|role_end|>"),
        lead={"": _NO_THINKING, _OTHER: _NO_THINKING, "system": ""},
    ),
    "chatglm3": BuiltinTemplate(_roles("<|{role}|>\n {text}"), "<|assistant|>", "[gMASK]sop"),
    "chatglm4": _uniform("<|{role}|>\n{text}", "[gMASK]<sop>"),
    "chatml": _uniform("<|im_start|>{role}\n{text}<|im_end|>\n"),
    "command-r": _uniform(_COMMAND_R, only=_THREE, assistant=_COMMAND_R.replace("{ROLE}", "CHATBOT")),
    "deepseek": _uniform(
        "{text}", only="system", user="### Instruction:\n{text}\n", assistant="### Response:\n{text}\n<|EOT|>\n"
    ),
    "deepseek-ocr": _uniform("{text}"),
    "deepseek2": BuiltinTemplate(
        _roles(system="{text}\n\n", user="User: {text}\n\n", assistant="Assistant: {text}<｜end▁of▁sentence｜>"),
        "Assistant:",
    ),
    "deepseek3": _uniform(
        "{text}\n\n", only="system", user="<｜User｜>{text}", assistant="<｜Assistant｜>{text}<｜end▁of▁sentence｜>"
    ),
    "exaone-moe": _uniform("<|{role}|>\n{trimmed}<|endofturn|>\n", only=f"{_THREE} tool"),
    "exaone3": _uniform(_EXAONE, only=_THREE, user=_EXAONE_USER),
    "exaone4": _uniform(_EXAONE, only=f"{_THREE} tool", user=_EXAONE_USER),
    "falcon3": _uniform("<|{role}|>\n{text}\n"),
    "gemma": replace(
        _uniform(
            "<start_of_turn>{role}\n{held}{trimmed}<end_of_turn>\n",
            system="{trimmed}",
            **dict.fromkeys(("assistant", "model"), "<start_of_turn>model\n{trimmed}<end_of_turn>\n"),
        ),
        holds_system=True,
    ),
    "gigachat": BuiltinTemplate(
        _roles(
            user="user<|role_sep|>{text}<|message_sep|>available functions<|role_sep|>[]<|message_sep|>",
            assistant="assistant<|role_sep|>{text}<|message_sep|>",
        ),
        "assistant<|role_sep|>",
        "<s>",
        first={"system": "{text}<|message_sep|>"},
    ),
    "glmedge": BuiltinTemplate(_roles("<|{role}|>\n{text}"), "<|assistant|>"),
    "gpt-oss": BuiltinTemplate(
        _roles("<|start|>{role}<|message|>{text}<|end|>", assistant="<|start|>assistant<|message|>{text}<|return|>"),
        "<|start|>assistant",
    ),
    "granite": _uniform(_GRANITE, assistant_tool_call=_GRANITE_CALL),
    **dict.fromkeys(
        ("granite-4.0", "granite-4.1"),
        _uniform(_GRANITE, assistant_tool_call=_GRANITE_CALL.replace("{role}", "assistant")),
    ),
    "grok-2": BuiltinTemplate(
        _roles(
            system="System: {trimmed}<|separator|>\n\n",
            user="Human: {trimmed}<|separator|>\n\n",
            assistant="Assistant: {text}<|separator|>\n\n",
        ),
        "Assistant:",
    ),
    "hunyuan-dense": BuiltinTemplate(
        _roles(
            user="<｜hy_User｜>{text}<｜hy_Assistant｜>",
            assistant="<｜hy_Assistant｜>{text}<｜hy_place▁holder▁no▁2｜>",
        ),
        first=_HUNYUAN_SYSTEM,
    ),
    "hunyuan-moe": _uniform(
        "<|startoftext|>{text}<|extra_0|>", system="<|startoftext|>{text}<|extra_4|>", assistant="{text}<|eos|>"
    ),
    **dict.fromkeys(
        ("hunyuan-ocr", "hunyuan-vl"),
        BuiltinTemplate(
            _roles(user="{text}<｜hy_User｜>", assistant="{text}<｜hy_Assistant｜>"),
            start="<｜hy_begin▁of▁sentence｜>",
            first=_HUNYUAN_SYSTEM,
        ),
    ),
    "kimi-k2": _uniform(
        "{text}<|im_end|>", system=_KIMI, user=_KIMI, assistant=_KIMI, tool=_KIMI.replace("im_{role}", "im_system")
    ),
    "llama2": _llama2("{}\n"),
    "llama2-sys": _llama2(_SYS),
    "llama2-sys-bos": _llama2(_SYS, "<s>[INST] "),
    "llama2-sys-strip": _llama2(_SYS, text="{trimmed}"),
    "llama3": _uniform("<|start_header_id|>{role}<|end_header_id|>\n\n{trimmed}<|eot_id|>"),
    "llama4": _uniform("<|header_start|>{role}<|header_end|>\n\n{trimmed}<|eot|>"),
    "megrez": _uniform("<|role_start|>{role}<|role_end|>{text}<|turn_end|>"),
    "minicpm": _uniform("{trimmed}", user="<用户>{trimmed}<AI>"),
    "mistral-v1": _mistral(" [INST] ", "{text} [/INST]", " {text}</s>"),
    "mistral-v3": _mistral("[INST] ", "{text}[/INST]", " {trimmed}</s>"),
    "mistral-v3-tekken": _mistral("[INST]", "{text}[/INST]", "{text}</s>"),
    "mistral-v7": _mistral_v7(" {text}"),
    "mistral-v7-tekken": _mistral_v7("{text}"),
    "monarch": replace(_uniform("<s>{role}\n{text}</s>\n"), first=_roles("{role}\n{text}</s>\n")),
    "openchat": BuiltinTemplate(
        _roles("GPT4 Correct {Role}: {text}<|end_of_turn|>", system="{text}<|end_of_turn|>"), "GPT4 Correct Assistant:"
    ),
    "orion": BuiltinTemplate(
        _roles("{text}</s>", system="{text}", user="Human: {held}{text}\n\nAssistant: </s>"), holds_system=True
    ),
    "pangu-embedded": BuiltinTemplate(
        {role: f"[unused9]{word}：{{text}}[unused10]" for role, word in _PANGU.items()},
        "[unused9]助手：",
        lead=_roles("[unused9]系统：[unused10]", system=""),
    ),
    "phi3": _uniform("<|{role}|>\n{text}<|end|>\n"),
    "phi4": _uniform("<|im_start|>{role}<|im_sep|>{text}<|im_end|>"),
    "rwkv-world": BuiltinTemplate(dict.fromkeys(_THREE.split(), "{Role}: {trimmed}\n\n"), end={"user": "Assistant:"}),
    "seed_oss": _uniform("<seed:bos>{role}\n{text}<seed:eos>", assistant="<seed:bos>assistant\n{trimmed}<seed:eos>"),
    "smolvlm": BuiltinTemplate(
        _roles("Assistant: {text}<end_of_utterance>\n", system="{text}\n\n", user="User: {text}<end_of_utterance>\n"),
        "Assistant:",
        "<|im_start|>",
    ),
    "solar-open": BuiltinTemplate(_roles("<|begin|>{role}<|content|>{text}<|end|>"), "<|begin|>assistant"),
    "vicuna": _vicuna("{text}\n\n"),
    "vicuna-orca": _vicuna("SYSTEM: {text}\n"),
    "yandex": BuiltinTemplate(
        _roles(user=" Пользователь: {text}\n\n", assistant=" Ассистент: {text}\n\n"), " Ассистент:[SEP]"
    ),
    "zephyr": _uniform("<|{role}|>\n{text}<|endoftext|>\n"),
}

# llama.cpp recognizes this one, but gives it no name.
DOTS1 = _uniform(
    "<|response|>{text}<|endofresponse|>",
    system="<|system|>{text}<|endofsystem|>",
    user="<|userprompt|>{text}<|endofuserprompt|>",
)
