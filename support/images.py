"""The one image loader: a folder of photos or an .npz, as square 8-bit RGB crops with labels."""

import hashlib
import json
import math
import os
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from support.cli import say
from support.errors import reading, require
from support.parallel import prefetch

HEIC = {".heic", ".heif"}
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"} | HEIC
CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}  # and every name that starts with a dot
SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "dev", "eval"}
MAX_PIXELS = 500_000_000  # above any camera's; Pillow's own limit refuses a 200-megapixel phone


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, 8 bits a colour, and transparency laid over white."""
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # deep greyscale, which Pillow's `convert` would clip to white
        values = np.asarray(image)
        white = 1.0 if image.mode == "F" else 65535.0
        within = values.min() >= 0 and values.max() <= white
        require(within, f"the picture's values are outside 0 to {white:g}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def crop(image: Image.Image, size: int) -> np.ndarray:
    """ADM's centre crop, which the released model was trained on. Returns (size, size, 3) uint8."""
    require(max(image.size) / min(image.size) * size**2 <= MAX_PIXELS, "it is too long and thin to resize")
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    left = (image.width - size) // 2
    top = (image.height - size) // 2
    return np.asarray(image.crop((left, top, left + size, top + size)))


def prepare(source: str | Path | Image.Image, size: int) -> np.ndarray:
    """Any picture as the encoder gets it."""
    with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as image:
        require(image.width * image.height <= MAX_PIXELS, f"it has over {MAX_PIXELS:,} pixels")
        return crop(to_rgb(image), size)


def load_one(picture: str | Path | Image.Image, size: int) -> torch.Tensor:
    """For a picture that was asked for by itself: it is refused, where a folder's would be skipped."""
    if isinstance(picture, Image.Image):
        return torch.tensor(prepare(picture, size))
    kind = type(picture).__name__
    require(isinstance(picture, str | Path), f"a picture must be a PIL image or a path, not a {kind}")
    path = Path(picture).expanduser()
    open_heic()
    with reading(path, "an image"):
        return torch.tensor(prepare(path, size))


def open_heic() -> None:
    if find_spec("pillow_heif"):
        import_module("pillow_heif").register_heif_opener()


def find_images(root: Path) -> list[tuple[tuple[str, ...], str]]:
    """(names from the root down, path) of each image, once, in an order that no file system affects."""
    found = []
    seen = set()
    others = 0
    queue: list[tuple[tuple[str, ...], str]] = [((), os.path.realpath(root))]
    links: list[tuple[tuple[str, ...], str]] = []  # followed last, so a file's own place decides its class
    while queue or links:
        names, real = (queue or links).pop()
        if real in seen:
            continue
        seen.add(real)
        if os.path.isdir(real):
            for entry in sorted(os.scandir(real), key=lambda entry: entry.name, reverse=True):
                if not entry.name.startswith(".") and entry.name not in CLUTTER:
                    name = unicodedata.normalize("NFC", os.fsencode(entry.name).decode(errors="replace"))
                    if entry.is_symlink():
                        links.append(((*names, name), os.path.realpath(entry.path)))
                    else:
                        queue.append(((*names, name), entry.path))
        elif os.path.splitext(names[-1])[1].lower() in SUFFIXES:
            found.append((names, real))
        else:
            others += 1
    if others:
        say(f"ignoring {others} file(s) in {root} without an image suffix")
    return sorted(found)


class Images:
    """`classes` and `labels` describe every image, `batches` reads them, and `skipped` lists the failures."""

    def __init__(self, path: Path) -> None:
        require(path.exists(), f"{path} does not exist (expected a folder of images or an .npz)")
        self.path = path / "images" if (path / "samples.json").is_file() else path  # sample.py's output
        if self.path != path:
            with reading(path / "samples.json", "a record of samples"):
                complete = json.loads((path / "samples.json").read_text())["complete"]
            require(complete, f"{path} holds only part of its samples: sample.py has not finished")
            require(self.path.exists(), f"{path} holds no pictures: it was sampled without a decoder")
        self.files: list[tuple[tuple[str, ...], str]] = []
        self.skipped: list[str] = []
        names = self.open_folder() if path.is_dir() else self.open_npz()
        require(len(names), f"found no images in {path} (looked for {' '.join(sorted(SUFFIXES))})")
        classes, self.labels = np.unique(names, return_inverse=True)
        self.classes = [str(name) for name in classes] if self.files else self.name_labels(classes)

    def __len__(self) -> int:
        return len(self.labels)

    def open_folder(self) -> np.ndarray:
        Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS takes its place
        open_heic()
        self.files = find_images(self.path)
        tops = {names[0] for names, _ in self.files if len(names) > 1}
        splits = sorted(top for top in tops if top.lower().rstrip("0123456789_-") in SPLITS)
        cause = f"{self.path} holds data splits ({', '.join(splits)}), not classes"
        require(len(splits) < 2 and (not splits or len(tops) > 1), f"{cause}. Pass one of those folders")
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
        except Exception as error:  # Pillow's decoders raise many types on a damaged file
            name = self.path.joinpath(*self.files[index][0]) if self.files else Path(f"{self.path}[{index}]")
            needs_extra = name.suffix.lower() in HEIC and not find_spec("pillow_heif")
            say(f"skipping {name}: {'HEIC needs `pip install pillow-heif`' if needs_extra else error}")
            self.skipped.append(str(name))
            return None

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
