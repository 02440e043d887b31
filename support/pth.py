"""Reading some of the tensors in a file from torch.save, on a disk or on a server, and running none of it.

The file is a zip archive: a pickle, which is its outline, and a record of bytes for each tensor. torch.load
would hold or map all of it, or else visit every record. This reads just those asked for, and checks each.
"""

import argparse
import io
import pickle
import struct
import zipfile
import zlib
from collections import OrderedDict
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from support.errors import UserError, reading, require

Read = Callable[[int, int], bytes]  # the bytes from a start to a stop


class Stored(NamedTuple):
    """A tensor, as the outline has it."""

    record: str
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Inert:
    """Stands in for any other object that the pickle asks for, such as a Path among its flags."""

    def __init__(self, *_: Any) -> None: ...

    __setstate__ = __setitem__ = __call__ = append = __init__


KNOWN = {
    "argparse.Namespace": argparse.Namespace,
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": lambda storage, *layout: Stored(*storage, *layout[:3]),
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _kind, arguments, _state: rebuild(*arguments),
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}


class Outline(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return KNOWN.get(f"{module}.{name}", Inert)

    def persistent_load(self, storage: Any) -> tuple[str, torch.dtype]:
        _, dtype, key, _device, _length = storage
        return f"data/{key}", dtype


class Cursor(io.RawIOBase):
    """The little of a file object that zipfile needs to list an archive."""

    def __init__(self, read: Read, size: int) -> None:
        self.between = read
        self.size = size
        self.place = 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self.place = max(offset + (0, self.place, self.size)[whence], 0)
        return self.place

    def read(self, count: int = -1) -> bytes:
        start = self.place
        self.place = self.size if count < 0 else min(start + count, self.size)
        return self.between(start, self.place)


class File:
    def __init__(self, name: object, read: Read, size: int) -> None:
        self.name = name
        self.read = read
        try:
            archive = zipfile.ZipFile(Cursor(read, size))
        except zipfile.BadZipFile as error:
            raise UserError(f"cannot read {name}: it is not a whole file from torch 1.6 or later") from error
        self.records = {record.filename.partition("/")[2]: record for record in archive.infolist()}
        starts = sorted(record.header_offset for record in self.records.values())
        self.stops = dict(pairwise([*starts, size]))
        self.outline = Outline(io.BytesIO(self.checked("data.pkl", self.raw("data.pkl")))).load()

    def raw(self, record: str) -> bytes:
        """With the header before it, whose length only that header tells."""
        start = self.records[record].header_offset
        return self.read(start, self.stops[start])

    def checked(self, record: str, raw: bytes) -> memoryview:
        listed = self.records[record]
        start = 30 + sum(struct.unpack("<HH", raw[26:30].ljust(4)))  # a name and padding follow the header
        contents = memoryview(raw)[start : start + listed.file_size]
        matches = listed.CRC in (zlib.crc32(contents), 0)  # 0 if torch saved it without checksums
        intact = matches and len(contents) == listed.file_size
        require(intact, f"{self.name} is damaged: its {record} fails its checksum")
        return contents

    def select(self, entry: str | None = None) -> dict[str, Stored]:
        """The tensors in this entry of the saved dictionary, or else in the dictionary itself."""
        found = self.outline[entry] if entry else self.outline
        return {key: value for key, value in found.items() if isinstance(value, Stored)}

    def tensor(self, stored: Stored, raw: bytes) -> Tensor:
        values = torch.tensor(np.frombuffer(self.checked(stored.record, raw), np.uint8)).view(stored.dtype)
        return values.as_strided(stored.shape, stored.stride, stored.offset)

    def flags(self) -> dict[str, Any]:
        """The plain ones among the flags that were saved as `args`."""
        saved = getattr(self.outline.get("args"), "__dict__", {})
        return {name: value for name, value in saved.items() if isinstance(value, str | int | float)}


def load(path: Path, entry: str | None = None) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors that `File.select` names, and the flags."""
    with reading(path, "a file from torch.save"), open(path, "rb") as opened:

        def read(start: int, stop: int) -> bytes:
            opened.seek(start)
            return opened.read(stop - start)

        file = File(path, read, path.stat().st_size)
        tensors = {key: file.tensor(one, file.raw(one.record)) for key, one in file.select(entry).items()}
        return tensors, file.flags()
