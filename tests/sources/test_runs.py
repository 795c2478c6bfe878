"""A run's checkpoints by step, and the record of what each folder came from."""

import json
import os
import pickle
import shutil
import time

import numpy as np
import pytest

import streamconv
from tests.support import DATA, config_of, contents
from tests.support.checkpoints import SETTINGS, flip_bit, random_params, save, save_metadata


@pytest.fixture
def run(tmp_path):
    """Its unnumbered files are of step 7."""
    folder = tmp_path / "run"
    for place in (folder, folder / "milestone_20"):
        place.mkdir()
        save_metadata(place, **SETTINGS)
    for name in (
        "streaming_params_5",
        "streaming_params_10",
        "streaming_params",
        "milestone_20/streaming_params",
    ):
        save(folder / name, random_params(len(name)))
    for name in ("streaming_train_state_10", "streaming_train_state_3", "value_streaming_params_30"):
        save(folder / name, random_params(len(name)), "params/params/")
    return folder


def test_inspect_lists_them_by_step(cli, run):
    listed = [(saved.step, saved.kind) for saved in streamconv.inspect(run).checkpoints]
    kinds = ["train state", "params", "params", "params", "train state", "params", "value params"]
    assert listed == list(zip([3, 5, 7, 10, 10, 20, 30], kinds, strict=True))
    outcome = cli("inspect", run)
    marked = [line.split()[-1] for line in outcome.out.splitlines() if line.startswith("* step")]
    names = ["train_state_3", "params_5", "params", "params_10"]
    assert marked == [*(f"streaming_{name}" for name in names), "milestone_20/streaming_params"]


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
    assert streamconv.verify(run, out).source == str(run / name)  # The record gives the step.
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


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def save_train_state(path, step, seed):
    params = {f"params/params/{name}": value for name, value in random_params(seed).items()}
    return save(path, {"step": np.int32(step)} | params)


def step_written(out):
    return config_of(out, "streamconv.json")["source"]["step"]


def test_a_train_states_own_step_outranks_metadata_that_is_ahead(cli, tmp_path, out):
    run = save_train_state(tmp_path / "run/streaming_train_state", step=4, seed=1).parent
    save(run / "streaming_params_2", random_params())
    save_metadata(run, **SETTINGS)  # Of step 7.
    cli("convert", run, out, "--step", 7).refused("no checkpoint of step 7", "2, 4")
    assert list(streamconv.convert(run, out, step="all").steps) == [2, 4]
    assert step_written(out / "step-4") == 4


@pytest.mark.parametrize("own_step", [7, 4], ids=["saved", "metadata ahead"])
def test_latest_passes_over_params_that_a_train_state_has_replaced(tmp_path, out, own_step):
    run = save(tmp_path / "run/streaming_params", random_params()).parent
    save_metadata(run, **SETTINGS)
    state = save_train_state(run / "streaming_train_state", own_step, seed=1)
    streamconv.convert(run, out, step="latest")
    streamconv.verify(state, out)
    assert (step_written(out), streamconv.inspect(run / "streaming_params").step) == (own_step, None)


def test_latest_takes_params_that_have_replaced_a_train_state(tmp_path, out):
    run = save_train_state(tmp_path / "run/streaming_train_state", step=4, seed=1).parent
    flags = {"checkpointer.save_optimizer_state": False}
    (run / "metadata.pkl").write_bytes(pickle.dumps({"step": 7, "variant": flags, "llama_config": SETTINGS}))
    save(run / "streaming_params", random_params())
    streamconv.convert(run, out, step="latest")
    assert (step_written(out), streamconv.verify(run, out).source) == (7, str(run / "streaming_params"))


def test_params_that_are_older_than_their_metadata_do_not_get_its_step(cli, run, out):
    shutil.rmtree(run / "milestone_20")
    for name in ("streaming_params_10", "streaming_train_state_10"):
        (run / name).unlink()
    age(run / "streaming_params", 600)
    for step in ("latest", "all", 7):
        outcome = cli("convert", run, out, "--step", step, "--json")
        outcome.refused("metadata.pkl is of step 7, but was written after it")
        assert json.loads(outcome.out)["error"]["retry"] is True
    assert sorted(os.listdir(out)) == ["step-3", "step-5"]
    assert "left unknown" in streamconv.convert(run / "streaming_params", out).notes[-1]
    assert step_written(out) is None


