"""Settle every setting from the shapes and from what each source claims, or say what is open.

Precedence: --set, --config, the tokenizer (bos and eos), the metadata, --preset, the presets that
match every shape, and last the defaults.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamconv.errors import InputError
from streamconv.llama import tensors
from streamconv.llama.claims import HEAD_KEYS, Claim, contradiction, head_settings, shape_settings
from streamconv.llama.families import GEMMA_VOCAB, unsupported
from streamconv.llama.metadata import EASYLM_THETA, Metadata
from streamconv.llama.presets import LLAMA3_VOCAB, PRESETS
from streamconv.llama.tensors import Sizes
from streamconv.llama.weights import Weights

DEFAULTS = {
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": EASYLM_THETA,
    "rope_scaling": None,
}
TOKEN_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
FROM_SHAPES = "tensor shapes"


class OpenSettingError(InputError):
    """Nothing given settles a setting."""


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str


@dataclass(frozen=True)
class Evidence:
    user: Sequence[Claim] = ()  # --set, then --config.
    tokenizer: Claim | None = None
    metadata: Metadata | None = None
    preset: str | None = None
    rope_layout: str | None = None
    last_resort: Claim | None = None  # Answers only what would otherwise be refused or defaulted.


def resolve_settings(weights: Weights, evidence: Evidence) -> dict[str, Setting]:
    sizes, metadata = weights.sizes, evidence.metadata
    last_resort = [evidence.last_resort] if evidence.last_resort else []
    _refuse_gemma(sizes, [*evidence.user, *last_resort])
    claims = _checked_claims(sizes, evidence)
    if metadata and metadata.theta_in_doubt and not _first(evidence.user, "rope_theta"):
        claims.insert(0, _settle_theta(metadata, last_resort))
    if not evidence.preset:
        claims += _matching_presets(sizes, claims, bool(last_resort))
    claims += [_with_all_head_keys(claim, sizes, "") for claim in last_resort]
    if not _first(claims, "num_attention_heads"):
        raise OpenSettingError(
            "the shapes cannot show the number of attention heads, and no metadata or preset gives it. "
            f"Pass --set num_attention_heads=N or --config FILE{_presets_that_fit(sizes)}"
        )
    bos, eos = (128_000, 128_001) if sizes.vocab == LLAMA3_VOCAB else (1, 2)
    all_claims = [*claims, Claim("default", {**DEFAULTS, "bos_token_id": bos, "eos_token_id": eos})]

    settings = {key: Setting(value, FROM_SHAPES) for key, value in shape_settings(sizes).items()}
    for key in (*HEAD_KEYS, *DEFAULTS, *TOKEN_KEYS):
        setting = _first(all_claims, key)
        if setting:
            settings[key] = setting
    _check_token_ids(settings, sizes.vocab)
    settings["architectures"] = _architecture(weights, claims)
    settings["tie_word_embeddings"] = _tying(weights, claims, settings["architectures"].value[0])
    settings["rope_layout"] = _rope_layout(evidence)
    return settings


def _first(claims: Sequence[Claim], key: str) -> Setting | None:
    return next((Setting(claim.values[key], claim.origin) for claim in claims if key in claim.values), None)


def _refuse_gemma(sizes: Sizes, explicit: Sequence[Claim]) -> None:
    if sizes.vocab == GEMMA_VOCAB and not _first(explicit, "model_type"):
        error = unsupported("Gemma", f"it has LLaMA's names and Gemma's vocabulary of {GEMMA_VOCAB}")
        raise OpenSettingError(f"{error}. If it really is LLaMA, pass --set model_type=llama")


def _with_all_head_keys(claim: Claim, sizes: Sizes, advice: str) -> Claim:
    reason = contradiction(claim.values, sizes)
    if reason:
        raise InputError(f"{claim.origin} does not fit this checkpoint: {reason}{advice}")
    return Claim(claim.origin, {**claim.values, **head_settings(claim.values, sizes)})


def _checked_claims(sizes: Sizes, evidence: Evidence) -> list[Claim]:
    claims = [_with_all_head_keys(claim, sizes, "") for claim in evidence.user]
    overridden = {key for claim in claims for key in claim.values}
    if evidence.tokenizer:
        claims.append(evidence.tokenizer)
    if evidence.metadata:
        advice = ". It seems to be from another model; pass --no-metadata to ignore it"
        claims.append(
            _with_all_head_keys(Claim(evidence.metadata.name, evidence.metadata.settings), sizes, advice)
        )
    if evidence.preset:
        # EasyLM's flags name a preset and then override its sizes one by one.
        values = _without(PRESETS[evidence.preset], {"vocab_size", *overridden})
        advice = _presets_that_fit(sizes) or ". No preset does; pass --set num_attention_heads=N or --config"
        claims.append(_with_all_head_keys(Claim(f"--preset {evidence.preset}", values), sizes, advice))
    return claims


def _without(values: Mapping[str, Any], keys: set[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _presets_that_fit(sizes: Sizes) -> str:
    names = [name for name in PRESETS if not contradiction(_without(PRESETS[name], {"vocab_size"}), sizes)]
    return f". These presets would fit: {', '.join(names)}" if names else ""


def _settle_theta(metadata: Metadata, last_resort: Sequence[Claim]) -> Claim:
    stated = metadata.settings["rope_theta"]
    answer = _first(last_resort, "rope_theta")
    if answer and answer.value in (stated, EASYLM_THETA):
        return Claim(answer.origin, {"rope_theta": answer.value})
    raise OpenSettingError(
        f"{metadata.name} has rope_theta {stated:.10g}, but upstream EasyLM of 2024 ignores that setting "
        f"and trains with {EASYLM_THETA:.0f}, while some forks honour it. The files do not say which ran. "
        f"Pass --set rope_theta={EASYLM_THETA:.0f} for upstream or --set rope_theta={stated:.10g} for such "
        "a fork. If unsure, convert with either and compare them with `streamconv score --set rope_theta=...`"
    )


def _matching_presets(sizes: Sizes, claims: Sequence[Claim], may_stay_open: bool) -> list[Claim]:
    matches = {name: values for name, values in PRESETS.items() if not contradiction(values, sizes)}
    if not matches:
        return []
    first = next(iter(matches.values()))
    disputed = {key for values in matches.values() for key in values if values[key] != first[key]}
    still_open = sorted(key for key in disputed if not _first(claims, key))
    if still_open and not may_stay_open:
        choices = "; ".join(
            f"{name} has " + ", ".join(f"{key} {json.dumps(values[key])}" for key in still_open)
            for name, values in matches.items()
        )
        raise OpenSettingError(
            f"several presets match these shapes and disagree: {choices}. Choose with --preset NAME or --set"
        )
    return [Claim(f"matching preset {' and '.join(matches)}", _without(first, disputed))]


def _check_token_ids(settings: Mapping[str, Setting], vocab: int) -> None:
    for key in TOKEN_KEYS:
        setting = settings.get(key)
        if setting and setting.value is not None:
            largest = max(setting.value) if isinstance(setting.value, list) else setting.value
            if largest >= vocab:
                raise InputError(
                    f"{key} {largest} ({setting.origin}) is outside the vocabulary of {vocab}; "
                    f"pass --set {key}=N"
                )


def _architecture(weights: Weights, claims: Sequence[Claim]) -> Setting:
    present = [name for name, head in tensors.HEADS.items() if weights.has(head)] or [tensors.CAUSAL_LM]
    claimed = _first(claims, "architectures")
    if claimed and claimed.value[0] not in present:
        raise InputError(
            f"{claimed.origin} asks for a {claimed.value[0]}, but the checkpoint has no "
            f"{tensors.HEADS[claimed.value[0]].easylm}; it is a {present[0]}"
        )
    if claimed and len(present) > 1:
        return claimed
    if len(present) > 1:
        raise OpenSettingError(
            "the checkpoint has both lm_head and a score head. Choose with "
            + " or ".join(f"--set architectures={name}" for name in present)
        )
    return Setting(present, FROM_SHAPES)


def _tying(weights: Weights, claims: Sequence[Claim], architecture: str) -> Setting:
    claimed = _first(claims, "tie_word_embeddings")
    if architecture == tensors.REWARD_MODEL:
        return Setting(False, FROM_SHAPES)
    if weights.has(tensors.LM_HEAD):
        if claimed and claimed.value:
            raise OpenSettingError(
                f"{claimed.origin} says that the embeddings are tied, but the checkpoint has its own "
                "lm_head/kernel. To keep that head, pass --set tie_word_embeddings=false"
            )
        return Setting(False, FROM_SHAPES)
    if claimed and claimed.value:
        return claimed
    raise OpenSettingError(
        "the checkpoint is missing lm_head/kernel. It may be cut short between two records; fetch it "
        "again. If the model was trained with tied embeddings, pass --set tie_word_embeddings=true"
    )


def _rope_layout(evidence: Evidence) -> Setting:
    if evidence.rope_layout:
        return Setting(evidence.rope_layout, "--rope-layout")
    if evidence.metadata and evidence.metadata.rope_layout:
        return Setting(evidence.metadata.rope_layout, evidence.metadata.name)
    return Setting("interleaved", "default")
