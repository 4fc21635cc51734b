"""Complete several prompts as one batch, and score two sentences: python examples/batch.py MODEL.gguf"""

import sys

from pyllama import Llama

llm = Llama(sys.argv[1])

prompts = [f"The capital of {country} is" for country in ("France", "Japan", "Italy")]
for prompt, result in zip(prompts, llm.create_completions(prompts, temperature=0, stop=[".", ","]), strict=True):
    print(prompt + result["choices"][0]["text"])

sentences = ["The cat on sat mat the.", "The cat sat on the mat."]
print("Likelier:", max(sentences, key=lambda sentence: llm.prompt_logprobs(sentence).sum()))
