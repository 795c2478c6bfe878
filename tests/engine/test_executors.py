"""Shards as tasks of a caller's executor."""

import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import streamconv
from tests.support import DATA, contents
from tests.support.checkpoints import SETTINGS, random_params, save

SOURCE = DATA / "train_state"


@pytest.fixture
def wanted(tmp_path):
    streamconv.convert(SOURCE, tmp_path / "wanted")
    return contents(tmp_path / "wanted")


def test_a_process_pool(out, wanted):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        streamconv.convert(SOURCE, out, executor=executor)
    assert contents(out) == wanted


def test_a_tasks_error_reaches_the_caller_and_nothing_stays(tmp_path, out):
    params = random_params(layers=6)
    params["transformer/h/2/attention/wo/kernel"][0, 0] = np.nan
    with ThreadPoolExecutor(2) as executor, pytest.raises(streamconv.InputError, match="h/2/attention/wo"):
        streamconv.convert(save(tmp_path / "model", params), out, settings=SETTINGS, executor=executor)
    assert not out.exists()


def test_errors_survive_the_way_back_from_another_process(tmp_path, out):
    with pytest.raises(streamconv.InputError, match="--set num_attention_heads") as caught:
        streamconv.convert(save(tmp_path / "model", random_params()), out)
    for error in caught.value, streamconv.StorageError("busy", retry=True):
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), copy.retry) == (type(error), str(error), error.retry)


def test_a_worker_with_other_code_is_refused(out, monkeypatch):
    monkeypatch.setattr("streamconv.engine.tasks.build_id", iter(range(100)).__next__)
    with ThreadPoolExecutor(1) as executor, pytest.raises(streamconv.UsageError, match="another version"):
        streamconv.convert(SOURCE, out, executor=executor)
