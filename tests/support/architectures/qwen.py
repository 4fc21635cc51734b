from tests.support.architectures import Case, usual

CASES = {"qwen3": Case(usual("Qwen3ForCausalLM", "qwen3", head_dim=32))}
