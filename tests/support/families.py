"""A tiny model of any family."""

import numpy as np

from streamconv.families.family import NoDefault
from streamconv.families.matching import EASYLM, places
from streamconv.families.rules import Sizes
from tests.support.checkpoints import save


def tiny_checkpoint(family, path):
    """Returns its weights, which are all random, and the settings that its shapes do not give."""
    sizes = Sizes(vocab=50, hidden=128, ffn=24, layers=2, query_width=128, kv_width=128)
    rng, params = np.random.default_rng(0), {}
    for rule, layer in places(family, sizes.layers):
        if not rule.optional or rule.tied_to:
            centre = len(rule.axes) == 1 and family.anatomy.norm_starts_at_one
            params[EASYLM.name_of(rule, layer)] = rng.normal(centre, 0.15, sizes.shape(rule)).astype("f4")
    save(path, params)
    preset = next(iter(family.training.presets.values()))
    needed = [key for key, spec in family.specs().items() if spec.default is NoDefault.MUST_BE_GIVEN]
    given = {
        key: preset[key] for key in needed if key in preset and key not in family.settings_in_shapes(sizes)
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    return params, given | heads | {"model_type": family.model_type}
