"""What the forward pass can compute. Any other model would get a wrong score, so it is refused."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

from streamconv.basics.errors import InputError, some_of
from streamconv.families import rules
from streamconv.families.family import Model
from streamconv.families.matching import Weights
from streamconv.scoring.forward import ACTIVATIONS

_SCALING_KEYS = {
    "linear": {"factor"},
    "dynamic": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}
_MATRICES = (rules.QUERY, rules.KEY, rules.VALUE, rules.ATTENTION_OUT, rules.UP, rules.DOWN)


def refuse_other_mathematics(weights: Weights, model: Model) -> None:
    if reasons := [*_unknown_settings(model), *_unsuitable_weights(weights, model)]:
        raise InputError(
            f"`score` cannot run this {model.title} model, because its forward pass "
            f"{', and '.join(reasons)}. Converting is not affected"
        )


def _unknown_settings(model: Model) -> Iterator[str]:
    options = model.computation()
    if options.theta is None:
        yield "needs a rotary embedding, which this model lacks"
    if options.rope_scaling and not _is_known(options.rope_scaling):
        yield f"lacks the rope scaling {json.dumps(options.rope_scaling)[:200]}"
    if options.activation not in ACTIVATIONS:
        yield f"lacks the activation {options.activation}"


def _is_known(scaling: Mapping[str, Any]) -> bool:
    """Any further key may change the result."""
    numbers = {key: value for key, value in scaling.items() if key not in ("rope_type", "type")}
    return (
        numbers.keys() == _SCALING_KEYS.get(str(scaling.get("rope_type", scaling.get("type"))))
        and all(isinstance(value, (int, float)) and value > 0 for value in numbers.values())
        and numbers.get("low_freq_factor", 0) < numbers.get("high_freq_factor", 1)
    )


def _unsuitable_weights(weights: Weights, model: Model) -> Iterator[str]:
    layers, stored = range(model.num_hidden_layers), weights.stored
    norm_roles = [rules.ATTENTION_NORM] + ([] if model.computation().parallel_block else [rules.FFN_NORM])
    norms = {(rules.FINAL_NORM, None), *((role, layer) for role in norm_roles for layer in layers)}
    needed = {(rules.EMBEDDING, None), (model.head, None)}
    matrices = {(role, layer) for role in _MATRICES for layer in layers}
    optional = {(rules.GATE, layer) for layer in layers}
    heads = {(head, None) for head in model.heads().values()}
    known = {
        (role + bias, layer)
        for role, layer in (*norms, *matrices, *optional, *heads)
        for bias in ("", rules.BIAS)
    }
    if unknown := sorted(stored[place].name for place in stored.keys() - known - needed):
        yield f"has no use for {some_of(unknown)}"
    # OLMo's norms have no weights at all. Where only some have none, the model may have no norm there.
    wanted = [*needed, *matrices, *(() if norms.isdisjoint(stored) else norms)]
    if lacking := sorted({role for role, layer in wanted if (role, layer) not in stored}):
        yield f"needs weights that this model lacks: {some_of(lacking)}"
