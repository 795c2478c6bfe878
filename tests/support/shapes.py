"""Models at their real sizes, as shapes with no data."""

from streamconv.formats.checkpoint import StoredArray
from streamconv.llama import tensors
from streamconv.llama.presets import PRESETS
from streamconv.llama.resolve import Evidence, resolve_settings
from streamconv.llama.weights import match_weights
from streamconv.plan import make_plan


def preset_weights(name, vocab=None):
    preset = PRESETS[name]
    sizes = tensors.Sizes(
        vocab or preset["vocab_size"],
        preset["hidden_size"],
        preset["intermediate_size"],
        preset["num_hidden_layers"],
        preset["hidden_size"],
        preset["num_key_value_heads"] * preset["head_dim"],
    )
    slots = [(role, layer) for role in tensors.LAYER_ROLES for layer in range(sizes.layers)]
    slots += [(role, None) for role in (tensors.EMBEDDING, tensors.FINAL_NORM, tensors.LM_HEAD)]
    arrays = {
        role.easylm_name(layer): StoredArray(role.shape(sizes), "bfloat16", ()) for role, layer in slots
    }
    return match_weights(arrays, name)


def preset_plan(name, dtype=None):
    weights = preset_weights(name)
    settings = resolve_settings(weights, Evidence(preset=name))
    return make_plan(weights, None, {key: setting.value for key, setting in settings.items()}, dtype, {})
