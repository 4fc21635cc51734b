"""The activation functions, for any backend's staged floats."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pyllama.ggml.ops import MIN_LOG_INPUT, MIN_SQRT_INPUT, Activation

Real = Any  # float32 values, with + - * / < and abs


@dataclass(frozen=True)
class Activations:
    """Made from a backend's own functions, which keep a NaN. Its `exp` is flat above 88."""

    exp: Callable[..., Real]
    fma: Callable[..., Real]
    maximum: Callable[..., Real]
    where: Callable[..., Real]
    sqrt: Callable[..., Real]

    def __call__(self, x: Real, function: Activation) -> Real:
        exp = self.exp
        if function == "exp":
            return exp(x)
        if function in ("softplus", "sqrt_softplus"):
            return self._softplus(x) if function == "softplus" else self.sqrt(self._softplus(x))
        if function == "signed_sqrt":
            root = self.sqrt(self.maximum(abs(x), MIN_SQRT_INPUT))
            return self.where(x < 0.0, -root, self.where(x > 0.0, root, x))
        if function == "log":
            return self._log(x)
        if function == "tanh":
            return 1.0 - 2.0 / (exp(x + x) + 1.0)
        if function == "sigmoid":
            return 1.0 / (1.0 + exp(-x))
        if function in ("relu", "relu_squared"):
            positive = self.maximum(x, 0.0)
            return positive if function == "relu" else positive * positive
        if function == "gelu_erf":
            tail = self._normal_tail(x)
            return x * self.where(x < 0.0, tail, 1.0 - tail)
        # The others are `x * sigmoid(...)`, since (1 + tanh(u)) / 2 is sigmoid(2u).
        slope = 2 * math.sqrt(2 / math.pi)
        inner = x if function == "silu" else x * self.fma(x * x, slope * 0.044715, slope)
        return x / (1.0 + exp(-inner))

    def _normal_tail(self, x: Real) -> Real:
        """The chance that a standard normal exceeds |x|, within 1e-7: Abramowitz and Stegun's 7.1.26."""
        t = 1.0 / self.fma(abs(x), 0.3275911 / math.sqrt(2), 1.0)
        series = t * 1.061405429
        for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
            series = (series + coefficient) * t
        return series * 0.5 * self.exp(x * x * -0.5)

    def _softplus(self, x: Real) -> Real:
        """`max(x, 0) + log(1 + u)` for u = exp(-|x|). The logarithm is 2 atanh(s), for an s of at most 1/3."""
        u = self.exp(-abs(x))
        return self._plus_twice_atanh(self.maximum(x, 0.0), u / (u + 2.0))

    def _log(self, x: Real) -> Real:
        """Powers of two are taken out of x until it lies between 1/2 and 2."""
        x = self.maximum(x, MIN_LOG_INPUT)
        doublings = x * 0.0
        for power in (64, 32, 16, 8, 4, 2, 1):
            for is_far, step in ((x > 2.0**power, power), (x < 2.0**-power, -power)):
                x, doublings = (
                    self.where(is_far, x * 2.0**-step, x),
                    self.where(is_far, doublings + float(step), doublings),
                )
        return self._plus_twice_atanh(doublings * math.log(2), (x - 1.0) / (x + 1.0))

    def _plus_twice_atanh(self, base: Real, s: Real) -> Real:
        series = self.fma(s * s, 2 / 13, 2 / 11)
        for power in range(9, 0, -2):
            series = self.fma(series, s * s, 2 / power)
        return self.fma(series, s, base)
