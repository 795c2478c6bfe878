"""A real scheduler, with a worker that dies."""

import os
import signal
from concurrent.futures import Executor

import distributed

import streamconv
from tests.support import DATA, contents

SOURCE = DATA / "train_state"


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


def test_dask_with_a_worker_killed_mid_shard(tmp_path, out):
    streamconv.convert(SOURCE, tmp_path / "wanted")
    wanted = contents(tmp_path / "wanted")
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