@pytest.mark.parametrize("length", [0, 999, None], ids=["empty", "within a tensor", "between tensors"])
def test_only_a_newest_checkpoint_that_is_incomplete_is_worth_retrying(run, out, length):
    def is_worth_retrying(name, step):
        save(run / name, dict(list(random_params().items())[:5]))
        if length is not None:
            os.truncate(run / name, length)
        with pytest.raises(streamconv.InputError) as failure:
            streamconv.convert(run, out, step=step)
        return failure.value.retry

    assert is_worth_retrying("streaming_params_40", "latest")
    assert not is_worth_retrying("streaming_params_5", 5)
    age(run / "streaming_params_40", 86_400)
    with pytest.raises(streamconv.InputError) as failure:
        streamconv.convert(run, out, step="latest")
    assert not failure.value.retry


def test_the_drop_ins_take_the_step_that_they_ask_for(drop_in, drop_in_back, run, tmp_path, out):
    back = ["--checkpoint_dir", run, "--output_file", tmp_path / "back", "--llama.hidden_size=16"]
    for command, flags in ((drop_in, ["--load_checkpoint", run, "--output_dir", out]), (drop_in_back, back)):
        command(*flags).refused("--step")
        assert command(*flags, "--step=5", "--overwrite").code == 0


def launch(run, loaded, *steps, unnumbered=None):
    for step, ending in [
        *((step, f"_{step}") for step in steps),
        *([(unnumbered, "")] if unnumbered else []),
    ]:
        metadata = {"step": step, "variant": {"load_checkpoint": loaded}, "llama_config": SETTINGS}
        run.mkdir(parents=True, exist_ok=True)
        (run / f"metadata{ending}.pkl").write_bytes(pickle.dumps(metadata))
        save(run / f"streaming_params{ending}", random_params(step + len(loaded)))
    return run


@pytest.mark.parametrize("unnumbered", [None, 5])
def test_a_restart_from_params_starts_the_count_again(cli, tmp_path, out, unnumbered):
    run = launch(tmp_path / "run", "params::base", 6, 12, unnumbered=unnumbered and 12)
    launch(run, "params::run/streaming_params", 4, unnumbered=unnumbered)
    for step in ("latest", "all", "milestones"):
        cli("convert", run, out, "--step", step).refused(
            "streaming_params_12", "params::run/streaming_params"
        )
    assert not out.exists()
    assert cli("convert", run, out, "--step", 4).code == 0


def test_a_restart_that_has_passed_the_old_steps_is_the_latest(cli, tmp_path, out):
    run = launch(launch(tmp_path / "run", "params::base", 6), "params::run/streaming_params", unnumbered=6)
    cli("convert", run, out, "--step", 6).refused("several launches")
    launch(run, "params::run/streaming_params", unnumbered=9)
    assert cli("convert", run, out, "--step", "latest").code == 0
    assert step_written(out) == 9


def test_a_copy_of_a_resumed_run_raises_no_alarm(tmp_path, out):
    run = launch(launch(tmp_path / "run", "params::base", 2, 4), "trainstate::run/state", 6, 8, unnumbered=7)
    for seconds, path in enumerate(sorted(run.glob("*_[0-9]*"))):
        age(path, 1000 * seconds)
    assert list(streamconv.convert(run, out, step="all").steps) == [2, 4, 6, 7, 8]
    assert streamconv.convert(run, out / "step-8", step="latest").already_done


def test_milestones_leave_out_the_save_that_is_overwritten(cli, tmp_path, out):
    run = launch(tmp_path / "run", "", unnumbered=3)
    assert "no such steps yet" in cli("convert", run, out, "--step", "milestones").out
    cli("verify", run, out, "--step", "milestones").refused("nothing to verify")
    launch(run, "", 4, unnumbered=5)
    assert list(streamconv.convert(run, out, step="milestones").steps) == [4]
    cli("verify", run, out).refused("step-4", "--step all")
    assert cli("verify", run, out, "--step", "Milestones").code == 0


