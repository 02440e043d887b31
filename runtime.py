"""What every script runs on: the command line, the device, torchrun, and files that survive a kill."""

import ctypes
import json
import os
import platform
import shutil
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import tyro
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from tqdm import tqdm

T = TypeVar("T")
R = TypeVar("R")
RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))  # set by torchrun


class UserError(Exception):
    """Something the user can put right. It is shown as one message, without a traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def require_at_least(minimum: float, config: object, *names: str) -> None:
    for name in names:
        value, flag = getattr(config, name), "--" + name.replace("_", "-")
        valid = value is None or minimum <= value < float("inf")
        require(valid, f"{flag} must be a finite number of at least {minimum}, not {value}")


@contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn whatever a parser raises on a damaged or foreign file into a message that names the file."""
    require(path.exists(), f"{path} does not exist (expected {kind})")
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"cannot read {path} as {kind} ({type(error).__name__}: {cause})") from error


def run(main: Callable[[T], dict[str, Any]], config_type: type[T], smaller: str = "--batch") -> None:
    """Parse the flags, call `main`, and print its result as one line of JSON."""
    try:
        config = tyro.cli(config_type, description=sys.modules[main.__module__].__doc__)
        result = main(config)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:  # only CUDA has an exception type for this
        if isinstance(error, MemoryError) or "out of memory" in str(error) or "allocate memory" in str(error):
            sys.exit(f"error: out of memory. Lower {smaller}")
        if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
            sys.exit(f"error: compiling failed ({str(error).strip().splitlines()[0]}). Pass --no-compile")
        raise
    except KeyboardInterrupt:
        sys.exit(130)
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    if RANK == 0:
        print(json.dumps(result, default=str))


def setup() -> torch.device:
    """Pick this process's device and, under torchrun, join the other processes."""
    keep_freed_memory()
    best = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() and WORLD == 1 else "cpu"
    device = torch.device(os.environ.get("NANORIT_DEVICE") or best)
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", device.index or 0)))
        gpus = torch.cuda.device_count()
        require(device.index < gpus, f"this machine has {gpus} GPU(s). Lower --nproc_per_node")
        torch.cuda.set_device(device)
        torch.backends.cudnn.allow_tf32 = False  # where we say float32, we mean it
    if WORLD > 1 and not dist.is_initialized():
        # With gloo beside NCCL, processes can agree on small things without waiting for their GPUs.
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(hours=1))
    return device


def keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, which has to zero it again for the next step. Stop that."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-3, 2**28)  # M_MMAP_THRESHOLD
        ctypes.CDLL(None).mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated, it is many times slower than float32."""
    if device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def compiles_by_default() -> bool:
    """On CUDA cards that Triton supports."""
    cuda = torch.cuda.is_available() and os.environ.get("NANORIT_DEVICE") != "cpu"
    return cuda and torch.cuda.get_device_capability()[0] >= 8


def autocast(device: torch.device, enabled: bool = True) -> torch.autocast:
    """bfloat16 on devices that have it, float32 elsewhere."""
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled and has_bf16(device))


def total(value: torch.Tensor) -> torch.Tensor:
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


def say(message: str) -> None:
    if RANK == 0:
        tqdm.write(message, file=sys.stderr)


def progress(label: str, count: int, initial: int = 0) -> tqdm:
    interval = 0.2 if sys.stderr.isatty() else 10  # keeps log files short
    return tqdm(desc=label, total=count, initial=initial, disable=RANK > 0, mininterval=interval)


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


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once it is whole, so a kill or a full disk loses nothing."""
    scratch = path.with_name(f".{path.name}.partial") / path.name  # a folder, for writers' own temporary files
    try:
        scratch.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with open(scratch, "rb+") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # safetensors makes its files private, and some disks have no permissions
            scratch.chmod(scratch.parent.stat().st_mode & 0o666)
        scratch.replace(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"could not write {path}: {error}") from error
    finally:
        shutil.rmtree(scratch.parent, ignore_errors=True)


def write_tensors(path: Path, tensors: dict[str, torch.Tensor], metadata: object = None) -> None:
    with atomic(path) as scratch:
        save_file({key: t.contiguous() for key, t in tensors.items()}, scratch, {"nanorit": json.dumps(metadata)})


def read_tensors(path: Path, prefix: str = "") -> tuple[dict[str, torch.Tensor], Any]:
    """The tensors whose names start with `prefix` (the rest stay on disk), and the metadata."""
    # The default backend opens the path twice. A save in between would pair one file's header with another's bytes.
    with reading(path, "a nanoRiT tensor file"), safe_open(path, "pt", backend="pread") as file:
        keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118 (not a dict)
        # A clone is aligned alike on every run, and a CPU's rounding can depend on alignment.
        tensors = {key.removeprefix(prefix): file.get_tensor(key).clone() for key in keys}
        return tensors, json.loads(file.metadata()["nanorit"])


def write_json(path: Path, value: object) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=1, default=str) + "\n")


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    with reading(path, kind):
        info = json.loads(path.read_text())
        require(info["format"] == version, f"{path} has format {info['format']}; this nanoRiT reads format {version}")
    return info


def is_vacant(folder: Path) -> bool:
    """True if the folder is absent, or holds only hidden files such as `atomic`'s leftovers."""
    return not folder.exists() or all(path.name.startswith(".") for path in folder.iterdir())
