"""The file types that can be made, by llama.cpp's names and numbers. This module is quick to import."""

from typing import NamedTuple

from pyllama.errors import UnsupportedError
from pyllama.ggml import GgmlType as T
from pyllama.ggml.quants import FORMATS


class Recipe(NamedTuple):
    name: str
    number: int  # general.file_type
    base: T  # of the matrices that quantization_mix.py has no rule for


RECIPES = {
    name: Recipe(name, number, base)
    for base, numbers in (
        (T.Q1_0, {"Q1_0": 40}),
        (T.IQ1_S, {"IQ1_S": 24}),
        (T.TQ1_0, {"TQ1_0": 36}),
        (T.IQ1_M, {"IQ1_M": 31}),
        (T.TQ2_0, {"TQ2_0": 37}),
        (T.IQ2_XXS, {"IQ2_XXS": 19}),
        (T.Q2_0, {"Q2_0": 41}),
        (T.IQ2_XS, {"IQ2_XS": 20, "IQ2_S": 28}),
        (T.IQ2_S, {"IQ2_M": 29}),
        (T.Q2_K, {"Q2_K_S": 21, "Q2_K": 10}),
        (T.IQ3_XXS, {"IQ3_XXS": 23}),
        (T.IQ3_S, {"IQ3_XS": 22, "IQ3_S": 26, "IQ3_M": 27}),
        (T.Q3_K, {"Q3_K_S": 11, "Q3_K_M": 12, "Q3_K_L": 13}),
        (T.IQ4_XS, {"IQ4_XS": 30}),
        (T.MXFP4, {"MXFP4_MOE": 38}),
        (T.IQ4_NL, {"IQ4_NL": 25}),
        (T.Q4_0, {"Q4_0": 2}),
        (T.Q4_K, {"Q4_K_S": 14, "Q4_K_M": 15}),
        (T.Q4_1, {"Q4_1": 3}),
        (T.Q5_0, {"Q5_0": 8}),
        (T.Q5_K, {"Q5_K_S": 16, "Q5_K_M": 17}),
        (T.Q5_1, {"Q5_1": 9}),
        (T.Q6_K, {"Q6_K": 18}),
        (T.Q8_0, {"Q8_0": 7}),
        (T.F16, {"F16": 1}),
        (T.BF16, {"BF16": 32}),
        (T.F32, {"F32": 0}),
    )
    for name, number in numbers.items()
}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


def find_recipe(name_or_number: str | int) -> Recipe | None:
    text = str(name_or_number).strip().upper()
    by_number = {str(recipe.number): recipe for recipe in RECIPES.values()}
    return RECIPES.get(ALIASES.get(text, text)) or by_number.get(text)


def parse_recipe(name_or_number: str | int) -> Recipe:
    recipe = find_recipe(name_or_number)
    if recipe is None:
        raise UnsupportedError(f"cannot convert to {name_or_number}; the types are {', '.join(RECIPES)}")
    return recipe


def parse_tensor_type(name_or_number: str | int) -> T:
    for type in FORMATS:
        if name_or_number == type or str(name_or_number).strip().upper() == type.name:
            return type
    names = ", ".join(type.name for type in FORMATS)
    raise UnsupportedError(f"a tensor cannot be given the type {name_or_number}; the types are {names}")
