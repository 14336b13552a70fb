"""Trains with DDP while ranks die, with no restart. Only the step in which one dies is made again.

    python survive.py --ranks 4 --kill 0 2

torchrun ends all workers when one dies, so this starts its own. It checks the weights against those of one process.
"""

import argparse
import multiprocessing
import os
import signal
import tempfile

import conga
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.distributed_c10d import SHRINK_ABORT
from torch.nn.parallel import DistributedDataParallel

STEPS, BATCH, STEPS_BETWEEN_DEATHS = 60, 120, 15


def network() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).double()
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def loss(model: nn.Module, step: int, rank: int, ranks: int) -> Tensor:
    """This rank's part. The ranks share one batch out, so their mean is the same however many are left."""
    batch = torch.randn(BATCH, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(step))
    own = batch[rank::ranks]
    errors: Tensor = model(own) - own.sin().sum(1, keepdim=True)
    return errors.square().sum() * ranks / BATCH


def train(first_rank: int, ranks: int, store: str, victims: list[int]) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("conga", store, rank=first_rank, world_size=ranks)
    model, optimizer = network()
    replica, step = None, 0
    while step < STEPS:
        failure = None
        try:
            replica = replica or DistributedDataParallel(model)
            optimizer.zero_grad()
            part = loss(replica, step, dist.get_rank(), dist.get_world_size())
            if first_rank in victims and step == STEPS_BETWEEN_DEATHS * (1 + victims.index(first_rank)):
                os.kill(os.getpid(), signal.SIGKILL)
            part.backward()
        except RuntimeError as error:
            failure = error
        # A death may fail the step on only some ranks. They all apply it, or none does.
        outcome = conga.agree(failure is None)
        if outcome.all:
            optimizer.step()
            step += 1
        elif not outcome.lost:
            raise failure or RuntimeError("another rank's step failed")
        if outcome.lost:
            replica = None
            dist.shrink_group(outcome.lost, shrink_flags=SHRINK_ABORT)
            if dist.get_rank() == 0:
                print(f"step {step}: going on with {dist.get_world_size()} ranks", flush=True)

    if dist.get_rank() == 0:
        alone, optimizer = network()
        for step in range(STEPS):
            optimizer.zero_grad()
            loss(alone, step, 0, 1).backward()
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), alone.state_dict())
        print(f"checked: after {STEPS} steps the weights are those of one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--kill", type=int, nargs="*", default=[0], metavar="RANK", help="in this order")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        shared = options.ranks, f"file://{folder}/store", options.kill
        workers = [multiprocessing.Process(target=train, args=(rank, *shared)) for rank in range(options.ranks)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    raise SystemExit(any(worker.exitcode for rank, worker in enumerate(workers) if rank not in options.kill))
