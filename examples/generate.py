"""Complete a text through the flat API: python examples/generate.py MODEL.gguf"""

import sys

import pyllama as ll

model = ll.llama_model_load_from_file(sys.argv[1], ll.llama_model_default_params())
vocab = ll.llama_model_get_vocab(model)
params = ll.llama_context_default_params()
params.n_ctx = 2048
ctx = ll.llama_init_from_model(model, params)
chain = ll.llama_sampler_chain_init(ll.llama_sampler_chain_default_params())
ll.llama_sampler_chain_add(chain, ll.llama_sampler_init_greedy())

tokens = ll.llama_tokenize(vocab, "The capital of France is", add_special=True, parse_special=False)
for _ in range(32):
    if ll.llama_decode(ctx, ll.llama_batch_get_one(tokens)) != 0:
        break
    token = ll.llama_sampler_sample(chain, ctx, -1)
    if ll.llama_vocab_is_eog(vocab, token):
        break
    sys.stdout.buffer.write(ll.llama_token_to_piece(vocab, token, lstrip=0, special=False))
    sys.stdout.flush()
    tokens = [token]
print()
