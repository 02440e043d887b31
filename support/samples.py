"""A folder of samples: pictures, a grid, latents and ADM's .npz, written as the batches arrive.

A job that was killed goes on from its first missing picture, given its --out, weights and settings.
"""

import io
import json
import math
import time
import zipfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from support import decoders
from support.checkpoint import Checkpoint
from support.classes import folder_names, synonyms
from support.cli import progress, say
from support.decoders import Decoder
from support.devices import RANK, WORLD, barrier, first_then_all, gather, on_first
from support.errors import require
from support.figures import save_sheet
from support.files import (
    Busy,
    atomic,
    fingerprint,
    is_vacant,
    locked,
    require_held,
    samples_record,
    write_json,
)

NUMBERED = Path("out/samples")
OURS = ("images", "grid.png", "latents.npy", "samples.npz", "samples.json")
FREE = ("ckpt", "step", "decoder", "stats", "out", "batch", "compile", "npz")  # to change when a job resumes
GRID_ROWS = 16
GRID_COLUMNS = 8


def npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    """The rows can then be appended one by one, so no set is too large for memory."""
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
    return file.getvalue()


def require_unfinished(folder: Path | None) -> None:
    if folder and (taken := ", ".join(name for name in OURS if (folder / name).exists())):
        finished = samples_record(folder).get("complete", True)
        require(not finished, f"{folder} already holds {taken}. Choose another --out")


def obstacle(folder: Path, job: dict[str, Any]) -> str:
    """Why this job may not go on with the one that was begun here, if there is one."""
    if not (record := samples_record(folder)):
        return ""
    if record.get("weights_hash") != job["weights_hash"]:
        return f"was begun with other weights, of step {record.get('step')}"
    if record.get("decoder_hash") != job["decoder_hash"]:
        return "was begun with another decoder"
    changed = [key for key in job if key not in FREE and record.get(key) != job[key]]
    return "; ".join(f"was begun with {key} {record.get(key)}, not {job[key]}" for key in changed)


def claim_numbered(stack: ExitStack) -> Path:
    """Lock the first folder under out/samples that is empty and free."""
    for number in count(1):
        folder = NUMBERED / f"{number:03}"
        with suppress(Busy):
            if is_vacant(folder):
                stack.enter_context(locked(folder))
                break
    return folder


def read_decoder(settings: dict[str, Any], loaded: Checkpoint) -> Decoder | None:
    """With --latents alone, the pictures are optional."""
    which = settings["decoder"], loaded.spec.encoder, loaded.spec.size
    optional = settings["latents"] and not settings["npz"]
    decoder = decoders.read_optional(*which, "pictures") if optional else decoders.read(*which)
    if decoder:
        say(f"decoder: {settings['decoder'] or 'the released one'}")
        decoder.to(loaded.device)
    return decoder


