"""Prompts for Llama 3.2 Vision, which reads images by cross-attention."""

from tests.support import probes, projectors, tiny
from tests.support.image_prompts import EncodedImage

RECORDING = probes.RECORDED / "cross_attention.npz"
COLUMNS = 64  # of the logits, which are recorded
WIDE, LARGE, SMALL = projectors.image(65, 22), projectors.image(70, 90), projectors.image(11, 17)
ONE, TWO, THREE = tiny.TOKENS[1:6], tiny.TOKENS[6:13], tiny.TOKENS[13:19]
PROMPTS = {
    "text between": [LARGE, ONE, WIDE, TWO],
    "side by side": [WIDE, ONE, SMALL, LARGE, WIDE, TWO, SMALL, THREE[:1], LARGE],
    "text first": [ONE, LARGE, TWO, SMALL, THREE],
}


def encoded(vision, prompt):
    def one(image):
        [chunk] = vision.parts(image)
        return EncodedImage(chunk, vision.encode(chunk))

    return [part if isinstance(part, list) else one(part) for part in prompt]
