"""A folder of samples: pictures, a grid, latents and ADM's .npz, written as the batches arrive."""

import zipfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from support.classes import folder_names, synonyms
from support.cli import progress
from support.errors import require
from support.figures import save_sheet
from support.files import atomic, write_json
from support.parallel import RANK, WORLD, barrier, gather

OURS = ("images", "grid.png", "latents.npy", "samples.npz", "samples.json")
GRID_ROWS = 16
GRID_COLUMNS = 8


def write_npy_header(file: IO[bytes], dtype: str, shape: tuple[int, ...]) -> None:
    """The rows can then be appended one by one, so no set is too large for memory."""
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})


class Outputs:
    def __init__(self, folder: Path | None, classes: list[str], labels: list[int]) -> None:
        """Choose a folder that holds no samples. Writes nothing."""
        numbered = (Path("out/samples") / f"{number:03}" for number in count(1))
        self.folder = folder or next(path for path in numbered if not path.exists())
        self.require_unused()
        self.classes = classes
        self.names = folder_names(classes)
        self.labels = labels
        self.pool = ThreadPoolExecutor(4)
        self.claimed = False
        self.pending: list[Future[None]] = []

    def require_unused(self) -> None:
        require(not self.folder.is_file(), f"--out {self.folder} is a file, not a folder")
        taken = ", ".join(name for name in OURS if (self.folder / name).exists())
        require(not taken, f"{self.folder} already holds {taken}. Choose another --out")

    def path(self, index: int) -> Path:
        return self.folder / "images" / self.names[self.labels[index]] / f"{index:06}.png"

    def rounds(self, batch: int) -> Iterator[list[int]]:
        """This process's pictures, a batch at a time. In the last round it may get none."""
        indices = range(len(self.labels))
        with progress("sample", len(indices)) as bar:
            for first in indices[:: batch * WORLD]:
                everyone = indices[first : first + batch * WORLD]
                yield list(everyone[RANK * batch : (RANK + 1) * batch])
                bar.update(len(everyone))

    def add(self, indices: list[int], pixels: Tensor | None, latents: Tensor | None) -> None:
        """Called by every process in every round. PNGs are compressed while the next batch is sampled."""
        if not self.claimed:
            self.require_unused()  # again: another job may have started meanwhile
            barrier()
            if RANK == 0:
                write_json(self.folder / "samples.json", {"complete": False})
            self.claimed = True
        self.wait()
        if pixels is not None:
            pictures = zip(indices, pixels.numpy(), strict=True)
            self.pending = [self.pool.submit(self.save, index, picture) for index, picture in pictures]
        if latents is not None:
            parts = gather(latents.cpu().numpy())
            if RANK == 0:
                with open(self.folder / "latents.npy", "ab") as file:
                    if file.tell() == 0:
                        write_npy_header(file, "<f4", (len(self.labels), *latents.shape[1:]))
                    file.writelines(part.tobytes() for part in parts)

    def save(self, index: int, pixels: np.ndarray) -> None:
        self.path(index).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(self.path(index))

    def read(self, index: int) -> np.ndarray:
        with Image.open(self.path(index)) as image:
            return np.array(image)

    def wait(self) -> None:
        for job in self.pending:
            job.result()

    def finish(self, pictures: bool, npz: bool, settings: dict[str, Any]) -> None:
        self.wait()
        barrier()
        if RANK == 0:
            if pictures:
                self.save_grid()
            if npz:
                self.save_npz()
            write_json(self.folder / "samples.json", {"complete": True, **settings})

    def save_grid(self) -> None:
        classes = list(dict.fromkeys(self.labels))[:GRID_ROWS]
        rows = []
        for y in classes:
            shown = np.flatnonzero(np.equal(self.labels, y))[: GRID_ROWS // len(classes) * GRID_COLUMNS]
            pixels = torch.from_numpy(np.stack([self.read(index) for index in shown]))
            rows += [(synonyms(self.classes[y])[0], row) for row in pixels.split(GRID_COLUMNS)]
        save_sheet(self.folder / "grid.png", rows)

    def save_npz(self) -> None:
        """Shuffled, because ADM's Inception score splits the batch as it comes."""
        order = np.random.default_rng(0).permutation(len(self.labels))
        with atomic(self.folder / "samples.npz") as scratch, zipfile.ZipFile(scratch, "w") as archive:
            with archive.open("arr_0.npy", "w", force_zip64=True) as file:
                write_npy_header(file, "|u1", (len(order), *self.read(0).shape))
                file.writelines(self.read(index).tobytes() for index in order)
            with archive.open("arr_1.npy", "w") as file:
                np.save(file, np.array(self.labels)[order])
