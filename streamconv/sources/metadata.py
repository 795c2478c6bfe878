"""metadata.pkl: `{step, variant, flags, FAMILY_config}`, which the trainer saves beside a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from streamconv.errors import InputError, safe_text
from streamconv.families import Family
from streamconv.families.family import RunFacts
from streamconv.formats.pickle_data import read_pickle
from streamconv.formats.signatures import bad_download
from streamconv.settings.claims import check_settings
from streamconv.sizes import MIB

MAX_METADATA_BYTES = 1 * MIB  # EasyLM's is 8 KB.

_IGNORE_IT = "Pass --no-metadata to ignore it"
_SAME_TYPE = {"video_llama": "llama"}


@dataclass(frozen=True)
class Metadata:
    name: str
    step: int | None = None
    model_type: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    # Tulu's PPO trainer saves a value model too, and describes only the policy.
    value_model_differs: bool = False

    def facts(self, family: Family) -> RunFacts:
        if self.model_type is None:
            return RunFacts({})
        facts = family.read_run(self.config)
        facts.stated.pop("architectures", None)  # It is copied from the base model, whatever the head.
        try:
            check_settings(
                family, {k: self.config[k] for k in family.constants if self.config.get(k) is not None}
            )
            return RunFacts(check_settings(family, facts.stated), facts.implied, facts.questions)
        except ValueError as error:
            raise InputError(f"{self.name}: {error}. {_IGNORE_IT}") from None


def parse_metadata(content: bytes, name: str) -> Metadata:
    """Only the family's config is trusted for settings: in 2023, `flags` and `variant` held 7B's defaults."""
    name, kind = safe_text(name), bad_download(content)
    try:
        document = None if kind else read_pickle(content)
    except ValueError as error:
        kind = f"damaged ({str(error)[:200]})"
    if kind:
        raise InputError(f"{name} is {kind}. Or pass --no-metadata to ignore it")
    if document is None:
        return Metadata(name)
    if not isinstance(document, dict):
        raise InputError(f"{name} is not EasyLM's metadata. {_IGNORE_IT}")
    step = document["step"] if type(document.get("step")) is int else None
    key = (
        "llama_config"
        if "llama_config" in document
        else next((k for k in document if k.endswith("_config")), None)
    )
    if key is None:
        return Metadata(name, step)
    config = document[key]
    if not isinstance(config, dict):
        raise InputError(f"{name} has a {key[:80]} that cannot be read. {_IGNORE_IT}")
    # Some forks keep the name llama_config for another family.
    stated = config.get("model_type") if key == "llama_config" else None
    model_type = (stated if isinstance(stated, str) and stated else key.removesuffix("_config")).lower()[:80]
    return Metadata(
        name, step, _SAME_TYPE.get(model_type, model_type), config, _differ(document.get("variant"))
    )


def _differ(variant: object) -> bool:
    if not isinstance(variant, dict):
        return False
    pairs = [
        [variant.get(f"{verb}_llama_config_{who}") for who in ("policy", "reward")]
        for verb in ("load", "update")
    ]
    return any(not isinstance(policy, (str, type(None))) or policy != reward for policy, reward in pairs)
