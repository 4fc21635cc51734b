"""Template detection: which built-in template a Jinja one stands for, by the strings that llama.cpp looks for."""

from pyllama.core.chat.builtin_templates import BUILTIN_TEMPLATES, DOTS1, BuiltinTemplate

_MISTRAL_V1, _MISTRAL_V3 = "' [INST] ' + system_message", "[AVAILABLE_TOOLS]"

# A name, and the strings that must all be there. The first row that fits wins.
_MARKERS = (
    ("phi4", "<|im_start|>", "<|im_sep|>"),
    ("smolvlm", "<|im_start|>", "<end_of_utterance>"),
    ("chatml", "<|im_start|>"),
    ("mistral-v7", "[INST]", "[SYSTEM_PROMPT]"),
    ("mistral-v1", _MISTRAL_V1),
    ("mistral-v1", _MISTRAL_V3, " [INST]"),
    ("mistral-v3-tekken", _MISTRAL_V3, '"[INST]"'),
    ("mistral-v3", _MISTRAL_V3, "[INST]"),
    ("llama2-sys-strip", "[INST]", "content.strip()"),
    ("llama2-sys-bos", "bos_token + '[INST]"),
    ("llama2-sys", "[INST]", "<<SYS>>"),
    ("llama2", "[INST]"),
    ("phi3", "<|assistant|>", "<|end|>"),
    ("chatglm4", "[gMASK]<sop>"),
    ("exaone-moe", "<|assistant|>", "<|user|>", "<|tool_declare|>"),
    ("falcon3", "<|assistant|>", "<|user|>", "</s>"),
    ("glmedge", "<|assistant|>", "<|user|>"),
    ("glmedge", "<|{{ item['role'] }}|>", "<|begin_of_image|>"),
    ("zephyr", "<|user|>", "<|endoftext|>"),
    ("monarch", "bos_token + message['role']"),
    ("gemma", "<start_of_turn>"),
    ("orion", r"'\n\nAssistant: ' + eos_token"),
    ("openchat", "GPT4 Correct "),
    ("vicuna-orca", "USER: ", "ASSISTANT: ", "SYSTEM: "),
    ("vicuna", "USER: ", "ASSISTANT: "),
    ("deepseek", "### Instruction:", "<|EOT|>"),
    ("command-r", "<|START_OF_TURN_TOKEN|>", "<|USER_TOKEN|>"),
    ("llama3", "<|start_header_id|>", "<|end_header_id|>"),
    ("chatglm3", "[gMASK]sop"),
    ("minicpm", "<用户>"),
    ("deepseek2", "'Assistant: ' + message['content'] + eos_token"),
    ("deepseek3", "<｜Assistant｜>", "<｜User｜>", "<｜end▁of▁sentence｜>"),
    ("exaone4", "[|system|]", "[|assistant|]", "[|endofturn|]", "[|tool|]"),
    ("exaone3", "[|system|]", "[|assistant|]", "[|endofturn|]"),
    ("rwkv-world", "rwkv-world"),
    ("rwkv-world", r"{{- 'User: ' + message['content']|trim + '\n\n' -}}"),
    ("granite-4.0", "<|start_of_role|>", "<tool_call>"),
    ("granite-4.0", "<|start_of_role|>", "<tools>"),
    ("granite", "<|start_of_role|>"),
    ("gigachat", "message['role'] + additional_special_tokens[0] + message['content'] + additional_special_tokens[1]"),
    ("megrez", "<|role_start|>"),
    ("yandex", " Ассистент:"),
    ("bailing", "<role>ASSISTANT</role>", "'HUMAN'"),
    ("bailing-think", "<role>ASSISTANT</role>", '"HUMAN"', "<think>"),
    ("bailing2", "<role>ASSISTANT</role>", "<role>HUMAN</role>", "<|role_end|>"),
    ("llama4", "<|header_start|>", "<|header_end|>"),
    ("dots1", "<|endofuserprompt|>"),
    ("hunyuan-moe", "<|extra_0|>", "<|extra_4|>"),
    ("gpt-oss", "<|start|>", "<|channel|>"),
    ("hunyuan-ocr", "<｜hy_Assistant｜>", "<｜hy_begin▁of▁sentence｜>"),
    ("hunyuan-dense", "<｜hy_Assistant｜>", "<｜hy_place▁holder▁no▁3｜>"),
    ("kimi-k2", "<|im_assistant|>assistant<|im_middle|>"),
    ("seed_oss", "<seed:bos>"),
    ("grok-2", "'Assistant: '  + message['content'] + '<|separator|>"),
    ("pangu-embedded", "[unused9]系统：[unused10]"),
    ("solar-open", "<|begin|>", "<|end|>", "<|content|>"),
)


def detect_template(name_or_source: str) -> BuiltinTemplate | None:
    if name_or_source in BUILTIN_TEMPLATES:
        return BUILTIN_TEMPLATES[name_or_source]
    source = f"[INST]{name_or_source}" if name_or_source.startswith("mistral") else name_or_source
    name = next((name for name, *markers in _MARKERS if all(marker in source for marker in markers)), "")
    return DOTS1 if name == "dots1" else BUILTIN_TEMPLATES.get(name)
