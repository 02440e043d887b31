"""The device and what it can do, torchrun's processes, and threads that read ahead."""

import ctypes
import os
import platform
import shutil
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from support.errors import UserError, require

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


def gather[T](value: T) -> list[T]:
    """Every process's value, in rank order."""
    values = [value] * WORLD
    if WORLD > 1:
        dist.all_gather_object(values, value)
    return values


def on_first[T](work: Callable[[], T]) -> T:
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


def first_then_all[T](work: Callable[[], T]) -> T:
    """For work that may download a file: the other processes then find it, even on a disk without locks."""
    results: list[T] = []
    on_first(lambda: results.append(work()))
    return results[0] if results else work()


def prefetch[T, R](function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`map`, in order, with threads working a bounded distance ahead of the consumer."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def best() -> torch.device:
    if chosen := os.environ.get("NANORIT_DEVICE"):
        return torch.device(chosen)
    if torch.cuda.is_available():
        return torch.device("cuda")
    cause = f"torch cannot use the GPU: its CUDA {torch.version.cuda} may need a newer driver"
    advice = "Update that, install another torch as the README says, or set NANORIT_DEVICE=cpu"
    require(not torch.cuda.device_count(), f"{cause}. {advice}")  # the count comes from the driver itself
    return torch.device("mps" if torch.backends.mps.is_available() and WORLD == 1 else "cpu")


def setup(thrifty: bool = False) -> torch.device:
    """For a script, which owns its process: take a device and, under torchrun, join the other processes."""
    tune_allocator(thrifty)
    device = best()
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
        gpus = torch.cuda.device_count()
        require(device.index < gpus, f"this machine has {gpus} GPU(s). Lower --nproc_per_node")
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # where we say float32, we mean it
    join(device)
    return device


def tune_allocator(thrifty: bool) -> None:
    """glibc returns each tensor above a threshold to the kernel, which has to zero it again for the next.

    Keeping them is faster. But the heap then fragments, by gigabytes, which would undo checkpointing.
    """
    if platform.libc_ver()[0] == "glibc":
        for threshold in (2**22,) if thrifty else (2**25, 2**28):  # glibc up to 2.34 refuses the last
            ctypes.CDLL(None).mallopt(-3, threshold)  # M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is many times slower than float32."""
    if device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def can_compile(*kinds: str) -> bool:
    """Is the device of one of these kinds, and does the machine have all that torch.compile needs for it?"""
    headers = Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists()
    if torch.cuda.is_available() and best().type == "cuda":
        compiler = any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang")))
        triton = torch.cuda.get_device_capability()[0] >= 8 and find_spec("triton")
        return bool("cuda" in kinds and headers and compiler and triton)
    compiler = bool(shutil.which(os.environ.get("CXX", "g++")))
    return "cpu" in kinds and headers and compiler and sys.platform == "linux"


def forgive_compiler() -> None:
    """Code that cannot be compiled then runs as it is written, after a warning."""
    torch._dynamo.config.suppress_errors = True
    torch._functorch.config.force_non_lazy_backward_lowering = True  # or that pass would fail too late


class Uninitialised(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        is_filling = func.__name__.endswith(("uniform_", "normal_"))
        return tensor if is_filling and isinstance(tensor, torch.nn.Parameter) else func(*args, **kwargs)


@contextmanager
def uninitialised() -> Iterator[None]:
    """For a network whose weights will be loaded. Filling XL's at random takes seconds, and gigabytes."""
    with Uninitialised(), torch.random.fork_rng([]):  # and the caller's random numbers are left alone
        yield


def autocast(device: torch.device, enabled: bool = True) -> torch.autocast:
    """bfloat16 on devices that have it, float32 elsewhere."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and has_bf16(device))


def trainable_attention(device: torch.device, tokens: int) -> AbstractContextManager[object]:
    """On the demo's few tokens, a CPU's fused attention has a very slow backward pass in bfloat16. The plain
    kind works in float32. Keep the backward pass inside too, since checkpointing repeats the forward one."""
    return sdpa_kernel(SDPBackend.MATH) if device.type == "cpu" and tokens < 100 else nullcontext()


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Without making the host wait for a CUDA card. Elsewhere that would not be safe."""
    return tensor.to(device, non_blocking=device.type == "cuda")
