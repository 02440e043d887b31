"""A folder of image files, with classes from its subfolders or from a table."""

import os
import re
import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np

from support import labels, tables
from support.cli import say
from support.errors import require
from support.files import own_pictures, samples_record
from support.tables import Names

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".heic", ".heif"}
CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN"}  # and every name that starts with a dot
SPLIT = r"train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval|pred"
FILLER = "dataset|set|data|images|imgs?"
BY_FOLDER = "folders"  # as a label column


def find_images(root: Path) -> tuple[list[tuple[Names, str]], list[str], list[Path]]:
    """(names from the root down, path) of each image, once, in an order that no file system affects.

    Also the other files, and the folders in which our own pictures were left out.
    """
    found = []
    seen = set()
    others = []
    outputs = []
    queue: list[tuple[Names, str]] = [((), os.path.realpath(root))]
    links: list[tuple[Names, str]] = []  # followed last, so a file's own place decides its class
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
                    name = unicodedata.normalize("NFC", labels.text(os.fsencode(entry.name)))
                    if entry.is_symlink():
                        links.append(((*names, name), os.path.realpath(entry.path)))
                    else:
                        queue.append(((*names, name), entry.path))
        elif os.path.splitext(names[-1])[1].lower() in SUFFIXES:
            found.append((names, real))
        else:
            others.append(str(root.joinpath(*names)))
    return sorted(found), sorted(others), outputs


