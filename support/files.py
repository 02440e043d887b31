"""Files that survive a kill or a full disk: tensors and JSON, each written whole or not at all."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from support.errors import UserError, reading, require


def scratch_folder(path: Path) -> Path:
    """A folder, since writers have temporary files of their own."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once it is whole."""
    folder = scratch_folder(path)
    scratch = folder / path.name
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield scratch
        with open(scratch, "rb+") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # safetensors makes its files private, and some disks have no permissions
            scratch.chmod(folder.stat().st_mode & 0o666)
        scratch.replace(path)
    except (OSError, SafetensorError) as error:
        raise UserError(f"could not write {path}: {error}") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: object = None) -> None:
    packed = {key: tensor.contiguous() for key, tensor in tensors.items()}
    with atomic(path) as scratch:
        save_file(packed, scratch, {"nanorit": json.dumps(metadata)})


def read_tensors(path: Path, prefix: str = "") -> tuple[dict[str, Tensor], Any]:
    """The tensors whose names start with `prefix` (the rest stay on disk), and the metadata."""
    # The default backend opens the path twice. A save in between would pair one file's header with
    # another's bytes.
    with reading(path, "a nanoRiT tensor file"), safe_open(path, "pt", backend="pread") as file:
        keys = [key for key in file.keys() if key.startswith(prefix)]  # noqa: SIM118 (not a dict)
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


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())
