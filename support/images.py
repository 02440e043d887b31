"""The one image loader: any source as square 8-bit RGB crops with labels. docs/your-data.md lists them."""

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

from support.classes import loosely, one_class, text
from support.cli import say
from support.devices import prefetch
from support.errors import UserError, require
from support.hf_datasets import BUILDERS, HUB, Shards
from support.pixels import HEIC_ADVICE, SRGB, UPRIGHT, Stored, lacks_heic, open_heic, opened, prepare
from support.sources import SUFFIXES, Arrays, Folder, few

Source = Folder | Arrays | Shards
OPTION = re.compile(r"(.+),(split|config|label|image|table|file)=(.*)", re.DOTALL)  # the last one
OPTIONS = {Folder: {"table", "file"}, Arrays: set(), Shards: {"config", "image"}}  # beside label and split
DOCUMENTS = re.compile(r"(?i)licen[cs]e|readme|.*\.(txt|md|[ct]sv|jsonl?)")  # which no one takes for images
ALL = "all"  # as a split
ARCHIVES = (".zip", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar")
EXPECTED = "a folder of images, an .npz, parquet or WebDataset shards, or hf:NAME"


def parse(address: Path) -> tuple[Path, dict[str, str]]:
    """As in data,split=train,label=breed. A path that exists is taken as it is."""
    options: dict[str, str] = {}
    while not os.path.exists(address) and (option := OPTION.fullmatch(str(address))):
        options.setdefault(option[2], option[3])  # the last one counts
        address = Path(option[1])
    return address, options


def open_source(path: Path, options: dict[str, str], samples_first: bool) -> Source:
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
    shards = [str(file) for file in folder.others if file.suffix.lower() in BUILDERS]
    if shards and len(folder) <= len(shards):  # a repository may have a few pictures for its page
        source = Shards(path, options, shards)
        if folder:
            source.notes.append(f"reading the shards in {path}, not the {len(folder)} picture(s) beside them")
        return source
    for file in [] if folder else folder.others:
        require(file.suffix.lower() not in ARCHIVES, f"{path} holds no images, but {file}: unpack it first")
        require(file.suffix != ".arrow", f"{path} is from `save_to_disk`. Write it with `to_parquet` instead")
    table = Path(options.get("table", "")).name
    if odd := [file for file in folder.others if not DOCUMENTS.fullmatch(file.name) and file.name != table]:
        folder.notes.append(f"{len(odd)} file(s) in {path} have no image suffix, such as {odd[0]}")
    return folder


def rows_of_split(source: Source, asked: str | None) -> np.ndarray:
    """A `split` column works as a data set's splits do: several are never mixed unless that is asked for."""
    values = [loosely(text(value)) or "none" for value in source.column("split") or []]
    names = sorted(set(values))
    of_files = source.split if isinstance(source, Shards) else None
    if asked == ALL or (len(names) < 2 and asked in (None, of_files)):
        return np.arange(len(source))
    require(names, f"{source.path} has no split {asked} to choose")
    chosen = loosely(asked or of_files or "")
    advice = f"Add ,split=NAME to the path, or ,split={ALL}"
    require(chosen in names, f"{source.path} has the splits {', '.join(names[:12])}. {advice}")
    rows = np.flatnonzero(np.array(values) == chosen)
    source.notes.append(f"reading the split {chosen}: {len(rows)} of the {len(source)} images")
    return rows


class Images:
    """`classes` and `labels` describe every image, `batches` reads them, and `skipped` lists the failures."""

    def __init__(
        self,
        address: Path,
        pixels: str = SRGB,
        samples_first: bool = False,
        need_labels: bool = True,
        quiet: bool = False,
    ) -> None:
        """`pixels` is one of the ways in pixels.py. Without `need_labels`, unclear labels give one class."""
        Image.MAX_IMAGE_PIXELS = None  # `prepare` has a higher limit of its own
        open_heic()
        path, options = parse(address)
        source = self.source = open_source(path, options, samples_first)
        self.path = source.path
        self.pixels = pixels
        self.quiet = quiet
        self.skipped: set[int] = set()
        unused = options.keys() - {"label", "split"} - OPTIONS[type(source)]
        require(not unused, f"{path} has no {', '.join(unused)} to choose")
        require(len(source), f"found no images in {path} (looked for {' '.join(sorted(SUFFIXES))})")
        label = options.get("label")
        require(loosely(label or "") != "split", "a split is never the label. Choose one with ,split=NAME")
        labels_matter = need_labels or label or "table" in options
        by_table = label not in ("none", "folders")
        if isinstance(source, Folder):
            table_matters = (by_table and labels_matter) or "split" in options
            if by_table or options.get("split") != ALL:  # a table may still hold splits
                with nullcontext() if table_matters else suppress(UserError):
                    source.open_table(options)
            if by_table:
                source.refuse_splits()
        rows = rows_of_split(source, options.get("split"))

        place = path.resolve() if path.exists() else path
        found = one_class(place.stem if path.is_file() else place.name, len(rows), "That was asked for")
        if label != "none":
            with nullcontext() if labels_matter else suppress(UserError):
                found = source.classify(options, rows)
        self.rows = rows[found.labels >= 0]  # each image's number in the source
        self.labels = found.labels[found.labels >= 0]
        self.classes = found.names
        self.stated = found.stated
        self.origin = found.origin
        if "table" in options:
            options["table"] = os.path.realpath(os.path.expanduser(options["table"]))
        self.address = str(place) + "".join(f",{key}={value}" for key, value in options.items())
        for note in [] if quiet else source.notes:
            say(note)

    @staticmethod
    def of_cache(info: dict[str, Any], moved_to: Path | None = None) -> "Images":
        """The crops that a cache was made from, and maybe others. It knows its own by their pixels."""
        address = moved_to or Path(info["source"])
        split = parse(address)[1].get("split", ALL)
        return Images(Path(f"{address},label=none,split={split}"), info.get("pixels", UPRIGHT), quiet=True)

    def __len__(self) -> int:
        return len(self.labels)

    def announce(self) -> None:
        counts = [
            f"{name} ({count})" for name, count in zip(self.classes, np.bincount(self.labels), strict=True)
        ]
        more = f" and {len(counts) - 20} more" if len(counts) > 20 else ""
        say(f"{len(self)} images in {len(counts)} class(es): {', '.join(counts[:20])}{more}. {self.origin}")

    def fingerprint(self) -> str:
        """Quick, and changes with any edit. It may also change when the images are only copied."""
        chosen = self.rows.tobytes() if len(self) < len(self.source) else b""
        return hashlib.sha256(self.source.fingerprint() + chosen).hexdigest()

    def stored(self, index: int) -> Stored:
        return self.source.read(int(self.rows[index]))

    def native_size(self, index: int) -> tuple[int, int] | None:
        with suppress(Exception), opened(self.stored(index)) as image:  # `load` reports damage
            return image.size
        return None

    def load(self, index: int, picture: Stored, size: int) -> np.ndarray | None:
        try:
            crop = prepare(picture, size, self.pixels)
        except MemoryError:  # which says nothing about the file
            raise
        except Exception as error:  # Pillow's decoders raise many types on a damaged file
            if not self.quiet and index not in self.skipped:
                say(f"skipping {self.name(index)}: {error}", any_process=True)
            self.skipped.add(index)
            return None
        self.skipped.discard(index)
        return crop

    def name(self, index: int) -> str:
        if isinstance(self.source, Folder):
            return str(self.path.joinpath(*self.source.names[self.rows[index]]))
        return f"{self.path}[{self.rows[index]}]"

    def indices_of(self, names: list[str]) -> list[int]:
        """The inverse of `name`, even if the folder was given by another path then. Skips what is gone."""
        if not isinstance(self.source, Folder):
            rows = [int(row[1]) for name in names if (row := re.search(r"\[(\d+)]$", name))]
            return np.flatnonzero(np.isin(self.rows, rows)).tolist()
        places = {self.source.names[row]: index for index, row in enumerate(self.rows)} if names else {}
        indices = []
        for parts in (Path(name).parts for name in names):
            endings = (parts[start:] for start in range(len(parts)))
            indices += [places[ending] for ending in endings if ending in places][:1]
        return indices

    def require_few_lost(self, lost: Collection[int], tried: int) -> None:
        """A few damaged files are skipped. Many, or a whole class, would make it another data set."""
        if not lost:
            return
        heic = any(lacks_heic(self.stored(index)) for index in sorted(lost)[:100])
        advice = HEIC_ADVICE if heic else "Repair or remove them"
        many = f"{len(lost)} of {tried} images cannot be read, such as {self.name(min(lost))}"
        require(few(len(lost), tried), f"{many}. {advice}")
        gone = [self.classes[y] for y in np.setdiff1d(self.labels, np.delete(self.labels, list(lost)))]
        require(not gone, f"{self.path} has no readable image of the class {', '.join(gone[:5])}. {advice}")

    def batches(
        self, indices: Iterable[int], size: int, batch: int
    ) -> Iterator[tuple[list[int], torch.Tensor]]:
        """Yield (indices, pixels) for the readable images. pixels: (B, size, size, 3) uint8."""
        jobs = ((index, self.stored(index)) for index in map(int, indices))
        loaded = prefetch(lambda job: (job[0], self.load(*job, size)), jobs, min(os.cpu_count() or 1, 16))
        good = ((index, pixels) for index, pixels in loaded if pixels is not None)
        while chunk := list(islice(good, batch)):
            found, crops = zip(*chunk, strict=True)
            yield list(found), torch.from_numpy(np.stack(crops))

    def read(self, indices: Iterable[int], size: int) -> tuple[list[int], torch.Tensor]:
        """As one batch."""
        nothing = torch.empty(0, size, size, 3, dtype=torch.uint8)
        return next(self.batches(indices, size, len(self)), ([], nothing))
