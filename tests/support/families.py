"""A tiny model of any family, and a family that only the tests define."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from streamconv.families import FAMILIES
from streamconv.families.family import Anatomy, NoDefault
from streamconv.families.llama import RULES, LlamaLike
from streamconv.families.matching import EASYLM, places
from streamconv.families.rules import KEY, QUERY, VALUE, Sizes
from tests.support.checkpoints import save


@dataclass(frozen=True, kw_only=True)
class Qwen2(LlamaLike):
    """LLaMA's mathematics, with biases on the queries, keys and values."""

    title = "Qwen2"
    model_type = "qwen2"
    class_prefix = "Qwen2"
    anatomy = Anatomy((*RULES, *(rule.bias() for rule in RULES if rule.role in (QUERY, KEY, VALUE))))


WITH_QWEN2 = [*FAMILIES, Qwen2]


@contextmanager
def registered(family):
    is_new = family not in FAMILIES
    FAMILIES.extend([family] * is_new)
    try:
        yield
    finally:
        if is_new:
            FAMILIES.remove(family)


def tiny_checkpoint(family, path):
    """Returns its weights, which are all random, and the settings that its shapes do not give."""
    named = {axis for rule in family.anatomy.rules for axis in rule.axes if isinstance(axis, str)}
    other = dict.fromkeys(named - Sizes.__annotations__.keys(), 40)
    sizes = Sizes(vocab=50, hidden=128, ffn=24, layers=2, query_width=128, kv_width=128, other=other)
    rng, params = np.random.default_rng(0), {}
    for rule, layer in places(family, sizes.layers):
        if not rule.optional or rule.tied_to:
            centre = len(rule.axes) == 1 and family.anatomy.norm_starts_at_one
            params[EASYLM.name_of(rule, layer)] = rng.normal(centre, 0.15, sizes.shape(rule)).astype("f4")
    save(path, params)
    preset = next(iter(family.training.presets.values()), family.config_keys.defaults)
    needed = [key for key, spec in family.specs().items() if spec.default is NoDefault.MUST_BE_GIVEN]
    given = {
        key: preset[key] for key in needed if key in preset and key not in family.settings_in_shapes(sizes)
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    return params, given | heads | {"model_type": family.model_type}
