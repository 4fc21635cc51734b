"""Short ways to drive the mtmd functions."""

from dataclasses import astuple

import include_api as api


def projector(path, model, **params):
    return api.mtmd_init_from_file(path, model, api.mtmd_context_params(**params))


def bitmap(image):
    return api.mtmd_bitmap_init(*image.size, image.tobytes())


def tokenized(ctx, text, images, add_special=True, parse_special=True):
    chunks, given = api.mtmd_input_chunks_init(), api.mtmd_input_text(text, add_special, parse_special)
    assert api.mtmd_tokenize(ctx, chunks, given, [bitmap(image) for image in images]) == 0
    return chunks


def listed(chunks):
    return [api.mtmd_input_chunks_get(chunks, at) for at in range(api.mtmd_input_chunks_size(chunks))]


def described(chunk):
    """A text's tokens, or the positions of an image's if it starts at 5."""
    if image := api.mtmd_input_chunk_get_tokens_image(chunk):
        return [astuple(place) for place in api.mtmd_helper_image_get_decoder_pos(image, 5)]
    return api.mtmd_input_chunk_get_tokens_text(chunk)
