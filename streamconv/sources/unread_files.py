"""Files beside a model that may hold more of it, such as norms that were trained beside an adapter."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from streamconv.formats import hf_folder
from streamconv.settings.questions import Question, is_among
from streamconv.sources.source import Source
from streamconv.storage import locations

_MAY_HOLD_WEIGHTS = re.compile(
    r"(?i)[^.].*\.(safetensors|bin|pt|pth|ckpt|msgpack)(\.tar|\.lora)?|(weights|adapter).*\.npz"
)
_TRAINERS_STATE = re.compile(
    r"(?i)(training_args|optim|(lr_)?scheduler|scaler|sampler|(rng|random|recipe|trainer|dl|extra)_state"
    r"|data_?loader|pytorch_model_fsdp|.*_(optim|model)_states).*"
)
# Publishers add these beside a model, and they hold that same model.
_OTHER_FORMAT = re.compile(
    r"consolidated\b.*|flax_model\b.*|openvino_.*|ggml\b.*|(pytorch_)?model\.(fp16|bf16|fp32)\b.*"
)


def unread_files(source: Source, names: Collection[str], ignored: Sequence[str] | None) -> list[Question]:
    """`names` are those of the files at the top of its folder."""
    read = {locations.base_name(file.location) for file in source.files}

    def is_accounted_for(name: str) -> bool:
        # A model's reader has compared every other set of weights under transformers' names with its own.
        is_same_model = (
            name.startswith("adapter_model.") if source.adapter else hf_folder.is_weight_file(name)
        )
        return bool(name in read or is_same_model or _TRAINERS_STATE.match(name) or _OTHER_FORMAT.match(name))

    worry = f"{source.name} holds {{}}, which may be weights of this model and would not be read"
    if hf_folder.ADAPTER_CONFIG in names and not source.adapter:
        worry += ". To merge the adapter there, give its base with --base"
    questions = []
    for name in sorted(names):
        if _MAY_HOLD_WEIGHTS.fullmatch(name) and not is_accounted_for(name):
            # One flag can cover all the shards of a model.
            shown = name if is_among(name, ignored) else re.sub(r"-\d+-of-", "-*-of-", name)
            location = locations.canonical(locations.child(source.location, name))
            questions.append(
                Question(shown, f"{worry}. To go on without that", "ignore_file", shown, location)
            )
    return questions
