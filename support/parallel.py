"""Working in parallel: torchrun's processes, and threads that read ahead."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from support.errors import UserError

T = TypeVar("T")
R = TypeVar("R")
RANK = int(os.environ.get("RANK", 0))  # both are set by torchrun
WORLD = int(os.environ.get("WORLD_SIZE", 1))


def join(device: torch.device) -> None:
    if WORLD > 1 and not dist.is_initialized():
        # With gloo beside NCCL, processes can agree on small things without waiting for their GPUs.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=1))


def leave() -> None:
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def total(value: Tensor) -> Tensor:
    """Sum over all processes, in place."""
    if WORLD > 1:
        dist.all_reduce(value)
    return value


def barrier() -> None:
    total(torch.zeros(1))


def gather(value: T) -> list[T]:
    """Every process's value, in rank order."""
    values = [value] * WORLD
    if WORLD > 1:
        dist.all_gather_object(values, value)
    return values


def on_first(work: Callable[[], T]) -> T:
    """Do it in the first process alone. All get its result, or its refusal."""
    outcome: Any = None
    try:
        outcome = work() if RANK == 0 else None
    except UserError as error:
        outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def first_to_say(message: str) -> bool:
    """Through torchrun's own store, which needs neither a process group nor the other processes."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return True
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timedelta(0, 10))
    attempt = os.environ["GROUP_RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]  # each machine has its log
    return store.add(f"{attempt} {message}", 1) == 1


def data_parallel(model: nn.Module) -> nn.Module:
    """The model, with its gradients averaged over all processes."""
    if WORLD == 1:
        return model
    torch._dynamo.config.optimize_ddp = False  # it would cut each compiled block into pieces
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def sync_gradients(net: nn.Module, now: bool) -> AbstractContextManager[None]:
    """Gradients should cross the network once a step, with its last micro-batch."""
    return net.no_sync() if isinstance(net, DistributedDataParallel) and not now else nullcontext()


def prefetch(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, in order, with threads working a bounded distance ahead of the consumer."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
