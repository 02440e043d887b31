"""Writing a folder safely: one job at a time, each file whole or not at all, and never over another tool's.

The operating system holds the lock, so a killed job leaves none.
"""

import errno
import fcntl
import hashlib
import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from support import devices
from support.cli import say
from support.devices import on_first
from support.errors import UserError, reading, require

type Main[Config] = Callable[[Config], dict[str, Any]]
LOCK = ".lock"
NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, 524)  # from disks such as Lustre, GPFS and some NFS
HELD: list[tuple[Path, os.stat_result]] = []  # each folder that this process has locked, and its lock file
RECORDS = {  # a file of ours: a key that it always has, and the pictures that lie beside it
    "cache.json": ("fingerprint", {"reconstructions.png", "fit"}),
    "run.json": ("context_start", {"loss.png", "copies.png", "previews", "wandb"}),
    "samples.json": ("complete", {"grid.png", "images"}),
    "geometry.json": ("twonn", {"figure1.png", "figure2.png", "figure3.png"}),
}


def scratch_folder(path: Path) -> Path:
    """A folder, since writers have temporary files of their own."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once it is whole."""
    folder = scratch_folder(path)
    scratch = folder / path.name
    require_held(path)
    try:
        shutil.rmtree(folder, ignore_errors=True)  # of a job that was killed
        folder.mkdir(parents=True)
        yield scratch
        with open(scratch, "rb+") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # safetensors makes its files private, and some disks have no permissions
            scratch.chmod(folder.stat().st_mode & 0o666)
        require_held(path)
        scratch.replace(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"could not write {path}: {error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: object = None) -> None:
    packed = {key: tensor.contiguous() for key, tensor in tensors.items()}
    owners = {tensor.data_ptr(): key for key, tensor in packed.items()}
    packed |= {key: packed[key].clone() for key in packed.keys() - owners.values()}  # a fork's tied weights
    with atomic(path) as scratch:
        save_file(packed, scratch, {"nanorit": json.dumps(metadata)})


def read_tensors(path: Path, prefix: str = "", skip: Container[str] = ()) -> tuple[dict[str, Tensor], Any]:
    """The tensors whose names start with `prefix` (the rest stay on disk), and the metadata."""
    # The default backend opens the path twice. A save in between would pair one file's header with
    # another's bytes.
    with reading(path, "a nanoRiT tensor file"), safe_open(path, "pt", backend="pread") as file:
        keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118 (not a dict)
        keys = [key for key in keys if key.removeprefix(prefix) not in skip]
        # A clone is aligned alike on every run, and a CPU's rounding can depend on alignment.
        tensors = {key.removeprefix(prefix): file.get_tensor(key).clone() for key in keys}
        return tensors, json.loads(file.metadata()["nanorit"])


def read_metadata(path: Path) -> Any:
    return read_tensors(path, "no tensor has this name")[1]


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """Tells sets of weights apart. Of a large tensor it reads 65,536 evenly spaced values."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().flatten()[:: tensor.numel() // 2**16 + 1].cpu().numpy().tobytes())
    return digest.hexdigest()[:8]


def write_json(path: Path, value: object) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=1, default=str) + "\n")


def read_json(path: Path, kind: str, version: int) -> dict[str, Any]:
    with reading(path, kind):
        info = json.loads(path.read_text())
        found = info["format"]
    require(found == version, f"{path} has format {found}; this nanoRiT reads format {version}")
    return info


def is_vacant(folder: Path) -> bool:
    """True if the folder is absent, or holds only hidden files such as `atomic`'s leftovers."""
    if not folder.is_dir():
        return not folder.exists()
    return all(path.name.startswith(".") for path in folder.iterdir())


def require_space(wanted: dict[Path, float], advice: str) -> None:
    """Bytes for each of these folders, which may share a disk, and need not exist."""
    totals: dict[int, float] = defaultdict(float)
    for folder, size in wanted.items():
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        disk = existing.stat().st_dev
        totals[disk] += size
        free = shutil.disk_usage(existing).free
        cause = f"the job needs {totals[disk] / 1e9:.3g} GB on the disk of {folder}"
        require(totals[disk] <= free, f"{cause}, which has {free / 1e9:.3g} GB free. {advice}")


class Busy(UserError):
    pass


def open_lock(folder: Path, wait: bool) -> IO[str]:
    """The folder's lock file, which is ours until it is closed."""
    advice = "choose another folder"
    while True:
        with ExitStack() as stack:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context(open(folder / LOCK, "a"))
                fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy(f"another job is writing to {folder}. Wait for it, or {advice}") from None
            except OSError as error:
                cause = f"cannot write to {folder} ({error.strerror})"
                require(error.errno in NO_LOCKS, f"{cause}. Copy it to a folder of your own, or {advice}")
                say(f"the disk of {folder} has no locks, so take care to start no second job there")
            with suppress(FileNotFoundError):  # its last holder may have removed the file that we opened
                if os.path.samestat(os.fstat(file.fileno()), (folder / LOCK).stat()):
                    stack.pop_all()
                    return file


@contextmanager
def locked(folder: Path, wait: bool = False) -> Iterator[None]:
    """For one process. If nothing is written meanwhile, the folder is left as it was, or absent."""
    require(not folder.is_file(), f"{folder} is a file, not a folder")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = open_lock(folder, wait)
    held = folder, (folder / LOCK).stat()
    HELD.append(held)
    try:
        yield
    finally:
        with suppress(UserError, OSError):
            require_held(folder)
            (folder / LOCK).unlink()  # while it is held, so it cannot be the next job's
        HELD.remove(held)
        lock.close()
        with suppress(OSError):
            for path in made:
                path.rmdir()


def require_held(path: Path) -> None:
    """A folder that was removed or replaced under its job may be another job's by now."""
    for folder, lock in [held for held in HELD if path.is_relative_to(held[0])][-1:]:
        ours = (folder / LOCK).exists() and os.path.samestat(lock, (folder / LOCK).stat())
        require(ours, f"{folder} was removed or replaced while this job was writing to it")


@contextmanager
def locked_for_all(folder: Path | None) -> Iterator[None]:
    """Join a script's other processes, and hold its folder on their behalf."""
    devices.setup()
    with ExitStack() as stack:
        if folder:
            on_first(lambda: stack.enter_context(locked(folder)))
        yield


def exclusive[Config](flag: str) -> Callable[[Main[Config]], Main[Config]]:
    """Make a script's `main` hold the folder that this flag names."""

    def decorate(main: Main[Config]) -> Main[Config]:
        @wraps(main)
        def holding(config: Config) -> dict[str, Any]:
            with locked_for_all(getattr(config, flag)):
                return main(config)

        return holding

    return decorate


def is_ours(record: Path) -> bool:
    with suppress(OSError):
        return f'"{RECORDS[record.name][0]}":'.encode() in record.read_bytes()
    return False


def samples_record(folder: Path) -> dict[str, Any]:
    """The folder's samples.json. Empty if it has none of ours."""
    path = folder / "samples.json"
    if not is_ours(path):
        return {}
    with reading(path, "a record of samples"):
        return json.loads(path.read_text())


def own_pictures(folder: Path, entries: Iterable[str]) -> set[str]:
    """Those of a folder's entries that hold pictures which we drew."""
    names = set(entries)
    records = [name for name in RECORDS if name in names and is_ours(folder / name)]
    return {picture for record in records for picture in RECORDS[record][1] if picture in names}
