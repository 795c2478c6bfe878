"""What each tensor of a PEFT adapter does to its base, and the tensors that have no place."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import streamconv
from tests.support import config_of, fill
from tests.support.checkpoints import load_tensors, naive_conversion, random_params, save_folder

BASE = naive_conversion(random_params(layers=1, dtype="f4"), head_dim=4)
EMBED, UP = "model.embed_tokens", "model.layers.0.mlp.up_proj"
ROWS = f"{EMBED}.token_adapter.trainable_tokens_delta"


def ones(*shape):
    return np.ones(shape, "f4")


@pytest.fixture
def merge(tmp_path, out):
    def run(tensors, is_tied=False, **keys):
        kept = {name: value for name, value in BASE.items() if not (is_tied and name == "lm_head.weight")}
        base = save_folder(tmp_path / "base", kept, tie_word_embeddings=is_tied)
        config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3} | keys
        adapter = fill(tmp_path / "adapter", {"adapter_config.json": config})
        named = {f"base_model.model.{name}": value for name, value in tensors.items()}
        save_file(named, adapter / "adapter_model.safetensors")
        streamconv.convert(adapter, out, base=base)
        return load_tensors(out)

    return run


def test_an_embeddings_factors_are_the_other_way_round(merge):
    down = np.vstack([np.arange(50), np.zeros(50)]).astype("f4")
    merged = merge({f"{EMBED}.lora_embedding_A": down, f"{EMBED}.lora_embedding_B": ones(16, 2)})
    assert np.allclose(merged[f"{EMBED}.weight"] - BASE[f"{EMBED}.weight"], 1.5 * np.arange(50)[:, None])


def test_a_trained_tensor_wins_over_the_original_beside_it(merge):
    tensors = {"model.norm.weight": 2 * ones(16), "model.norm.original_module.weight": 3 * ones(16)}
    tensors |= {"lm_head.weight": 4 * ones(50, 16), "lm_head.original_module.weight": 5 * ones(50, 16)}
    merged = merge(
        tensors | {f"{UP}.base_layer.weight": 6 * ones(24, 16)}, modules_to_save=["norm", "lm_head"]
    )
    assert [merged[f"{name}.weight"].mean() for name in ("model.norm", "lm_head", UP)] == [2, 4, 6]


def test_a_tied_head_shares_the_trained_rows(merge, out):
    merged = merge({ROWS: ones(2, 16)}, is_tied=True, trainable_token_indices=[49, 0])
    assert np.flatnonzero((merged[f"{EMBED}.weight"] == 1).all(axis=1)).tolist() == [0, 49]
    assert config_of(out)["tie_word_embeddings"] is True


def test_a_tied_head_starts_from_the_saved_embedding_but_not_from_a_trained_one(merge, out):
    tensors = {f"{EMBED}.weight": ones(50, 16), f"{EMBED}.original_module.weight": 2 * ones(50, 16)}
    merged = merge(tensors, is_tied=True, modules_to_save=["embed_tokens"])
    assert [merged[f"{name}.weight"].mean() for name in (EMBED, "lm_head")] == [1, 2]
    assert config_of(out)["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("tensors", "ids", "message"),
    [
        ({}, None, "is empty"),
        ({"own.weight": ones(16)}, None, "no place for: base_model.model.own.weight"),
        ({f"{UP}.trainable_tokens_delta": ones(1, 16)}, [0], "no place for"),
        ({"model.norm.weight": np.ones(16, "i1")}, None, "no weight of floats"),
        ({f"{UP}.lora_A.weight": ones(2, 16)}, None, "only one of the two factors"),
        ({f"{UP}.lora_B.weight": ones(24, 2)}, None, "only one of the two factors"),
        ({ROWS: ones(1, 16)}, None, "has no ids for"),
        ({ROWS: ones(1, 16)}, [-1], "does not fit"),
        ({ROWS: ones(1, 16)}, [50], "has 51 tokens, but peft saved no language head"),
        ({ROWS: ones(1, 16)}, [0, 1], "does not fit"),
    ],
)
def test_tensors_that_cannot_be_merged(merge, tensors, ids, message):
    with pytest.raises(streamconv.InputError, match=message):
        merge(tensors, trainable_token_indices=ids)
