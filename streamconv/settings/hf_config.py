"""config.json: reading any that transformers or a trainer wrote, and writing one that 4.31 to 5 all read."""

from __future__ import annotations

import difflib
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from streamconv.dtypes import DType
from streamconv.errors import InputError
from streamconv.families import FAMILIES, Family
from streamconv.families.family import Model, Values
from streamconv.families.rules import SCORE_HEAD
from streamconv.settings.claims import TOKEN_KEYS, Claim, check_settings, checks_of, config_name

# Without this key, transformers 4.57 tells users of a large tokenizer to set an option that changes its ids.
_TRANSFORMERS_VERSION = "4.43.0"

# Keys by which relatives of our families change the computation, with the values that change nothing.
# transformers ignores every key that a model does not know, and so do we.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(
        "alibi attention_bias bias mlp_bias qk_layernorm qkv_bias rope_interleaved use_qk_norm".split(),  # noqa: SIM905
        (None, False),
    ),
    **dict.fromkeys(
        """attention_multiplier attn_logit_softcapping clip_qkv compression_config dim_model_base
        final_logit_softcapping no_rope_layers num_experts num_local_experts quantization quantization_config
        query_pre_attn_scalar scale_depth sliding_window""".split(),  # noqa: SIM905
        (None,),
    ),
    **dict.fromkeys(
        """embedding_multiplier logit_scale logits_scaling partial_rotary_factor residual_multiplier
        rope_ratio rotary_pct scale_emb""".split(),  # noqa: SIM905
        (None, 1),
    ),
}


@dataclass(frozen=True)
class Config:
    name: str  # For messages.
    origin: str
    document: Values

    @property
    def model_type(self) -> str | None:
        stated = self.document.get("model_type")
        return None if stated in (None, "") else str(stated).strip().lower()

    def claims(self, family: Family) -> list[Claim]:
        """What it states, and then what it means by saying nothing."""
        own = family if self.model_type in (None, family.model_type) else None
        own = own or next((other for other in FAMILIES if other.model_type == self.model_type), family)
        try:
            document = _with_flat_rope(self.document)
            _refuse_other_computation(own, document)
            stated = check_settings(own, own.read_config(document))
            check_settings(
                own, {key: document[key] for key in own.constants if document.get(key) is not None}
            )
        except ValueError as error:
            raise InputError(f"{self.name}: {error}") from None
        for key, spec in own.specs().items():
            if key not in stated and document.get(config_name(own, key), "") is None:
                with suppress(ValueError):
                    stated[key] = spec.check(None)
        # A few keys written by hand describe no whole model, and their silence means nothing.
        is_whole = {"hidden_size", "num_hidden_layers", "num_attention_heads"} <= stated.keys()
        implied = {key: value for key, value in own.config_defaults.items() if is_whole and key not in stated}
        foreign = own.specs().keys() - family.specs().keys()
        return [
            Claim(self.origin, stated).without(foreign),
            Claim(f"{self.origin}, by transformers' default", implied).without(foreign),
        ]


def parse_config(document: Values, name: str, origin: str) -> Config:
    tidy: dict[str, Any] = {}
    for key, value in document.items():
        if tidy.setdefault(key.strip().lower(), value) is not value and tidy[key.strip().lower()] != value:
            raise InputError(f"{name}: {key[:80]} is given twice, with different values")
    return Config(name, origin, tidy)


def _with_flat_rope(document: Values) -> Values:
    """transformers 5 keeps theta and the scaling together, under a key that 4 ignores."""
    rope = document.get("rope_parameters")
    if rope is None:
        return document
    if not isinstance(rope, dict):
        raise ValueError("rope_parameters must be a JSON object")
    scaling = dict(rope)
    flat = {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    flat["rope_scaling"] = None if scaling in ({}, {"rope_type": "default"}) else scaling
    for key, value in flat.items():
        if document.get(key) not in (None, value):
            raise ValueError(f"{key} and rope_parameters disagree")
    return {**document, **flat}


def _refuse_other_computation(family: Family, document: Values) -> None:
    known = checks_of(family)
    code = document.get("auto_map")
    if isinstance(code, dict) and any(key.startswith("AutoModel") for key in code):
        raise ValueError(
            f"its auto_map names model code of its own, so it need not be a plain {family.title}"
        )
    for key, value in document.items():
        if key in known or key == "rope_parameters":
            continue
        if key.startswith(("quantization", "compression")) and value is not None:
            raise ValueError(
                f"it has {key[:80]}, so its weights are quantized. Give the full-precision model"
            )
        if value not in _NEUTRAL.get(key, (value,)) and value == value:  # NaN equals nothing.
            raise ValueError(
                f"{key} is {reprlib.repr(value)}, which changes the computation in a way that {family.title} "
                "and its trainers cannot"
            )
        close = difflib.get_close_matches(key[:80], known.keys() - {*document, *TOKEN_KEYS}, n=1, cutoff=0.9)
        if close:
            raise ValueError(f"unknown setting {key[:80]!r}; did you mean {close[0]}?")


def model_config(model: Model, dtype: DType) -> dict[str, Any]:
    config = model.config() | {
        "torch_dtype": dtype.label,
        "transformers_version": _TRANSFORMERS_VERSION,
        "use_cache": True,
    }
    if model.head == SCORE_HEAD:
        config |= {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return dict(sorted(config.items()))


def generation_config(model: Model, carried: Values) -> dict[str, Any]:
    """`carried` is the base model's. Its way of sampling holds, but its token ids need not."""
    kept = {key: value for key, value in carried.items() if key not in (*TOKEN_KEYS, "_from_model_config")}
    return kept | {key: getattr(model, key) for key in TOKEN_KEYS if getattr(model, key) is not None}
