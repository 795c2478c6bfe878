"""A run's checkpoints by step, and the record of what each folder came from."""

import json
import os
import shutil

import pytest

import streamconv
from tests.support import DATA, config_of, contents
from tests.support.checkpoints import SETTINGS, flip_bit, random_params, save, save_metadata


@pytest.fixture
def run(tmp_path):
    """Its unnumbered files are of step 7."""
    folder = tmp_path / "run"
    for name in (
        "streaming_params_5",
        "streaming_params_10",
        "streaming_params",
        "milestone_20/streaming_params",
    ):
        save(folder / name, random_params(len(name)))
    for name in ("streaming_train_state_10", "streaming_train_state_3", "value_streaming_params_30"):
        save(folder / name, random_params(len(name)), "params/params/")
    for place in (folder, folder / "milestone_20"):
        save_metadata(place, **SETTINGS)
    return folder


def test_inspect_lists_them_by_step(cli, run):
    listed = [(saved.step, saved.kind) for saved in streamconv.inspect(run).checkpoints]
    kinds = ["train state", "params", "params", "params", "train state", "params", "value params"]
    assert listed == list(zip([3, 5, 7, 10, 10, 20, 30], kinds, strict=True))
    outcome = cli("inspect", run)
    assert (outcome.code, "milestone_20/streaming_params" in outcome.out) == (0, True)


@pytest.mark.parametrize(
    ("step", "name"),
    [
        (10, "streaming_params_10"),
        ("3", "streaming_train_state_3"),
        (7, "streaming_params"),
        ("LATEST", "milestone_20/streaming_params"),
    ],
)
def test_a_step_picks_one_and_prefers_params(run, out, step, name):
    streamconv.convert(run, out, step=step)
    streamconv.verify(run / name, out)
    assert config_of(out, "streamconv.json")["source"]["step"] == (20 if step == "LATEST" else int(step))


def test_steps_that_cannot_be_had(cli, run, out):
    cli("convert", run, out).refused("several checkpoints", "--step")
    cli("convert", run, out, "--step", 30).refused("no checkpoint of step 30", "3, 5, 7, 10, 20")
    cli("convert", run, out, "--step", "last").refused("--step", code=2)
    cli("convert", run / "streaming_params", out, "--step", 7).refused("is a file", code=2)
    (run / "metadata.pkl").unlink()
    cli("convert", run, out, "--step", "latest").refused("gives the step of streaming_params")


def test_all_goes_on_past_a_bad_step_and_then_skips_those_that_are_done(cli, run, out):
    good = shutil.copy(run / "streaming_params_5", run.parent)
    os.truncate(run / "streaming_params_5", 999)
    outcome = cli("convert", run, out, "--step", "all", "--json")
    outcome.refused("1 of 5 steps failed (5)", "cut short")
    assert list(json.loads(outcome.out)["steps"]) == ["3", "7", "10", "20"]
    assert sorted(os.listdir(out)) == ["step-10", "step-20", "step-3", "step-7"]
    shutil.copy(good, run)
    result = streamconv.convert(run, out, step="all")
    assert [step for step, done in result.steps.items() if not done.already_done] == [5]
    assert cli("verify", run, out, "--step", "all").out.count("matches") == 5


def test_all_does_not_take_a_folder_of_other_weights_for_done(cli, run, out):
    streamconv.convert(run, out, step="all")
    save(run / "streaming_params_5", random_params(99))
    flip_bit(out / "step-3", "model.norm.weight", (0,))
    cli("convert", run, out, "--step", "all").refused("2 of 5 steps failed (3, 5)", "--overwrite")


def test_the_record(tmp_path, out):
    source = DATA / "lora_adapter"
    metadata = source / "checkpoint_40/metadata.pkl"
    streamconv.convert(source, out, base=source / "base", dtype="fp32", metadata=metadata, max_memory="1g")
    record = config_of(out, "streamconv.json")
    size = (source / "checkpoint_40/streaming_params").stat().st_size
    assert (record["format_version"], record["streamconv_version"]) == (1, streamconv.__version__)
    assert (record["source"], record["base"]["name"]) == (
        {"name": "streaming_params", "size": size, "step": 40},
        "base",
    )
    assert record["options"] == {"base": True, "dtype": "fp32", "metadata": True}
    assert record["settings"]["lora_alpha"] == {"value": 12.0, "origin": "metadata.pkl"}
    assert "/" not in json.dumps(record)
    assert "lora_alpha" in streamconv.verify(source, out, base=source / "base").unchecked_settings

    moved = shutil.copytree(source, tmp_path / "elsewhere")
    streamconv.convert(moved, tmp_path / "again", base=moved / "base", dtype="fp32", metadata=metadata)
    assert contents(tmp_path / "again") == contents(out)