def test_the_loggers_subfolder(cli, tmp_path, out):
    run = launch(tmp_path / "runs/0a1b", "", unnumbered=3).parent
    (run / "crashed").mkdir()
    os.utime(run / "0a1b/streaming_params", (1e9, 1e9))
    os.utime(run / "0a1b/metadata.pkl", (1e9, 1e9))
    assert streamconv.inspect(run).checkpoints[0].saved_at == "2001-09-09T01:46:40+00:00"
    assert "2001-09-09 01:46:40 UTC" in cli("inspect", run).out
    streamconv.convert(run, out)
    streamconv.verify(run, out)
    launch(run / "2c3d", "", 1)
    outcome = cli("convert", run, out, "--step", "all")
    outcome.refused("runs/0a1b (saved step 3 at 2001-09-09T01:46:40+00:00)", "runs/2c3d (saved step 1 at")
    assert "crashed" not in outcome.err
    for command in ("convert", "verify"):
        assert cli(command, run, tmp_path / "steps", "--step=all", "--ignore-file=0a1b").code == 0
    assert cli("verify", run, out, "--ignore-file=2c3d").code == 0


def test_a_launch_from_a_train_state_does_not_hide_an_earlier_restart(cli, tmp_path, out):
    run = launch(launch(tmp_path / "run", "params::base", 1, 9), "trainstate::run/streaming_train_state", 2)
    for step in ("latest", "milestones"):
        cli("convert", run, out, "--step", step).refused("several launches")


def test_a_save_that_is_replaced_while_earlier_steps_are_converted_keeps_no_old_number(cli, tmp_path, out):
    run = launch(tmp_path / "run", "", 50, unnumbered=100)
    with pytest.raises(streamconv.SourceChangedError, match="no longer holds step 100") as failure:
        streamconv.convert(run, out, step="all", on_start=lambda _: launch(run, "", unnumbered=200))
    assert (failure.value.retry, os.listdir(out)) == (True, ["step-50"])
    assert list(streamconv.convert(run, out, step="all").steps) == [50, 200]


def test_a_run_in_output_is_never_written_into_unless_it_is_the_source(cli, tmp_path):
    run = launch(tmp_path / "run/0a1b", "", unnumbered=3).parent
    streamconv.convert(run, tmp_path / "hf")
    before = contents(run)
    for source in (tmp_path / "hf", DATA / "gqa"):
        for output in (run, run / "0a1b"):
            cli("convert", source, output, "--overwrite").refused("holds the training run", "swapped")
    assert contents(run) == before
    assert [streamconv.convert(run, run).already_done for _ in range(2)] == [False, True]
    assert streamconv.convert(run / "0a1b/streaming_params", run).already_done
    assert streamconv.verify(run, run).source.endswith("0a1b/streaming_params")


def test_a_model_at_the_top_and_a_run_in_a_subfolder_is_asked_about(cli, tmp_path, out):
    streamconv.convert(DATA / "gqa", both := tmp_path / "both")
    launch(both / "0a1b", "", unnumbered=3)
    cli("convert", both, out).refused("a model at its top", "--step", "--ignore-file 0a1b")
    for options, source in (
        ({"step": "latest"}, both / "0a1b/streaming_params"),
        ({"ignore_file": "0a1b"}, both),
    ):
        streamconv.convert(both, out, overwrite=True, **options)
        assert streamconv.verify(both, out).source == str(source)


def test_verify_of_another_step_says_so(cli, run, out):
    streamconv.convert(run, out, step=5)
    for source in ([run, "--step", 10], [run, "--step", 3], [run / "streaming_params_10"]):
        cli("verify", source[0], out, *source[1:]).refused("made from step 5, and SOURCE is step")


def test_the_steps_of_a_run_are_announced_once_and_named_by_score(cli, tmp_path, out):
    told = cli("convert", launch(tmp_path / "run", "", 200, 1000), out, "--step=milestones").err
    assert (told.count("source  "), told.count("generation will not stop"), told.count("rope_theta")) == (
        2,
        1,
        1,
    )
    outcome = cli("score", out)
    outcome.refused("has step-200/, step-1000/", "Give one of them")
    assert "convert the checkpoint first" not in outcome.err
