"""Shards as tasks of a caller's executor."""

import multiprocessing
import os
import signal
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import distributed
import numpy as np
import pytest

import streamconv
from tests.support import DATA, contents
from tests.support.checkpoints import HEADS, random_params, save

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
        streamconv.convert(save(tmp_path / "model", params), out, settings=HEADS, executor=executor)
    assert not out.exists()


def test_a_worker_with_other_code_is_refused(out, monkeypatch):
    monkeypatch.setattr("streamconv.engine.tasks.build_id", iter(range(100)).__next__)
    with ThreadPoolExecutor(1) as executor, pytest.raises(streamconv.UsageError, match="another version"):
        streamconv.convert(SOURCE, out, executor=executor)


class KillsOneWorker(Executor):
    """The first worker to be given the third shard dies with half of it written."""

    def __init__(self, executor, flag):
        self.executor, self.flag, self.tasks = executor, flag, 0

    def submit(self, function, job, shard):
        flag = self.flag
        self.tasks += 1

        def task(job, shard):
            if "00003-of" in shard.name and not flag.exists():
                flag.touch()
                write, calls = os.pwrite, iter(range(5))
                os.pwrite = lambda *args: (
                    os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 4 else write(*args)
                )
            return function(job, shard)

        return self.executor.submit(task, job, shard)


def test_dask_with_a_worker_killed_mid_shard(tmp_path, out, wanted):
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        local_directory=tmp_path,
    )
    with cluster, distributed.Client(cluster) as client:
        executor = KillsOneWorker(client.get_executor(), tmp_path / "killed")
        streamconv.convert(SOURCE, out, executor=executor)
        assert executor.flag.exists()
        assert (executor.tasks, contents(out)) == (12, wanted)
