"""What every registered family must do. tests/full/families/test_contract.py asks transformers too."""

import numpy as np
import pytest

import streamconv
from streamconv.families import FAMILIES
from tests.support import config_of
from tests.support.checkpoints import assert_same_tensors, load, load_tensors, save_folder
from tests.support.families import tiny_checkpoint

IDS = [3, 1, 4, 1, 5, 9, 2, 6]


@pytest.fixture(params=FAMILIES, ids=lambda family: family.__name__)
def family(request):
    return request.param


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
