"""Several ranks, under the real torchrun."""

import socket
from pathlib import Path

import pytest
from torch.distributed import Store

from asynclog import AsyncLogger, AsyncLogWarning, read_jsonl
from support.ranks import torchrun
from support.tensorboard import scalars
from support.waiting import run_script


def as_lists(curves):
    return {name: [[s, pytest.approx(v)] for s, v in points] for name, points in curves.items()}


@pytest.mark.slow
def test_it_matches_all_reduce_and_uses_no_collective():
    reports = torchrun(
        4,
        """
        generator = torch.Generator().manual_seed(rank)
        data = torch.rand(30, 2, 2, generator=generator, dtype=torch.float64)  # step, micro-batch

        def reduced(tensor, op=dist.ReduceOp.SUM):
            dist.all_reduce(tensor := tensor.clone(), op)
            return tensor

        values, weights = data.unbind(2)
        total, weight = reduced((values * weights).sum(1)), reduced(weights.sum(1))
        expected = {
            "mean": total / weight,
            "sum": reduced(values.sum(1)),
            "min": reduced(values.amin(1), dist.ReduceOp.MIN),
            "max": reduced(values.amax(1), dist.ReduceOp.MAX),
            "last": reduced(values[:, 1] * (rank == 0)),
        }
        collectives = dist.group.WORLD._get_sequence_number_for_group()

        from asynclog.sinks import Jsonl
        targets = f"run-{rank}", "run.jsonl", Jsonl("sparse.jsonl", every=10)
        rules = {name: name for name in expected}
        with AsyncLogger(*targets, reduce=rules, distributed=True) as logger:
            with logger.epoch(0) as epoch:
                for step in range(30):
                    for value, weight_ in data[step]:
                        logger.log(dict.fromkeys(expected, value), step, weight=weight_)
                        time.sleep(0.01 * rank)
                    if step == 9:
                        so_far = epoch["mean"]
                logger.text("note", str(rank))
            summary = epoch.summary()
        assert dist.group.WORLD._get_sequence_number_for_group() == collectives
        curves = {name: list(enumerate(each.tolist())) for name, each in expected.items()}
        means = [(total[a:b].sum() / weight[a:b].sum()).item() for a, b in ((0, 10), (0, 30))]
        report(curves=curves, read=[so_far, summary], means=means)
        """,
    )
    first = reports[0]
    written = read_jsonl("run.jsonl")
    assert first["curves"] == as_lists({name: written[name] for name in first["curves"]})
    assert len(Path("run.jsonl").read_text().splitlines()) == 30 + 2
    assert all(report["read"] == first["read"] for report in reports.values())
    assert [first["read"][0], first["read"][1]["mean"]] == pytest.approx(first["means"])
    assert written["epoch/mean"] == [(29, first["read"][1]["mean"])]
    assert read_jsonl("sparse.jsonl")["mean"][0] == (9, pytest.approx(first["means"][0]))
    assert [path.name for path in Path().glob("run-*")] == ["run-0"]
    assert not any(report["warned"] for report in reports.values())


@pytest.mark.slow
def test_uneven_ranks_groups_several_loggers_and_dtensors():
    reports = torchrun(
        3,
        """
        from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

        mesh, pair = init_device_mesh("cpu", (3,)), dist.new_group([1, 2])
        store = dist.distributed_c10d._get_default_store()
        dist.barrier()
        keys = store.num_keys()
        dist.barrier()  # or a quick rank's logger could add a key before the count
        logger = AsyncLogger("run.jsonl", distributed=True)
        second = AsyncLogger("second.jsonl", distributed=True, reduce={"*": "sum"})
        if rank:
            with AsyncLogger("pair.jsonl", distributed=pair) as paired:
                paired.log(rank, 0)
        second.log(2**60 + rank, 0)

        with logger.epoch(0) as epoch:
            for step in range(2 + rank):
                logger.log({"loss": rank, f"only {rank}": step}, step)
        if rank == 2:
            with logger.epoch(0, "val", local=True) as local:
                local.add(7)
            assert local["loss"] == 7
        logger.log(float("nan") if rank == 1 else 0, 4, name="bad")
        for late in (0, 1):
            time.sleep(0.7 * (rank == 1))
            logger.log(rank + late, late, name="late")

        logger.log(DTensor.from_local(torch.tensor(5.0), mesh, [Replicate()]), 4, name="replica")
        refusals = []
        for placement in (Partial(), Shard(0)):
            try:
                logger.log(DTensor.from_local(torch.ones(1), mesh, [placement]), 4)
            except ValueError as error:
                refusals.append(str(error))
        from torch.distributed import _functional_collectives as functional
        logger.log(functional.all_reduce(torch.ones(()), "sum", mesh), 4, name="in flight")

        dist.destroy_process_group()
        closed = [logger.close(), second.close()]
        report(closed=closed, loss=epoch["loss"], refusals=refusals, keys=store.num_keys() - keys)
        """,
    )
    written = read_jsonl("run.jsonl")
    assert str(written.pop("bad")) == "[(4, nan)]"
    assert written == {
        "loss": [(0, 1), (1, 1), (2, 1.5), (3, 2)],
        **{f"only {r}": [(step, step) for step in range(2 + r)] for r in range(3)},
        **{f"epoch/only {r}": [(3, (1 + r) / 2)] for r in range(3)},
        "epoch/loss": [(3, pytest.approx(11 / 9))],
        "late": [(0, 1), (1, 2)],
        "val/loss": [(3, 7)],
        "replica": [(4, 5)],
        "in flight": [(4, 3)],
    }
    assert read_jsonl("second.jsonl") == {"loss": [(0, 3 * 2**60 + 3)]}
    assert read_jsonl("pair.jsonl") == {"loss": [(0, 1.5)]}
    warned = [reports[rank]["warned"] for rank in range(3)]
    assert warned == [[], ["asynclog: 'bad' is nan at step 4 on rank 1"], []]
    # Without `clone`, each of the two groups keeps one key, however many loggers it has had.
    assert reports[0]["keys"] == (0 if hasattr(Store, "clone") else 2)
    for report in reports.values():
        assert report["closed"] == [True, True] and report["loss"] == written["epoch/loss"][0][1]
        assert ["full_tensor" in refusal for refusal in report["refusals"]] == [True, True]


