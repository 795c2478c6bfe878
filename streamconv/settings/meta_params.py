"""params.json, which holds the settings in Meta's and Mistral's own downloads."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from streamconv.basics.errors import InputError
from streamconv.families import Family
from streamconv.families.llama import LLAMA32
from streamconv.families.llama_scripts import LLAMA31
from streamconv.families.train_script import Values
from streamconv.settings.checks import check_settings
from streamconv.settings.facts import CONTEXT, Doubt, Fact, Rank, facts_of, family_named
from streamconv.settings.other_keys import unread_trainer_keys
from streamconv.settings.questions import Question

_SETTINGS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
    "sliding_window": "sliding_window",
    "_sliding_window": "sliding_window",
    "max_seq_len": "max_position_embeddings",
    "max_position_embeddings": "max_position_embeddings",
}
# The shapes show the sizes that these stand for. The vocabulary is often given as -1.
# mistral-finetune writes "lora" beside weights that it has merged.
_NOT_NEEDED = ("vocab_size", "multiple_of", "ffn_dim_multiplier", "max_batch_size", "lora")
# use_scaled_rope does not say by how much. That goes with the release, which the hidden size shows.
_SCALING_BY_HIDDEN_SIZE = {4096: LLAMA31, 8192: LLAMA31, 16384: LLAMA31, 2048: LLAMA32, 3072: LLAMA32}
_CONTEXT_BY_THETA: dict[object, int] = {500_000: 8192, 1_000_000: 16_384}  # Llama 3, and Code Llama.


@dataclass(frozen=True)
class MetaParams:
    name: str  # For messages.
    origin: str  # What its facts are shown to come from.
    document: Values

    @property
    def model_type(self) -> str:
        """Only Mistral's params.json states the feed-forward size, and it always does."""
        return "mistral" if "hidden_dim" in self.document else "llama"

    def facts(self, family: Family | None) -> list[Fact]:
        named = family_named(self.model_type, Rank.SOURCE, self.origin)
        if family is None:
            return named
        given = {key: value for key, value in self.document.items() if value is not None}
        is_scaled = given.pop("use_scaled_rope", False)
        try:
            stated = check_settings(family, {_SETTINGS[key]: given[key] for key in _SETTINGS if key in given})
        except ValueError as error:
            raise InputError(f"{self.name}: {error}") from None
        implied: dict[str, Any] = {
            "rope_theta": self._unstated_theta(stated),
            "rope_scaling": None,
            "sliding_window": None,
        }
        if is_scaled:
            implied |= _SCALING_BY_HIDDEN_SIZE.get(stated.get("hidden_size", 0)) or self._unknown_scaling()
        implied = {key: implied[key] for key in implied if key in family.specs() and key not in stated}
        return [
            *named,
            *facts_of(stated, Rank.SOURCE, self.origin),
            *facts_of(implied, Rank.SOURCE, f"implied by {self.origin}"),
            Fact(CONTEXT, self._published_context(stated), Rank.ASSUMED, "as in the published model"),
        ]

    def unread_keys(self, family: Family) -> list[Question]:
        used = (*_SETTINGS, *_NOT_NEEDED, "use_scaled_rope")
        unread = {key: value for key, value in self.document.items() if key not in used and value != -1}
        return unread_trainer_keys(unread, self.document, family, self.origin)

    def _published_context(self, stated: Values) -> int | Doubt:
        """That of the one published model that has these keys."""
        unknown = Doubt(f"{self.name} has no context length, and its keys fit no one published model")
        dim, eps, theta = (stated.get(key) for key in ("hidden_size", "rms_norm_eps", "rope_theta"))
        if self.model_type == "mistral":  # Nemo and later models have a larger vocabulary, or are Large 2.
            vocab = self.document.get("vocab_size")
            return 32_768 if isinstance(vocab, int) and vocab <= 32_768 and dim != 12_288 else unknown
        if theta not in (None, 10_000):
            return _CONTEXT_BY_THETA.get(theta, unknown)
        if dim == 8192 and "num_key_value_heads" not in stated:  # LLaMA 1's 65B.
            return 2048
        if eps == 1e-5:  # Llama 2.
            return 4096
        return 2048 if dim in (5120, 6656) else unknown  # LLaMA 1's 7B has the keys of Llama 2's 7B chat.

    def _unstated_theta(self, stated: Values) -> float | Doubt:
        """Mistral's first model, which is the one with a window, has Meta's theta."""
        if self.model_type != "mistral" or "sliding_window" in stated:
            return 10_000.0
        return Doubt(
            f"{self.name} has no rope_theta, and Mistral's own code and transformers assume different values",
            ((1e6, "as mistral-inference does"), (1e4, "as transformers does")),
        )

    def _unknown_scaling(self) -> dict[str, Any]:
        doubt = Doubt(
            f"{self.name} has use_scaled_rope, which does not say by how much, and this is no size that Meta "
            "has released",
            ((LLAMA31["rope_scaling"], "as in Llama 3.1"), (LLAMA32["rope_scaling"], "as in Llama 3.2")),
        )
        return LLAMA31 | {"rope_scaling": doubt}
