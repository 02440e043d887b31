"""The one image loader: a folder of photos or an .npz, as square 8-bit RGB crops with labels."""

import hashlib
import math
import os
import unicodedata
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from support.cli import say
from support.errors import reading, require
from support.own_files import own_pictures, samples_record
from support.parallel import prefetch
from support.pictures import open_heic, prepare

HEIC = {".heic", ".heif"}
HEIC_ADVICE = "HEIC needs `pip install pillow-heif`"
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"} | HEIC
CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}  # and every name that starts with a dot
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "dev", "eval"}


def find_images(root: Path) -> tuple[list[tuple[tuple[str, ...], str]], list[str]]:
    """(names from the root down, path) of each image, once, in an order that no file system affects.

    Also notices of what was left out.
    """
    found = []
    seen = set()
    others = 0
    outputs = []
    queue: list[tuple[tuple[str, ...], str]] = [((), os.path.realpath(root))]
    links: list[tuple[tuple[str, ...], str]] = []  # followed last, so a file's own place decides its class
    while queue or links:
        names, real = (queue or links).pop()
        if real in seen:
            continue
        seen.add(real)
        if os.path.isdir(real):
            entries = sorted(os.scandir(real), key=lambda entry: entry.name, reverse=True)
            if ours := own_pictures(Path(real), (entry.name for entry in entries)):
                outputs.append(root.joinpath(*names))
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in CLUTTER and entry.name not in ours:
                    name = unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="replace"))
                    if entry.is_symlink():
                        links.append(((*names, name), os.path.realpath(entry.path)))
                    else:
                        queue.append(((*names, name), entry.path))
        elif os.path.splitext(names[-1])[1].lower() in SUFFIXES:
            found.append((names, real))
        else:
            others += 1
    notices = [f"leaving out nanoRiT's own pictures in {', '.join(map(str, outputs))}"] if outputs else []
    if others:
        notices.append(f"ignoring {others} file(s) in {root} without an image suffix")
    return sorted(found), notices


