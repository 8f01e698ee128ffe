"""One curve from all ranks. Run it with `torchrun --nproc-per-node 2 ddp.py`, or on its own."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss

from asynclog import AsyncLogger
from asynclog.sinks import Console


def main() -> None:
    rank, local_rank = int(os.environ.get("RANK", 0)), int(os.environ.get("LOCAL_RANK", 0))
    one_gpu_each = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda", local_rank) if one_gpu_each else torch.device("cpu")
    if one_gpu_each:
        torch.cuda.set_device(device)
    model = nn.Linear(16, 1).to(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if one_gpu_each else "gloo")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    torch.manual_seed(rank)  # each rank has its own data

    # Every rank runs these same lines. Only the first opens files and prints.
    with AsyncLogger("runs/ddp", Console(), reduce={"rows": "sum"}, distributed=True) as logger:
        for index in range(10):
            with logger.epoch(index) as epoch:
                for step in range(50 * index, 50 * index + 50):
                    logger.step = step
                    x = torch.randn(32 + rank, 16, device=device)
                    loss = mse_loss(model(x), x.sum(1, keepdim=True))
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    logger.log({"loss": loss, "rows": len(x)}, weight=len(x))
            if epoch["loss"] < 1e-4:  # the same number everywhere, so all ranks stop together
                break
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
