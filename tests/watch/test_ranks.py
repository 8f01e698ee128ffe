"""DDP and FSDP2 under torchrun, against one process that trains on all ranks' data."""

import pytest
import torch

from asynclog import read_jsonl
from support.ranks import torchrun
from support.watching import ALL, assert_curves, batches, plain_training

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU there"),
]

SCRIPT = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from support.watching import ALL, Block, batches, make

device = "{device}"
mesh = init_device_mesh(device, (world,))
hybrid = init_device_mesh(device, (world, 1), mesh_dim_names=("copies", "shards"))

def sharded(model, mesh, blocks=None):
    for module in (*(model.blocks if blocks is None else blocks), model):
        fully_shard(module, mesh=mesh)
    return model

class Collectives(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        Collectives.count += "c10d" in str(function)
        return function(*args, **kwargs or {{}})

def in_part(model):
    sharded(model.blocks[0], mesh, ())
    return model

def train(name, wrap, log_every=1, spoil=False, distributed=True, logs=True, watches=True):
    model = wrap(make(device)[0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    with torch.no_grad():  # FSDP2's root then keeps its whole parameters
        model(batches(1, device)[0])
    with AsyncLogger(name + ".jsonl" if rank == 0 else None, distributed=distributed) as logger:
        if watches:
            logger.watch(model, optimizer, stats=ALL, outputs=Block)
        for step, x in enumerate(batches(5, device), 100):
            optimizer.zero_grad()
            x = x * torch.nan if spoil and (step, rank) == (103, world - 1) else x
            (loss := model(x.chunk(world)[rank])).backward()
            time.sleep(0.3 * (step == 102 and rank == 1))
            with Collectives():
                optimizer.step()
            if logs and step % log_every == 0:
                logger.log(loss, step)
    return logger.close()

def stages():
    # Each rank has layers of its own, and only the last one has a loss.
    model = torch.nn.ParameterDict({{f"stage{{rank}}": torch.ones((), device=device)}})
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with AsyncLogger("stages.jsonl", distributed=True) as logger:
        logger.watch(model, optimizer)
        for step in range(1, 13):
            optimizer.zero_grad()
            (loss := (3 + rank) * step * model[f"stage{{rank}}"]).backward()
            optimizer.step()
            if rank == world - 1 and step % 5 == 0:
                logger.log(loss, step)

ddp = torch.nn.parallel.DistributedDataParallel
whole = [
    train("ddp", lambda model: ddp(model, gradient_as_bucket_view=True)),
    train("fsdp", lambda model: sharded(model, mesh)),
    train("copies", lambda model: sharded(model, hybrid)),
    train("seldom", lambda model: sharded(model, mesh), log_every=3),
    train("last", lambda model: sharded(model, mesh), logs=rank == world - 1),
    train("first", ddp, watches=rank == 0),
    train("part", in_part),
]
stages()
quiet = not [each for each in warned if each.startswith("asynclog")]
train("spoilt", ddp, spoil=True)
train("alone", lambda model: sharded(model, mesh), distributed=False)
report(whole=all(whole), quiet=quiet, collectives=Collectives.count)
dist.destroy_process_group()
"""


def expected_curves():
    return plain_training(batches(5), first=100).curves(ALL)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_replicas_count_once_and_shards_add_up(device):
    """On a GPU there is one rank, as NCCL takes no more for one device."""
    ranks = 2 if device == "cpu" else min(torch.cuda.device_count(), 2)
    reports = torchrun(
        ranks, SCRIPT.format(device=device), backend="gloo" if device == "cpu" else "nccl"
    )
    assert all(x["whole"] and x["quiet"] and not x["collectives"] for x in reports.values())
    for name in ("ddp", "fsdp", "copies", "seldom", "last"):
        assert_curves(read_jsonl(f"{name}.jsonl"), expected_curves(), rel=1e-3)
    first = dict(read_jsonl("first.jsonl")["grad_norm/total"])
    assert first == pytest.approx(dict(expected_curves()["grad_norm/total"]), rel=1e-3)
    total = dict(read_jsonl("stages.jsonl")["grad_norm/total"])
    assert total == pytest.approx({step: step * (5 if ranks > 1 else 3) for step in range(1, 13)})
    warned = "\n".join(reports[ranks - 1]["warned"])
    assert "the output of 'blocks.0' contains nan at step 103" in warned
    if ranks > 1:
        assert "at step 103 on rank 1, which is where it began" in warned
        assert "sees only this rank's part" in warned