@pytest.mark.slow
def test_summaries_are_written_in_order():
    reports = torchrun(
        2,
        """
        from contextlib import suppress

        with AsyncLogger("run.jsonl", distributed=True) as logger:
            for index in range(4):
                with suppress(MemoryError), logger.epoch(index, step=index) as epoch:
                    epoch.add(rank)
                    if rank == index == 1:
                        raise MemoryError
            epoch.summary()

            if rank:
                dist.barrier()
            with logger.epoch(0, "val", step=0) as shared:
                shared.add(rank)
            if not rank:
                with logger.epoch(1, "val", step=1, local=True) as local:
                    local.add(7)
                local.summary()
                dist.barrier()

            with logger.epoch(0, "nested", step=1) as outer:
                outer.add(rank)
                with logger.epoch(0, "nested", step=0) as inner:
                    inner.add(rank + 1)
                if rank:
                    inner.summary()
        report()
        """,
    )
    assert read_jsonl("run.jsonl") == {
        "epoch/loss": [(0, 0.5), (1, 0), (2, 0.5), (3, 0.5)],
        "val/loss": [(0, 0.5), (1, 7)],
        "nested/loss": [(0, 1.5), (1, 0.5)],
    }
    (warning,) = reports[0]["warned"]
    assert "rank 1 left an epoch by an exception" in warning


