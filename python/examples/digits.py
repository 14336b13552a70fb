"""Trains a small network with DDP and with FSDP2, and checks that the losses are those of one process.

    torchrun --standalone --nproc-per-node 3 digits.py

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" (E. Alpaydin and C. Kaynak, UCI Machine
Learning Repository).
"""

import conga  # noqa: F401
import torch
import torch.distributed as dist
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS, BATCH_PER_RANK, TOLERANCE = 100, 40, 1e-4


def network() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 50), nn.Tanh(), nn.Linear(50, 37), nn.Tanh(), nn.Linear(37, 10))


def sharded(model: nn.Sequential) -> nn.Module:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model[::2], model]:
        fully_shard(module, mesh=mesh)
    return model


def train(model: nn.Module, images: Tensor, labels: Tensor, batches: Tensor) -> Tensor:
    """Returns each step's loss."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for batch in batches:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def main() -> None:
    dist.init_process_group("conga")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits)
    batches = torch.randint(len(labels), (STEPS, ranks, BATCH_PER_RANK), generator=torch.Generator().manual_seed(1))

    alone = train(network(), images, labels, batches.flatten(1))
    for name, wrap in [("DDP", DistributedDataParallel), ("FSDP2", sharded)]:
        losses = train(wrap(network()), images, labels, batches[:, rank])
        dist.all_reduce(losses, dist.ReduceOp.AVG)
        gap = (losses - alone).abs().max().item()
        if rank == 0:
            print(f"{name}: the loss fell from {losses[0]:.4f} to {losses[-1]:.4f}, within {gap:.0e} of one process's")
        if not gap < TOLERANCE:
            raise SystemExit(f"{name}'s losses are not those of one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