class Images:
    """`classes` and `labels` describe every image, `batches` reads them, and `skipped` lists the failures."""

    def __init__(self, path: Path, samples_first: bool = False) -> None:
        """A folder that holds both samples and other pictures reads as the others, unless `samples_first`."""
        require(path.exists(), f"{path} does not exist (expected a folder of images or an .npz)")
        self.path = path
        self.files: list[tuple[tuple[str, ...], str]] = []
        self.skipped: set[int] = set()
        self.reads_heic = open_heic()
        self.named = False  # whether the classes have names that someone gave them
        names = self.open_folder(samples_first) if path.is_dir() else self.open_npz()
        require(len(names), f"found no images in {path} (looked for {' '.join(sorted(SUFFIXES))})")
        classes, self.labels = np.unique(names, return_inverse=True)
        self.classes = [str(name) for name in classes] if self.files else self.name_labels(classes)

    def __len__(self) -> int:
        return len(self.labels)

    def open_folder(self, samples_first: bool) -> np.ndarray:
        Image.MAX_IMAGE_PIXELS = None  # `prepare` has a higher limit of its own
        self.files, notices = find_images(self.path)
        if (samples_first or not self.files) and (record := samples_record(self.path)):
            complete = record.get("complete")
            require(complete, f"{self.path} holds only part of its samples. Repeat its command to finish it")
            drawn = (self.path / "images").exists()
            require(drawn, f"{self.path} holds no pictures: it was sampled without a decoder")
            self.path /= "images"
            if self.files:
                say(f"reading the samples in {self.path}, not the {len(self.files)} picture(s) beside them")
            self.files, notices = find_images(self.path)
        for notice in notices:
            say(notice)
        tops = {names[0] for names, _ in self.files if len(names) > 1}
        splits = sorted(top for top in tops if top.lower().rstrip("0123456789_-") in SPLITS)
        cause = f"{self.path} holds data splits ({', '.join(splits)}), not classes"
        require(len(splits) < 2 and (not splits or len(tops) > 1), f"{cause}. Pass one of those folders")
        self.named = bool(tops)
        own = self.path.resolve().name
        if tops and (loose := sum(len(names) == 1 for names, _ in self.files)):
            say(f"{loose} image(s) lie beside the class folders of {self.path}: they form the class '{own}'")
        return np.array([names[0] if len(names) > 1 else own for names, _ in self.files])

    def open_npz(self) -> np.ndarray:
        with reading(self.path, "an .npz of images"), zipfile.ZipFile(self.path) as archive:
            members = [name for name in ("images.npy", "arr_0.npy") if name in archive.namelist()]
            require(members, f"{self.path} has no array named images or arr_0")
            self.stream = archive.open(members[0])  # np.load would hold the whole array in memory
            np.lib.format.read_magic(self.stream)
            shape, fortran, dtype = np.lib.format.read_array_header_1_0(self.stream)
            pictures = len(shape) > 2 and shape[3:] in [(), (1,), (3,), (4,)]
            needed = f"{self.path} must hold C-ordered uint8 (n, height, width[, 3])"
            require(pictures and dtype == np.uint8 and not fortran, f"{needed}, not {dtype} {shape}")
            self.shape = shape[1:3] if shape[3:] == (1,) else shape[1:]
            self.start = self.stream.tell()
            with np.load(self.path) as arrays:
                labels = arrays.get("labels", arrays.get("arr_1", np.full(shape[0], self.path.stem))).ravel()
                self.names = [str(name) for name in arrays.get("classes", [])]
        require(len(labels) == shape[0], f"{self.path} has {shape[0]} images but {len(labels)} labels")
        self.named = bool(self.names)
        return labels

    def name_labels(self, labels: np.ndarray) -> list[str]:
        if not self.names:
            return labels.astype(str).tolist()
        valid = labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < len(self.names)
        distinct = len(set(self.names)) == len(self.names)
        require(valid and distinct, f"{self.path}: labels must index distinct classes")
        return [self.names[label] for label in labels]

    def fingerprint(self) -> str:
        """Changes when a file is added, removed, renamed or edited."""
        digest = hashlib.sha256()
        if not self.files:  # an .npz carries checksums, so a copy of it is the same set
            with zipfile.ZipFile(self.path) as archive:
                digest.update(repr([(m.filename, m.file_size, m.CRC) for m in archive.infolist()]).encode())
        for names, path in self.files:
            status = os.stat(path) if os.path.exists(path) else None  # a link may dangle
            digest.update(repr((names, status and (status.st_size, status.st_mtime_ns))).encode())
        return digest.hexdigest()

    def source(self, index: int) -> str | np.ndarray:
        if self.files:
            return self.files[index][1]
        with reading(self.path, "an .npz of images"):
            self.stream.seek(self.start + index * math.prod(self.shape))  # quick only when going forward
            return np.frombuffer(self.stream.read(math.prod(self.shape)), np.uint8).reshape(self.shape)

    def native_size(self, index: int) -> tuple[int, int] | None:
        if not self.files:
            return self.shape[1], self.shape[0]
        with suppress(Exception), Image.open(self.files[index][1]) as image:  # `load` reports a damaged file
            return image.size
        return None

    def load(self, index: int, source: str | np.ndarray, size: int) -> np.ndarray | None:
        try:
            return prepare(source if isinstance(source, str) else Image.fromarray(source), size)
        except MemoryError:  # which says nothing about the file
            raise
        except Exception as error:  # Pillow's decoders raise many types on a damaged file
            cause = HEIC_ADVICE if self.needs_extra(index) else error
            say(f"skipping {self.name(index)}: {cause}", any_process=True)
            self.skipped.add(index)
            return None

    def name(self, index: int) -> str:
        return str(self.path.joinpath(*self.files[index][0])) if self.files else f"{self.path}[{index}]"

    def indices_of(self, names: list[str]) -> list[int]:
        """The inverse of `name`, even if the folder was given by another path then."""
        if not self.files:
            return [int(name.rpartition("[")[2][:-1]) for name in names]
        places = {parts: index for index, (parts, _) in enumerate(self.files)} if names else {}
        indices = []
        for parts in (Path(name).parts for name in names):
            endings = (parts[start:] for start in range(len(parts)))
            indices.append(next(places[ending] for ending in endings if ending in places))
        return indices

    def needs_extra(self, index: int) -> bool:
        return Path(self.name(index)).suffix.lower() in HEIC and not self.reads_heic

    def require_few_lost(self, lost: Collection[int], tried: int) -> None:
        """A few damaged files are skipped. Many, or a whole class, would make it another data set."""
        if not lost:
            return
        advice = HEIC_ADVICE if any(map(self.needs_extra, lost)) else "Repair or remove them"
        many = f"{len(lost)} of {tried} images cannot be read, such as {self.name(min(lost))}"
        require(len(lost) <= min(max(tried / 10, 5), tried / 2), f"{many}. {advice}")
        gone = [self.classes[y] for y in np.setdiff1d(self.labels, np.delete(self.labels, list(lost)))]
        require(not gone, f"{self.path} has no readable image of the class {', '.join(gone[:5])}. {advice}")

    def batches(
        self, indices: Iterable[int], size: int, batch: int
    ) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Yield (indices, pixels) for the readable images. pixels: (B, size, size, 3) uint8."""
        jobs = ((index, self.source(index)) for index in map(int, indices))
        loaded = prefetch(lambda job: (job[0], self.load(*job, size)), jobs, min(os.cpu_count() or 1, 16))
        good = ((index, pixels) for index, pixels in loaded if pixels is not None)
        while chunk := list(islice(good, batch)):
            found, crops = zip(*chunk, strict=True)
            yield list(found), torch.from_numpy(np.stack(crops))

    def read(self, indices: Iterable[int], size: int) -> tuple[list[int], torch.Tensor]:
        """As one batch."""
        nothing = torch.empty(0, size, size, 3, dtype=torch.uint8)
        return next(self.batches(indices, size, len(self)), ([], nothing))


def spread(count: int, most: int) -> np.ndarray:
    """Up to `most` of range(count), evenly spaced, so that a set ordered by class stays balanced."""
    return np.arange(min(count, most)) * count // max(min(count, most), 1)
