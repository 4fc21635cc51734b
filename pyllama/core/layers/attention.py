"""What one layer's attention computes, and so what it keeps."""

from dataclasses import dataclass

from pyllama.errors import ModelFileError


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    scale: float
    window: int = 0  # if set, a token sees only this many positions, its own among them
    soft_cap: float = 0.0
    source: int | None = None  # an earlier layer whose keys and values it reads, keeping none of its own
    max_alibi_bias: float = 0.0  # if positive, ALiBi: scores fall with distance, by `alibi_slopes`

    def __post_init__(self) -> None:
        if self.kv_heads < 1 or self.heads < 1 or self.heads % self.kv_heads:
            raise ModelFileError(
                f"{self.heads} attention heads cannot share {self.kv_heads} key and value heads evenly"
            )
        if self.window < 0 or self.soft_cap < 0:
            raise ModelFileError(f"attention cannot have a window of {self.window} and a soft cap of {self.soft_cap}")
