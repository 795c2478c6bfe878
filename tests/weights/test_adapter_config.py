"""What each key of adapter_config.json means for one module."""

import pytest

from streamconv import InputError
from streamconv.weights.peft_config import PeftConfig

UP = "model.layers.1.mlp.up_proj"


def config(**keys):
    return PeftConfig("file", {"peft_type": "LORA", **keys})


def test_the_kinds_of_adapter_that_only_add_a_product():
    for start in (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora"):
        assert config(init_lora_weights=start).unread_keys() == []
    for task in (None, "CAUSAL_LM", "CASUAL_LM", "SEQ_CLS"):
        assert config(task_type=task).is_classifier is (task == "SEQ_CLS")
    for keys in ({}, {"peft_type": "LORA", "task_type": "TOKEN_CLS"}):
        with pytest.raises(InputError, match="only plain LoRA"):
            PeftConfig("file", keys)


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ({}, True),
        ({"target_modules": "all-linear"}, True),
        ({"target_modules": r".*\.up_proj"}, True),
        ({"target_modules": "up_proj"}, False),
        ({"target_modules": ["mlp.up_proj"]}, True),
        ({"target_modules": ["proj"]}, False),
        ({"target_modules": ["proj"], "ensure_weight_tying": True}, False),
        ({"exclude_modules": ["up_proj"]}, False),
        ({"layers_to_transform": []}, True),
        ({"layers_to_transform": 1}, True),
        ({"layers_to_transform": [0, 1]}, True),
        ({"layers_to_transform": [0], "target_modules": ["up_proj"]}, False),
    ],
)
def test_the_modules_that_are_adapted(keys, wanted):
    assert config(**keys).adapts(UP, 1) is wanted


def test_the_head_is_in_no_layer():
    assert config(layers_to_transform=[0]).adapts("lm_head", None)
    assert config(target_modules=["embed_tokens"], ensure_weight_tying=True).adapts("lm_head", None)
    assert not config(target_modules=["embed_tokens"]).adapts("lm_head", None)


def test_what_was_trained_besides_the_factors():
    own = config(modules_to_save=["norm"], trainable_token_indices={"embed_tokens": [3], "lm_head": [4]})
    assert [own.trains_whole(module) for module in ("model.norm", "lm_head")] == [True, False]
    assert [own.trained_tokens(module) for module in ("model.embed_tokens", "lm_head", UP)] == [
        [3],
        [4],
        None,
    ]
