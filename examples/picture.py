"""Ask about an image through the flat API: python examples/picture.py MODEL.gguf MMPROJ.gguf IMAGE"""

import sys

import pyllama as ll

model_path, projector_path, image_path = sys.argv[1:]
model = ll.llama_model_load_from_file(model_path, ll.llama_model_default_params())
vocab = ll.llama_model_get_vocab(model)
ctx = ll.llama_init_from_model(model, ll.llama_context_params(n_ctx=8192))
projector = ll.mtmd_init_from_file(projector_path, model, ll.mtmd_context_params_default())

question = ll.llama_chat_message("user", ll.mtmd_default_marker() + "What is this?")
prompt = ll.llama_chat_apply_template(ll.llama_model_chat_template(model, None), [question], add_ass=True)
bitmap, chunks = ll.mtmd_helper_bitmap_init_from_file(projector, image_path), ll.mtmd_input_chunks_init()
ll.mtmd_tokenize(projector, chunks, ll.mtmd_input_text(prompt, add_special=True, parse_special=True), [bitmap])
result, n_past = ll.mtmd_helper_eval_chunks(projector, ctx, chunks, n_past=0, seq_id=0, n_batch=512, logits_last=True)
if result != 0:
    sys.exit(f"the prompt's {ll.mtmd_helper_get_n_tokens(chunks)} tokens do not fit")

sampler = ll.llama_sampler_init_greedy()
for position in range(n_past, n_past + 64):
    token = ll.llama_sampler_sample(sampler, ctx, -1)
    if ll.llama_vocab_is_eog(vocab, token):
        break
    sys.stdout.buffer.write(ll.llama_token_to_piece(vocab, token, lstrip=0, special=False))
    sys.stdout.flush()
    batch = ll.llama_batch_init(1, 0, 1)
    ll.llama_batch_add(batch, token, position, [0], logits=True)
    if ll.llama_decode(ctx, batch) != 0:
        break
print()
