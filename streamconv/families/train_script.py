"""What we know of a training script. Each fork reads its own keys of a config, and ignores the rest.

The same facts serve both directions. They say what a run's metadata means, and whether a script would
run an imported model rightly.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from streamconv.families.rules import LM_HEAD, Role

Values = Mapping[str, Any]

LOAD_CHECKPOINT = "--load_checkpoint={checkpoint}"


def keys_named_alike(*settings: str, **other_keys: str) -> dict[str, str]:
    """For `TrainScript.reads`. Every script has the sizes and the token ids under transformers' names."""
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    token_ids = ("bos_token_id", "eos_token_id", "pad_token_id")
    return {name: name for name in (*sizes, *token_ids, *settings)} | other_keys


@dataclass(frozen=True, kw_only=True)
class TrainScript:
    name: str
    model_type: str  # Of the config in its metadata.
    reads: Mapping[str, str]  # For each setting that it takes from its config, the key there.
    fixes: Values = field(default_factory=dict)  # What it uses where it reads nothing.
    # For settings that no single key holds. It takes the config, and the names of the script's flags.
    decode: Callable[[Values, Collection[str]], Values] = lambda config, flags: {}
    # Flags or config keys that tell its metadata from that of the scripts listed after it.
    marks: tuple[str, ...] = ()
    # An upstream script has no mark of its own, so its metadata may be from a fork that reads more keys.
    has_unknown_forks: bool = False
    head: Role = LM_HEAD

    # How to start it on an imported model. The flags may name {checkpoint}, {config} and any setting.
    module: str | None = None  # None if we do not know how.
    flags: tuple[str, ...] = ()
    tokenizer_flag: str | None = None
    needs_sentencepiece: bool = False  # Its flag takes a tokenizer.model, where others take a folder.
    needs_tokenizer_json: bool = False  # In that folder.
    environment: Mapping[str, str] = field(default_factory=dict)
    advice: str | None = None

    def read(self, config: Values, flags: Collection[str] = ()) -> dict[str, Any]:
        """The settings that it takes from this config."""
        stated = {name: config[key] for name, key in self.reads.items() if config.get(key) is not None}
        return stated | dict(self.decode(config, flags))
