"""Images in an .npz, read a row at a time."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from support import labels
from support.errors import reading, require

IMAGES = ("images", "arr_0")
NAMES = ("classes", "class_names", "label_names")
LAYOUT = "an array named images: C-ordered uint8, (n, height, width) or (n, height, width, 3)"


class Arrays:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path, "an .npz of images"), zipfile.ZipFile(path) as archive:
            self.members = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
            keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            self.shapes = {key: header(archive.open(f"{key}.npy"))[0] for key in keys}
            found = [key for key in IMAGES if key in keys]
            require(found, f"{path} holds {', '.join(keys[:8]) or 'no array'}, but needs {LAYOUT}")
            self.stream = archive.open(f"{found[0]}.npy")  # np.load would hold the whole array in memory
            shape, fortran, dtype = header(self.stream)
        pictures = len(shape) > 2 and min(shape[1:3]) > 4 and shape[3:] in [(), (1,), (3,), (4,)]
        require(pictures and dtype == np.uint8 and not fortran, f"{path} needs {LAYOUT}, not {dtype} {shape}")
        del self.shapes[found[0]]
        self.count = shape[0]
        self.shape = shape[1:3] if shape[3:] == (1,) else shape[1:]
        self.start = self.stream.tell()

    def __len__(self) -> int:
        return self.count

    def classify(self, asked: str | None) -> labels.Classes:
        where = str(self.path)
        others = {key: shape for key, shape in self.shapes.items() if key not in NAMES}
        columns = [key for key, shape in others.items() if self.count in shape[:2] or key in labels.USUAL]
        if not columns and not asked:
            return labels.one_class(self.path.stem, self.count)
        with reading(self.path, "an .npz of images"), np.load(self.path) as arrays:
            values = arrays[labels.choose_column(where, columns, asked, arrays.get)].ravel()
            names = next((arrays[key].ravel().tolist() for key in NAMES if key in arrays), None)
        require(len(values) == self.count, f"{where} has {self.count} images but {len(values)} labels")
        return labels.from_indices(where, values, names) if names else labels.from_values(where, values)

    def fingerprint(self) -> bytes:
        return repr(self.members).encode()

    def read(self, index: int) -> np.ndarray:
        with reading(self.path, "an .npz of images"):
            self.stream.seek(self.start + index * math.prod(self.shape))  # quick only when going forward
            return np.frombuffer(self.stream.read(math.prod(self.shape)), np.uint8).reshape(self.shape)


def header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    np.lib.format.read_magic(stream)
    return np.lib.format.read_array_header_1_0(stream)
