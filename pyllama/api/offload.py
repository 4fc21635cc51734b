from pyllama.runtime.offload import budget_of as budget_of
