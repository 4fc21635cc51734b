"""Find the sentence that is nearest to a question in meaning: python examples/search.py"""

import numpy as np

from pyllama import Llama

llm = Llama.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", embedding=True)
sentences = ["The bakery opens at seven.", "Penguins live in Antarctica.", "The train was late again."]

vectors = np.array(llm.embed(sentences, normalize=True))
question = llm.embed("When can I buy bread?", normalize=True)
print(sentences[(vectors @ question).argmax()])
