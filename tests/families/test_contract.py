"""What every registered family must do. tests/full/families/test_contract.py asks transformers too."""

from dataclasses import dataclass

import numpy as np
import pytest

import streamconv
from streamconv.families.family import Anatomy
from streamconv.families.llama import RULES, Llama, LlamaLike
from streamconv.families.rules import Rule
from tests.support import config_of
from tests.support.checkpoints import assert_same_tensors, load, load_tensors, save_folder
from tests.support.families import WITH_QWEN2, registered, tiny_checkpoint

IDS = [3, 1, 4, 1, 5, 9, 2, 6]


@pytest.fixture(params=WITH_QWEN2, ids=lambda family: family.__name__)
def family(request):
    with registered(request.param):
        yield request.param


def test_it_converts_verifies_and_comes_back(family, tmp_path, out):
    params, settings = tiny_checkpoint(family, tmp_path / "model")
    assert streamconv.inspect(tmp_path / "model", settings=settings).family == family.title
    streamconv.convert(tmp_path / "model", out, settings=settings)
    assert streamconv.verify(tmp_path / "model", out).tensors == len(params)
    streamconv.to_easylm(tmp_path / "model", tmp_path / "copy", settings=settings)
    assert_same_tensors(load(tmp_path / "copy"), params)
    streamconv.to_easylm(out, tmp_path / "back")
    streamconv.convert(tmp_path / "back", tmp_path / "again")
    assert_same_tensors(load_tensors(tmp_path / "again"), load_tensors(out))


def test_the_forward_pass_uses_every_weight(family, tmp_path, out):
    _, settings = tiny_checkpoint(family, tmp_path / "model")
    streamconv.convert(tmp_path / "model", out, settings=settings)
    tensors, logits = load_tensors(out), streamconv.score(out, ids=IDS, keep_logits=True).logits
    for name in (name for name in tensors if ".1." not in name):
        changed = save_folder(tmp_path / "changed", tensors | {name: tensors[name] * 1.5}, **config_of(out))
        assert np.abs(streamconv.score(changed, ids=IDS, keep_logits=True).logits - logits).max() > 1e-3, name


@dataclass(frozen=True, kw_only=True)
class WithPositions(LlamaLike):
    """It has an axis and a role of its own, a table that is not transposed, and a setting in its shapes."""

    title = model_type = "positions"
    anatomy = Anatomy(
        (*RULES, Rule("positions", "transformer/wpe/embedding", "model.wpe.weight", ("places", "hidden"))),
        rotary=None,
    )
    class_prefix = "Positions"

    @property
    def interleaved(self):
        return False

    @classmethod
    def settings_in_shapes(cls, sizes):
        return super().settings_in_shapes(sizes) | {"max_position_embeddings": sizes.length("places") - 2}


def test_a_new_axis_and_a_new_role_convert_and_are_not_scored(cli, tmp_path, out):
    with registered(WithPositions):
        params, settings = tiny_checkpoint(WithPositions, tmp_path / "model")
        streamconv.convert(tmp_path / "model", out, settings=settings)
        assert np.array_equal(load_tensors(out)["model.wpe.weight"], params["transformer/wpe/embedding"])
        assert config_of(out)["max_position_embeddings"] == 38
        cli("score", out, "--ids", 1, 2).refused("no use for model.wpe.weight")
        with pytest.raises(streamconv.InputError, match="the tensors have 38"):
            streamconv.convert(tmp_path / "model", out, settings=settings | {"max_position_embeddings": 99})


def test_without_a_rotary_embedding_a_head_may_have_an_odd_size(tmp_path):
    with registered(WithPositions):
        _, settings = tiny_checkpoint(WithPositions, tmp_path / "model")
        heads = {"num_attention_heads": 128, "num_key_value_heads": 128, "head_dim": 1}
        assert streamconv.inspect(tmp_path / "model", settings=settings | heads).problem is None


def test_a_family_inherits_no_presets_and_no_trainers(cli, tmp_path, out):
    @dataclass(frozen=True, kw_only=True)
    class Relative(Llama):
        title = model_type = "relative"

    with registered(Relative):
        _, settings = tiny_checkpoint(Relative, tmp_path / "model")
        result = streamconv.to_easylm(tmp_path / "model", out, settings=settings)
        assert result.trainers == []
        assert "does not know how to start the trainer" in result.notes[0]
        cli("convert", out, tmp_path / "hf", "--preset=7b").refused("it has none")


def test_the_bias_of_an_optional_weight_is_optional():
    assert [rule.bias().optional for rule in RULES] == [rule.optional for rule in RULES]