class Samples:
    folder: Path

    def __init__(self, settings: dict[str, Any], loaded: Checkpoint, labels: list[int]) -> None:
        """`settings` are the script's flags, as they took effect. Writes nothing."""
        self.decoder = first_then_all(lambda: read_decoder(settings, loaded))
        self.stats = loaded.stats
        self.record: dict[str, Any] = settings | {
            "step": loaded.step,
            "weights_hash": fingerprint([*loaded.model.parameters(), loaded.stats.mean, loaded.stats.var]),
            "decoder_hash": fingerprint(self.decoder.parameters()) if self.decoder else None,
        }
        self.latent_shape = tuple(loaded.stats.mean.shape)
        self.header = npy_header("<f4", (len(labels), *self.latent_shape))
        self.classes = loaded.spec.classes
        self.names = folder_names(self.classes)
        self.labels = labels
        self.pool = ThreadPoolExecutor(4)
        self.begun = False
        self.passes = 0
        self.started = time.perf_counter()
        self.pending: list[Future[None]] = []

    @contextmanager
    def open(self) -> Iterator[None]:
        """Choose the folder. One that was asked for by name is locked already."""
        job = json.loads(json.dumps(self.record, default=str))  # as it would read back
        with ExitStack() as stack, self.pool:
            self.folder = self.record["out"] or on_first(lambda: claim_numbered(stack))
            self.record["out"] = self.folder
            cause = on_first(lambda: obstacle(self.folder, job))
            require(not cause, f"{self.folder} {cause}. Choose another --out")
            say(f"writing to {self.folder}. With that as --out, a stopped job resumes")
            yield

    def path(self, index: int) -> Path:
        return self.folder / "images" / self.names[self.labels[index]] / f"{index:06}.png"

    def latent_bytes(self, rows: int) -> int:
        return len(self.header) + 4 * rows * math.prod(self.latent_shape)

    def first_missing(self) -> int:
        """At most the last index, so that a job always draws a batch, and counts its passes."""
        latents = self.folder / "latents.npy"
        written = latents.stat().st_size if latents.exists() else 0
        for index in range(len(self.labels)):
            if self.decoder and not self.path(index).exists():
                break
            if self.record["latents"] and written < self.latent_bytes(index + 1):
                break
        return index

    def rounds(self, batch: int) -> Iterator[list[int]]:
        """This process's pictures, a batch at a time."""
        indices = range(len(self.labels))
        stride = batch * WORLD
        self.start = on_first(self.first_missing) // stride * stride  # the same batches round the same way
        with progress("sample", len(indices), self.start) as bar:
            for first in indices[self.start :: stride]:
                everyone = indices[first : first + stride]
                if mine := list(everyone[RANK * batch : (RANK + 1) * batch]):
                    yield mine
                else:  # in the last round, it may only keep the other processes company
                    self.add([], torch.empty(0), self.passes)
                bar.update(len(everyone))

    def begin(self) -> None:
        """Only once a batch has been drawn, so that a job which cannot draw leaves nothing."""
        if RANK == 0:
            write_json(self.folder / "samples.json", {"complete": False, **self.record})
            if self.record["latents"]:
                with open(self.folder / "latents.npy", "ab") as file:
                    file.truncate(self.latent_bytes(self.start) if self.start else 0)
                    file.write(b"" if self.start else self.header)
        barrier()
        self.begun = True

    def add(self, indices: list[int], latents: Tensor, passes: int) -> None:
        """Called by every process in every round. PNGs are compressed while the next batch is sampled."""
        self.passes = passes
        pixels = self.decoder.pixels(self.stats.restore(latents)) if self.decoder and indices else None
        require_held(self.folder)
        if not self.begun:
            self.begin()
        self.wait()
        if pixels is not None:
            pictures = zip(indices, pixels.numpy(), strict=True)
            self.pending = [self.pool.submit(self.save, index, picture) for index, picture in pictures]
        if self.record["latents"]:
            parts = gather(latents.cpu().numpy())
            if RANK == 0:
                with open(self.folder / "latents.npy", "ab") as file:
                    file.writelines(part.tobytes() for part in parts)

    def save(self, index: int, pixels: np.ndarray) -> None:
        with atomic(self.path(index)) as scratch:  # so a picture that has its name is whole
            Image.fromarray(pixels).save(scratch)

    def read(self, index: int) -> np.ndarray:
        with Image.open(self.path(index)) as image:
            return np.array(image)

    def wait(self) -> None:
        for job in self.pending:
            job.result()

    def finish(self) -> dict[str, Any]:
        """Returns the job's result."""
        self.wait()
        barrier()
        seconds = round(time.perf_counter() - self.started, 3)
        result = {"passes": self.passes, "seconds": seconds, **self.record}
        if RANK == 0:
            if self.decoder:
                self.save_grid()
            if self.record["npz"]:
                self.save_npz()
            write_json(self.folder / "samples.json", {"complete": True, **result})
        say(f"wrote {len(self.labels)} samples to {self.folder}")
        return result

    def save_grid(self) -> None:
        classes = list(dict.fromkeys(self.labels))[:GRID_ROWS]
        rows = []
        for y in classes:
            shown = np.flatnonzero(np.equal(self.labels, y))[: GRID_ROWS // len(classes) * GRID_COLUMNS]
            pixels = torch.from_numpy(np.stack([self.read(index) for index in shown.tolist()]))
            rows += [(synonyms(self.classes[y])[0], row) for row in pixels.split(GRID_COLUMNS)]
        save_sheet(self.folder / "grid.png", rows)

    def save_npz(self) -> None:
        """Shuffled, because ADM's Inception score splits the batch as it comes."""
        order = np.random.default_rng(0).permutation(len(self.labels))
        with atomic(self.folder / "samples.npz") as scratch, zipfile.ZipFile(scratch, "w") as archive:
            with archive.open("arr_0.npy", "w", force_zip64=True) as file:
                file.write(npy_header("|u1", (len(order), *self.read(0).shape)))
                file.writelines(self.read(index).tobytes() for index in order.tolist())
            with archive.open("arr_1.npy", "w") as file:
                np.save(file, np.array(self.labels)[order])
            with archive.open("classes.npy", "w") as file:
                np.save(file, np.array(self.classes))
