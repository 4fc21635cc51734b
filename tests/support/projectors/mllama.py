from tests.support.architectures.mllama import CONFIG
from tests.support.projectors import COLOURS, Case


def _strong_gates(tensors):
    """Each different, and far from 0, so that every gated term shows in the logits."""
    for at, name in enumerate(sorted(name for name in tensors if tensors[name].shape == (1,))):
        tensors[name][:] = (-1) ** at * (0.5 + at / 20)


CASES = {
    "mllama": Case(
        CONFIG,
        COLOURS
        | {"image_processor_type": "MllamaImageProcessor", "max_image_tiles": 4, "resample": 2}
        | {"size": {"height": 24, "width": 24}},
        size=(65, 22),  # three tiles, and a blank one
        plain_size=(24, 24),
        edit=_strong_gates,
        converter_fails="it lacks the model",
        llama_cpp_lacks=True,
    )
}
