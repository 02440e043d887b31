"""The one image loader: any source as square 8-bit RGB crops with labels. docs/images.md lists them."""

import hashlib
import os
import re
import zipfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from support import labels
from support.arrays import Arrays
from support.cli import say
from support.devices import prefetch
from support.errors import UserError, require
from support.folders import SUFFIXES, Folder
from support.hf_datasets import BUILDERS, HUB, Shards
from support.pixels import HEIC_ADVICE, SRGB, UPRIGHT, Stored, lacks_heic, open_heic, opened, prepare

OPTION = re.compile(r",(split|config|label|image)=([^,/]*)$")
ARCHIVES = (".zip", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar")
EXPECTED = "a folder of images, an .npz, parquet or WebDataset shards, or hf:NAME"


def parse(address: Path) -> tuple[Path, dict[str, str]]:
    """As in data,split=train,label=breed. A path that exists is taken as it is."""
    options: dict[str, str] = {}
    while not address.exists() and (option := OPTION.search(str(address))):
        options.setdefault(option[1], option[2])  # the last one counts
        address = Path(str(address)[: option.start()])
    return address, options


def open_source(path: Path, options: dict[str, str], samples_first: bool) -> Folder | Arrays | Shards:
    if str(path).startswith(HUB) and not path.exists():
        return Shards(path, options, [])
    require(path.exists(), f"{path} does not exist (expected {EXPECTED})")
    if path.is_file():
        require(path.suffix.lower() not in ARCHIVES, f"{path} is an archive: unpack it first")
        if path.suffix.lower() in BUILDERS:
            return Shards(path, options, [str(path)])
        require(zipfile.is_zipfile(path) or path.suffix == ".npz", f"{path} is not {EXPECTED}")
        return Arrays(path)
    folder = Folder(path, samples_first)
    shards = [file for file in folder.others if Path(file).suffix.lower() in BUILDERS]
    if shards and len(folder) <= len(shards):  # a repository may have a few pictures for its page
        if folder:
            say(f"reading the shards in {path}, not the {len(folder)} picture(s) beside them")
        return Shards(path, options, shards)
    archives = [file for file in folder.others if file.lower().endswith(ARCHIVES)]
    require(folder or not archives, f"{path} holds no images, but {', '.join(archives[:1])}: unpack it first")
    folder.announce()
    return folder


class Images:
    """`classes` and `labels` describe every image, `batches` reads them, and `skipped` lists the failures."""

    def __init__(
        self,
        address: Path,
        pixels: str = SRGB,
        samples_first: bool = False,
        need_labels: bool = True,
    ) -> None:
        """`pixels` is one of the ways in pixels.py. Without `need_labels`, unclear labels give one class."""
        Image.MAX_IMAGE_PIXELS = None  # `prepare` has a higher limit of its own
        open_heic()
        path, options = parse(address)
        self.source = open_source(path, options, samples_first)
        self.path = self.source.path
        self.pixels = pixels
        self.skipped: set[int] = set()
        place = path.resolve() if path.exists() else path
        self.address = str(place) + "".join(f",{key}={value}" for key, value in options.items())
        unused = options.keys() - {"label"}
        require(isinstance(self.source, Shards) or not unused, f"{path} has no {', '.join(unused)} to choose")
        require(len(self.source), f"found no images in {path} (looked for {' '.join(sorted(SUFFIXES))})")
        if isinstance(self.source, Folder) and "label" not in options:
            self.source.refuse_splits()
        found = labels.one_class(place.stem if path.is_file() else place.name, len(self.source))
        if options.get("label") != "none":
            with nullcontext() if need_labels else suppress(UserError):
                found = self.source.classify(options.get("label"))
        self.classes = found.names
        self.labels = found.labels
        self.named = found.named

    @staticmethod
    def of_cache(info: dict[str, Any], moved_to: Path | None = None) -> "Images":
        """The crops that a cache was made from, which it knows by their pixels alone."""
        address = Path(f"{moved_to or info['source']},label=none")
        return Images(address, info.get("pixels", UPRIGHT))

    def __len__(self) -> int:
        return len(self.labels)

    def announce(self) -> None:
        counts = [
            f"{name} ({count})" for name, count in zip(self.classes, np.bincount(self.labels), strict=True)
        ]
        more = f" and {len(counts) - 20} more" if len(counts) > 20 else ""
        say(f"{len(self)} images in {len(counts)} class(es): {', '.join(counts[:20])}{more}")

    def fingerprint(self) -> str:
        """Quick, and changes with any edit. It may also change when the images are only copied."""
        return hashlib.sha256(self.source.fingerprint()).hexdigest()

    def native_size(self, index: int) -> tuple[int, int] | None:
        with suppress(Exception), opened(self.source.read(index)) as image:  # `load` reports damage
            return image.size
        return None

    def load(self, index: int, picture: Stored, size: int) -> np.ndarray | None:
        try:
            return prepare(picture, size, self.pixels)
        except MemoryError:  # which says nothing about the file
            raise
        except Exception as error:  # Pillow's decoders raise many types on a damaged file
            say(f"skipping {self.name(index)}: {error}", any_process=True)
            self.skipped.add(index)
            return None

    def name(self, index: int) -> str:
        if isinstance(self.source, Folder):
            return str(self.path.joinpath(*self.source.names[index]))
        return f"{self.path}[{index}]"

    def indices_of(self, names: list[str]) -> list[int]:
        """The inverse of `name`, even if the folder was given by another path then. Skips what is gone."""
        if not isinstance(self.source, Folder):
            rows = [int(row[1]) for name in names if (row := re.search(r"\[(\d+)]$", name))]
            return [row for row in rows if row < len(self)]
        places = {parts: index for index, parts in enumerate(self.source.names)} if names else {}
        indices = []
        for parts in (Path(name).parts for name in names):
            endings = (parts[start:] for start in range(len(parts)))
            indices += [places[ending] for ending in endings if ending in places][:1]
        return indices

    def require_few_lost(self, lost: Collection[int], tried: int) -> None:
        """A few damaged files are skipped. Many, or a whole class, would make it another data set."""
        if not lost:
            return
        heic = any(lacks_heic(self.source.read(index)) for index in sorted(lost)[:100])
        advice = HEIC_ADVICE if heic else "Repair or remove them"
        many = f"{len(lost)} of {tried} images cannot be read, such as {self.name(min(lost))}"
        require(len(lost) <= min(max(tried / 10, 5), tried / 2), f"{many}. {advice}")
        gone = [self.classes[y] for y in np.setdiff1d(self.labels, np.delete(self.labels, list(lost)))]
        require(not gone, f"{self.path} has no readable image of the class {', '.join(gone[:5])}. {advice}")

    def batches(
        self, indices: Iterable[int], size: int, batch: int
    ) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Yield (indices, pixels) for the readable images. pixels: (B, size, size, 3) uint8."""
        jobs = ((index, self.source.read(index)) for index in map(int, indices))
        loaded = prefetch(lambda job: (job[0], self.load(*job, size)), jobs, min(os.cpu_count() or 1, 16))
        good = ((index, pixels) for index, pixels in loaded if pixels is not None)
        while chunk := list(islice(good, batch)):
            found, crops = zip(*chunk, strict=True)
            yield list(found), torch.from_numpy(np.stack(crops))

    def read(self, indices: Iterable[int], size: int) -> tuple[list[int], torch.Tensor]:
        """As one batch."""
        nothing = torch.empty(0, size, size, 3, dtype=torch.uint8)
        return next(self.batches(indices, size, len(self)), ([], nothing))
