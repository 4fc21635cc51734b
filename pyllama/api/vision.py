from pyllama.runtime.projector import open_projector, token_limits

load_vision = open_projector
__all__ = ["load_vision", "token_limits"]
