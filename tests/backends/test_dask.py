import os

import dask
import dask.dataframe as dd
import polars as pl
import pytest
from click.testing import CliRunner
from distributed import Client, LocalCluster, SchedulerPlugin, futures_of

import fastclf as fc
from fastclf.cli import main
from tests.backends.common import SHAPES, assert_same_answers, shaped
from tests.support import assert_same, synthetic

OPTIONS = {"label": "y", "score": ["a", "b"], "by": "g"}

pytestmark = pytest.mark.xdist_group("dask")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        LocalCluster(dashboard_address=None, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def on_dask(data, partitions=5):
    return dd.from_pandas(data.to_pandas(use_pyarrow_extension_array=True), npartitions=partitions)


@pytest.mark.parametrize("shape", SHAPES)
def test_any_shape_on_the_default_scheduler(shape):
    data, options = shaped(shape), OPTIONS | {"overall": True, "weight": "w"}
    assert_same_answers(fc.evaluate(on_dask(data, 11), **options), fc.evaluate(data, **options))


def test_a_giant_segment_is_split_across_a_real_cluster(client):
    data = shaped("one giant segment")
    with dask.config.set(scheduler=client):
        ev = fc.evaluate(on_dask(data), **OPTIONS)
        assert_same_answers(ev, fc.evaluate(data, **OPTIONS))
    parts = futures_of(
        [part.record for ranking in ev.state.levels[0].rankings for part in ranking.parts]
    )
    held = {worker for workers in client.who_has(parts).values() for worker in workers}
    assert len(held) == 2
    assert len(ev.state.levels[0].rankings[0].ledgers) > 4


def test_a_users_metric_empty_partitions_and_errors(client):
    fc.confusion_metric(lambda c: c.tp - c.fp, name="net")
    data = synthetic(2000).sort("k")
    frame = on_dask(data)
    ev = fc.evaluate(frame[frame["k"] > 1], scheduler=client, **OPTIONS)
    assert_same(
        ev.best_threshold("net"),
        fc.evaluate(data.filter(pl.col("k") > 1), **OPTIONS).best_threshold("net"),
    )
    with pytest.raises(fc.InputError, match="Did you mean 'a'"):
        fc.evaluate(frame, label="y", score="A")
    with pytest.raises(fc.InputError, match="more than two labels"):
        fc.evaluate(frame, label="k", score="a", scheduler=client)


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_the_command_line_on_a_scheduler(client, tmp_path, form):
    getattr(synthetic(2000), f"write_{form}")(path := tmp_path / f"data.{form}")
    command = ["evaluate", str(path), "--label", "y", "--score", "a", "--by", "g"]
    local, remote = (
        CliRunner().invoke(main, command + more)
        for more in ([], ["--scheduler", client.scheduler.address])
    )
    assert (remote.exit_code, remote.stdout) == (0, local.stdout)


class KillOnce(SchedulerPlugin):
    """Kills the worker that is first to finish a task of the named step."""

    def __init__(self, step):
        self.step, self.killed = step, None

    async def start(self, scheduler):
        self.scheduler = scheduler

    def transition(self, key, start, finish, *args, worker=None, **kwargs):
        if not self.killed and finish == "memory" and self.step in str(key):
            self.killed = self.scheduler.workers[worker].pid
            os.kill(self.killed, 9)


@pytest.mark.parametrize("step", ["make_run", "settle"])
def test_a_worker_dies_mid_job(client, step):
    data = synthetic(3000)
    client.wait_for_workers(2)
    client.register_plugin(KillOnce(step), name=step)
    found = fc.evaluate(on_dask(data), scheduler=client, **OPTIONS).metrics()
    assert client.cluster.scheduler.plugins[step].killed
    assert_same(found, fc.evaluate(data, **OPTIONS).metrics())
