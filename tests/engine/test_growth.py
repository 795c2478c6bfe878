"""A vocabulary that grows."""

import numpy as np
import pytest

import streamconv
from tests.support import CASES, DATA, FIXTURES, arguments, config_of
from tests.support.checkpoints import SETTINGS, flip_bit, load_tensors, random_params, save
from tests.support.meta import random_model, write_meta


def assert_grown(found, before, added):
    assert found.keys() == before.keys()
    for name, old in before.items():
        new = found[name]
        assert new[: len(old)].tobytes() == old.tobytes(), name
        if any(part in name for part in ("embed_tokens", "wte", "lm_head")):
            mean = np.broadcast_to(old.astype("f8").mean(axis=0), (added, *old.shape[1:]))
            np.testing.assert_allclose(new[len(old) :].astype("f8"), mean, 2**-7, 2e-4, err_msg=name)
        else:
            assert new.shape == old.shape


@pytest.mark.parametrize("fixture", FIXTURES)
def test_new_rows_are_the_mean_for_every_kind_of_source(cli, tmp_path, out, fixture):
    source, flags = arguments(fixture)
    cli("convert", source, tmp_path / "before", *flags)
    vocab = config_of(tmp_path / "before")["vocab_size"] + 5
    assert cli("convert", source, out, *flags, f"--set=vocab_size={vocab}").code == 0
    assert config_of(out)["vocab_size"] == vocab
    assert_grown(load_tensors(out), load_tensors(tmp_path / "before"), 5)
    assert cli("verify", source, out, *flags).code == 0


def test_through_a_temporary_file_and_into_a_checkpoint(cli, tmp_path, out):
    params = random_params(vocab=20_000, hidden=1024, layers=1, head_dim=256)
    params["lm_head/kernel"] += 1  # So that the mean is not near 0.
    source = save(tmp_path / "model", params)
    streamconv.convert(source, before := tmp_path / "before", settings=SETTINGS)
    streamconv.convert(source, out, settings=SETTINGS | {"vocab_size": 30_001}, max_memory="64m")
    assert_grown(load_tensors(out), load_tensors(before), 10_001)
    back = streamconv.to_easylm(before, tmp_path / "back", settings={"vocab_size": 30_001}, max_memory="64m")
    streamconv.verify(before, back.output)
    streamconv.verify(back.output, out)
    flip_bit(out, "lm_head.weight", (30_000, 5))
    cli("verify", source, out).refused("differs at [30000, 5]")


def test_metas_parts(tmp_path, out):
    meta = write_meta(tmp_path / "meta", *random_model(), 4)
    streamconv.convert(meta, tmp_path / "before")
    streamconv.convert(meta, out, settings={"vocab_size": 50})
    assert_grown(load_tensors(out), load_tensors(tmp_path / "before"), 2)


def test_a_diff_may_have_more_rows_than_its_base(cli, out):
    case = CASES / "delta_with_added_row"
    streamconv.convert(case / "delta", out, base=case / "base")
    base, delta = (load_tensors(case / name)["lm_head.weight"] for name in ("base", "delta"))
    wanted = (delta.astype("f4") + np.vstack([base, 0 * base[:1]]).astype("f4")).astype(delta.dtype)
    assert load_tensors(out)["lm_head.weight"].tobytes() == wanted.tobytes()
    streamconv.verify(case / "delta", out, base=case / "base")


def test_nothing_is_cut(cli, out):
    cli("convert", DATA / "gqa", out, "--set=vocab_size=10").refused("never cut")