@pytest.mark.slow
def test_a_stalled_rank_delays_points_by_the_deadline_and_then_rejoins():
    reports = torchrun(
        3,
        """
        from support.clock import JobClock

        clock = JobClock(world)
        logger = clock.logger("run.jsonl", rank_timeout=3, summary_timeout=5)
        dist.barrier()
        error = None
        if rank == 2:
            with clock.running():
                dist.barrier()
        with logger.epoch(0) as epoch:
            for step in range(3):
                logger.log(rank, step)
        try:
            with clock.running():
                epoch["loss"]
        except AsyncLogError as caught:
            error = str(caught)
        if rank != 2:
            logger.log(rank, 3)
            clock.run_until(lambda: len(read_jsonl("run.jsonl").get("loss", ())) == 4)
            dist.barrier()
        dist.barrier()
        logger.log(rank, 4)
        report(error=error, closed=logger.close(), stats=list(logger.stats().values()))
        """,
    )
    assert read_jsonl("run.jsonl") == {
        "loss": [(0, 0.5), (1, 0.5), (2, 0.5), (3, 0.5), (4, 1)],
        "epoch/loss": [(2, 0.5)],
    }
    (warning,) = reports[0]["warned"]
    assert "rank 2 did not report in time" in warning
    assert [reports[rank]["closed"] for rank in range(3)] == [False, True, False]
    assert reports[0]["stats"][0]["incomplete"] == 4  # steps 0 to 2, and the summary
    assert all("lacks rank 2" in report["error"] for report in reports.values())


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_hangs_nobody(victim):
    reports = torchrun(
        3,
        f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # or torchrun would end the others at once
        from support.clock import JobClock

        clock = JobClock(world)
        logger = clock.logger("run.jsonl", rank_timeout=3)
        dist.barrier()
        logger.log(rank, 0)
        logger.flush()
        dist.barrier()
        if rank == {victim}:
            clock.leave(rank)
            os.kill(os.getpid(), signal.SIGKILL)
        with logger.epoch(0) as epoch:
            logger.log(rank, 1)
        with clock.running():
            try:
                epoch["loss"]
            except AsyncLogError as error:
                report(error=str(error), closed=logger.close())
        """,
        status=1,
    )
    assert len(reports) == 2
    assert all(f"lacks rank {victim}" in report["error"] for report in reports.values())
    assert read_jsonl("run.jsonl")["loss"] == [(0, 1), (1, 1)][: 1 + victim]
    assert reports[1 - victim]["closed"] is False
    assert f"rank {victim}" in reports[1 - victim]["warned"][0]


@pytest.mark.slow
def test_a_restart_ignores_the_keys_of_the_earlier_run():
    torchrun(
        2,
        """
        restarted = os.path.exists("crashed")
        attempt = dist.PrefixStore(f"gloo-{restarted}", next(dist.rendezvous("env://"))[0])
        dist.init_process_group("gloo", store=attempt, rank=rank, world_size=world)
        # As with env://, where the same keys come up again in the agent's store.
        type(dist.group.WORLD).get_group_store = lambda _: attempt.underlying_store
        if restarted and rank == 0:
            time.sleep(1)
        logger = AsyncLogger("run.jsonl", distributed=True, resume_step=2 if restarted else None)
        for step in range(logger.step, 4):
            logger.log(rank + 10 * restarted, step)
        with logger.epoch(0) as epoch:
            epoch.add(rank + 10 * restarted)
        assert epoch["loss"] == 0.5 + 10 * restarted
        if not restarted:
            logger.flush()
            dist.barrier()
            logger.log(1000, 3)
            logger.flush()
            open("crashed", "w").close()
            os._exit(1)
        """,
        "--max-restarts=1",
        backend=None,
    )
    assert read_jsonl("run.jsonl") == {
        "loss": [(0, 0.5), (1, 0.5), (2, 10.5), (3, 10.5)],
        "epoch/loss": [(3, 10.5)],
    }


@pytest.mark.slow
def test_mp_spawn_where_the_first_rank_hosts_the_store():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    _, err = run_script(
        """
        import sys, time, torch, torch.distributed as dist
        from asynclog import AsyncLogger

        def train(rank):
            address = f"tcp://127.0.0.1:{sys.argv[1]}"
            dist.init_process_group("gloo", address, rank=rank, world_size=2)
            logger = AsyncLogger("run", distributed=True)  # and never closed
            dist.destroy_process_group()
            for step in range(2 + 2 * rank):
                logger.log(rank, step)
                time.sleep(rank / 2)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
        """,
        port,
    )
    assert "asynclog" not in err
    assert scalars("run") == {"loss": [(0, 0.5), (1, 0.5), (2, 1), (3, 1)]}


@pytest.mark.slow
def test_a_store_in_a_file_gets_a_warning_and_the_mpi_backend_an_error():
    reports = torchrun(
        2,
        """
        path = os.path.abspath("store")
        dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=world)
        with AsyncLogger("run.jsonl", distributed=True) as logger:
            logger.log(rank, 0)
        dist.get_backend = lambda group: dist.Backend.MPI  # torch's wheels are built without it
        try:
            AsyncLogger("mpi.jsonl", distributed=True)
        except ValueError as error:
            report(error=str(error))
        dist.barrier()
        """,
        backend=None,
    )
    assert read_jsonl("run.jsonl") == {"loss": [(0, 0.5)]}
    (warning,) = reports[0]["warned"]
    assert f"{Path('store').resolve()} will grow" in warning and not reports[1]["warned"]
    assert all("'mpi' backend has none" in report["error"] for report in reports.values())


def test_without_a_process_group_it_is_a_single_rank(memory, monkeypatch):
    with AsyncLogger(memory, distributed=True) as logger, logger.epoch(0) as epoch:
        logger.log(1, 0)
    assert epoch["loss"] == 1 and not logger.distributed
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(AsyncLogWarning, match="after init_process_group"):
        AsyncLogger(None, distributed=True).close()


@pytest.mark.slow
@pytest.mark.cuda
@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_on_a_gpu_under_sync_debug_mode(backend, ranks):
    reports = torchrun(
        ranks,
        """
        values = torch.arange(50.0, device="cuda") + rank
        dist.all_reduce(total := values.clone())
        expected = (total / world).tolist()
        torch.cuda.set_sync_debug_mode("error")
        with AsyncLogger("run.jsonl", distributed=True) as logger, logger.epoch(0) as epoch:
            for step in range(50):
                logger.log(values[step], step)
        report(expected=expected, loss=epoch["loss"])
        dist.destroy_process_group()
        """,
        backend=backend,
    )
    assert read_jsonl("run.jsonl")["loss"] == list(enumerate(reports[0]["expected"]))
    assert {report["loss"] for report in reports.values()} == {24.5 + (ranks - 1) / 2}


@pytest.mark.slow
def test_media_under_a_name_that_another_ranks_scalar_has_taken_is_refused():
    reports = torchrun(
        2,
        """
        logger = AsyncLogger("run.jsonl", distributed=True)
        logger.log({"sample": 1} if rank else {"loss": 1}, 0)
        logger.flush()
        dist.barrier()
        logger.text("sample", "words")
        report(closed=logger.close())
        """,
    )
    assert read_jsonl("run.jsonl") == {"sample": [(0, 1)], "loss": [(0, 1)]}
    (warning,) = reports[0]["warned"]
    assert "'sample' is already logged as scalar" in warning and not reports[0]["closed"]
