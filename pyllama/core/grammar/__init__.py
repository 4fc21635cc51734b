"""Constrained output: GBNF, JSON Schema, regular expressions and Lark. llguidance is imported on first use."""

from pyllama.core.grammar.constraint import Constraint
from pyllama.core.grammar.sampler import ConstrainedSampler, GrammarSampler, constrained
from pyllama.core.grammar.schema import lark_json

__all__ = ["ConstrainedSampler", "Constraint", "GrammarSampler", "constrained", "lark_json"]