def split_of(name: str) -> tuple[str, str]:
    """The name's word for a split, in three letters, and what else it says: (tra, seg) for seg_train."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    words = re.findall(r"[^\W\d_]+", re.sub(rf"({FILLER})(?![a-z])", "", spaced))
    splits = [word for word in words if re.fullmatch(SPLIT, word)]
    return "".join(splits)[:3], " ".join(word for word in words if word not in splits)


def splits_among(tops: set[str]) -> list[str]:
    """Names that differ only in a word for a split, as seg_train and seg_test do. A class may be `train`."""
    rests = {top: split_of(top)[1] for top in sorted(tops) if split_of(top)[0]}
    counts = Counter(rests.values())
    return [top for top, rest in rests.items() if counts[rest] > 1 or (len(tops) == 1 and not rest)]


class Folder:
    def __init__(self, path: Path, samples_first: bool) -> None:
        """A folder that holds both samples and other pictures reads as the others, unless `samples_first`."""
        self.path = path
        self.files, self.others, self.outputs = find_images(path)
        if (samples_first or not self.files) and (record := samples_record(path)):
            complete = record.get("complete")
            require(complete, f"{path} holds only part of its samples. Repeat its command to finish it")
            drawn = (path / "images").exists()
            require(drawn, f"{path} holds no pictures: it was sampled without a decoder")
            self.path /= "images"
            if self.files:
                say(f"reading the samples in {self.path}, not the {len(self.files)} picture(s) beside them")
            self.files, self.others, self.outputs = find_images(self.path)
        self.names = [names for names, _ in self.files]
        self.tops = {names[0] for names in self.names if len(names) > 1}
        self.own_name = labels.text(os.fsencode(self.path.resolve().name))
        self.is_samples = self.own_name == "images" and bool(samples_record(self.path.resolve().parent))

    def __len__(self) -> int:
        return len(self.files)

    def announce(self) -> None:
        if self.outputs:
            say(f"leaving out nanoRiT's own pictures in {', '.join(map(str, self.outputs))}")
        if self.others:
            say(f"{len(self.others)} file(s) in {self.path} have no image suffix, such as {self.others[0]}")

    def refuse_splits(self) -> None:
        splits = [] if self.is_samples else splits_among(self.tops)
        cause = f"{self.path} holds data splits ({', '.join(splits)}), not classes"
        require(
            not splits, f"{cause}. Pass one of those folders. If they are classes, add ,label={BY_FOLDER}"
        )

    def classify(self, asked: str | None) -> labels.Classes:
        if asked == BY_FOLDER or self.is_samples:
            return self.by_folder()
        edm = self.path / "dataset.json"
        if edm.is_file() and re.search(rb'"labels":\s*null', edm.read_bytes()):  # its folders only store
            return labels.one_class(self.own_name, len(self))
        candidates = self.possible_tables()
        try:
            if classes := self.by_table(candidates, asked):
                return classes
        except labels.Ambiguous:
            if len(self.tops) < 2 or asked:  # beside class folders, a table may hold captions or credits
                raise
        require(not asked, f"{self.path} has no table of labels in which to look for {asked}")
        self.refuse_wrapper()
        unused = [Path(file) for file in self.others if Path(file).name in tables.STANDARD]
        inside = [path for path in candidates if self.path in path.parents]
        unused += inside + [path for path in candidates if re.search("label|annot", path.name.lower())]
        if unused:
            names = ", ".join(map(str, list(dict.fromkeys(unused))[:3]))
            say(f"no labels were taken from {names}. They belong in {self.path}/metadata.csv, as `label`")
        return self.by_folder()

    def trunk(self) -> Names:
        """The folders that hold all of the images which do not lie at the top."""
        return tuple(os.path.commonprefix([names[:-1] for names in self.names if len(names) > 1]))

    def possible_tables(self) -> dict[Path, list[Names]]:
        """Each with the images' paths from its own folder. A flat folder's table may lie beside it."""
        trunk = self.trunk()
        places = {}
        for depth in range(len(trunk) + 1):
            places[self.path.joinpath(*trunk[:depth])] = [names[depth:] or names for names in self.names]
        if not self.tops:
            real = self.path.resolve()
            for height in (1, 2) if real.name == real.parent.name else (1,):  # archives make train/train
                places[real.parents[height - 1]] = [real.parts[-height:] + names for names in self.names]
        stems = {names[-1].rpartition(".")[0] for names in self.names}  # a caption for each image is no table
        own_split = split_of(trunk[0] if trunk else self.own_name)[0]
        found = {}
        for place, files in places.items():
            of_a_kind = (path for path in place.glob("[!.~]*.*") if path.suffix.lower() in tables.KINDS)
            for path in sorted(of_a_kind):
                other_split = own_split and split_of(path.stem)[0] not in ("", own_split)
                elsewhere = other_split and len(files[0]) > 1  # such as train.csv beside the folder test
                unrelated = elsewhere or path.stem in stems or "submission" in path.stem.lower()
                if not unrelated and path.is_file():
                    found[path] = files
        return found

    def by_table(self, candidates: dict[Path, list[Names]], asked: str | None) -> labels.Classes | None:
        """Only a standard table, with a usual column, overrides class folders unasked."""
        guess = len(self.tops) < 2
        if not guess and not asked:
            candidates = {path: files for path, files in candidates.items() if path.name in tables.STANDARD}
        table = tables.find(candidates, len(self))
        return table.classify(self.names, asked, guess) if table else None

    def refuse_wrapper(self) -> None:
        """As an unpacked archive has. It could also be one class that is sorted by date."""
        trunk = self.trunk()
        inner = sorted({names[len(trunk)] for names in self.names if len(names) > len(trunk) + 1})
        cause = f"{self.path} has one folder, which holds {len(inner)} ({', '.join(inner[:3])})"
        advice = (
            f"If those are the classes, pass {self.path.joinpath(*trunk)}. If not, add ,label={BY_FOLDER}"
        )
        require(not trunk or len(inner) < 2, f"{cause}. {advice}")

    def by_folder(self) -> labels.Classes:
        if self.tops and (loose := sum(len(names) == 1 for names in self.names)):
            place = f"beside the class folders of {self.path}"
            say(f"{loose} image(s) lie {place}: they form the class '{self.own_name}'")
        tops = [names[0] if len(names) > 1 else self.own_name for names in self.names]
        classes, indices = np.unique(tops, return_inverse=True)
        return labels.Classes(classes.tolist(), indices, named=bool(self.tops))

    def fingerprint(self) -> bytes:
        """Of each file's name, size and time."""
        entries = bytearray()
        for names, path in self.files:
            status = os.stat(path) if os.path.exists(path) else None  # a link may dangle
            entries += repr((names, status and (status.st_size, status.st_mtime_ns))).encode()
        return bytes(entries)

    def read(self, index: int) -> str:
        return self.files[index][1]
