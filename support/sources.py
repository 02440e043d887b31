"""Folders of image files and .npz arrays, each with its labels. Labels are stated, never guessed.

A source numbers its images. `read` gives one, `column` a value for each, and `classify` the classes of some.
"""

import csv
import io
import json
import math
import os
import re
import unicodedata
import zipfile
from collections import Counter, defaultdict
from contextlib import suppress
from functools import cache, cached_property
from itertools import compress
from pathlib import Path
from typing import IO, Any

import chardet
import numpy as np

from support.classes import USUAL, Classes, choose_column, from_values, loosely, one_class, text
from support.errors import UserError, reading, require
from support.files import own_pictures, samples_record

SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
SUFFIXES |= {".ppm", ".pgm", ".heic", ".heif"}
CLUTTER = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found"}  # and every name that starts with a dot
EDM = "dataset.json"
STANDARD = ("metadata.csv", "metadata.jsonl", EDM)
SPLIT = r"train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval|pred"
FILLER = "dataset|set|data|images|imgs?"
# With other code pages to choose from, half of short western tables are misread.
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
SEPARATORS = "\t;,|"  # in a line that has several, the first of these
NAME_A_TABLE = "To take labels from a table, add ,table=PATH,file=COLUMN,label=COLUMN to the path"
FAULT = r"#(N/A|NV|[A-Z/0]+[!?])$"  # what a spreadsheet's failed formula leaves
LAYOUT = "an array named images: C-ordered uint8, (n, height, width) or (n, height, width, 3)"
IMAGE_ARRAYS = ("images", "arr_0")
NAME_ARRAYS = ("classes", "class_names", "label_names")
Names = tuple[str, ...]  # the parts of a path


def find_images(root: Path) -> tuple[list[tuple[Names, str]], list[Path], list[Path]]:
    """(names from the root down, path) of each image, once, in an order that no file system affects.

    Also the other files, and the folders in which our own pictures were left out.
    """
    found = []
    seen = set()
    others = []
    outputs = []
    queue: list[tuple[Names, str, bool]] = [((), os.path.realpath(root), True)]  # and whether it is a folder
    links: list[tuple[Names, str, bool]] = []  # followed last, so a file's own place decides its class
    while queue or links:
        names, real, is_folder = (queue or links).pop()
        if real in seen:
            continue
        seen.add(real)
        if is_folder:
            entries = sorted(os.scandir(real), key=lambda entry: entry.name, reverse=True)
            if ours := own_pictures(Path(real), (entry.name for entry in entries)):
                outputs.append(root.joinpath(*names))
            for entry in entries:
                if not entry.name.startswith(".") and entry.name not in CLUTTER and entry.name not in ours:
                    inner = *names, file_name(entry.name)
                    if entry.is_symlink():
                        links.append((inner, os.path.realpath(entry), os.path.isdir(entry)))
                    else:  # the listing itself tells a folder from a file, with no stat
                        queue.append((inner, entry.path, entry.is_dir()))
        elif os.path.splitext(names[-1])[1].lower() in SUFFIXES:
            found.append((names, real))
        else:
            others.append(root.joinpath(*names))
    return sorted(found), sorted(others), outputs


def file_name(name: str) -> str:
    return unicodedata.normalize("NFC", os.fsencode(name).decode(errors="backslashreplace"))


def splits_among(tops: set[str]) -> list[str]:
    """Names that differ only in a word for a split, as seg_train and seg_test do. A class may be `train`."""
    rests = {}
    for top in sorted(tops):
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", top).lower()
        words = re.findall(r"[^\W\d_]+", re.sub(rf"({FILLER})(?![a-z])", "", spaced))
        if (rest := tuple(word for word in words if not re.fullmatch(SPLIT, word))) != tuple(words):
            rests[top] = rest
    counts = Counter(rests.values())
    return [top for top, rest in rests.items() if counts[rest] > 1 or (len(tops) == 1 and not rest)]


def json_rows(content: str, by_line: bool) -> list[list[Any]]:
    lines = filter(str.strip, io.StringIO(content, newline=None))
    records = list(map(json.loads, lines)) if by_line else json.loads(content)
    if isinstance(records, dict):  # EDM2's, whose labels may be null, or else another tool's
        pairs = records.get("labels", {})
        return [["file_name", "label"], *(pairs or [])] if isinstance(pairs, list | None) else [[]]
    header = list(dict.fromkeys(key for record in records for key in record))
    return [header, *([record.get(key) for key in header] for record in records)]


def csv_rows(content: str, heading: str, spaced: bool) -> list[list[str]]:
    """From the header on, which is the first line that has this heading. With none, the header is empty."""
    separators = SEPARATORS + " " * spaced
    lines = [line.rstrip(" \r\n") + "\n" for line in io.StringIO(content, newline="")]
    filled = [line for line in lines if re.search(rf"\w\W*[{separators}]\W*\w", line)] or lines
    headers = (x for x in filled if heading in map(loosely, re.split(f'["{separators}]', x)))
    header = next(headers, filled[0]) if heading else None
    sniffer = csv.Sniffer()
    sniffer.preferred = list(separators)
    separator = sniffer.sniff(header or filled[-1], separators).delimiter
    body = lines[lines.index(header) :] if header else ["\n", *lines]
    return list(csv.reader(body, delimiter=separator, skipinitialspace=True))


def bare(names: Names) -> Names:
    """As a cell may give it: without the suffix, or the leading zeros that a spreadsheet drops."""
    *folders, stem = map(text, names)
    stem = re.sub(r"\.[A-Za-z]{3,4}$", "", stem)
    return *folders, stem.lstrip("0") if stem.isdecimal() else stem


def match(cells: list[str], files: list[Names], above: Names) -> list[list[int]]:
    """The images that each cell fits: by their path in the folder, or else by an end of their whole path."""

    @cache
    def by_end(length: int) -> dict[Names, list[int]]:
        ends = defaultdict(list)
        for index, names in enumerate(files):
            end = (above + names)[-length:]
            for key in {end, bare(end)}:
                ends[key].append(index)
        return ends

    def fitting(cell: str) -> list[int]:
        end = tuple(part for part in re.split(r"[/\\]", cell) if part.strip(".")) or ("",)
        if end not in exact and above[-1] in end[:-1]:  # on another machine, the folder lay elsewhere
            end = end[end.index(above[-1]) :]
        return exact.get(end) or by_end(len(end)).get(end) or by_end(len(end)).get(bare(end), [])

    exact = {names: [index] for index, names in enumerate(files)}
    return [fitting(cell) if cell else [] for cell in cells]


class Table:
    def __init__(self, path: Path, options: dict[str, str], files: list[Names], above: Names) -> None:
        """`files` are the images' paths from their folder down, and `above` is that folder's own."""
        self.path = path
        self.files = files
        self.above = above
        self.key = options.get("file", "file_name")
        suffix = path.suffix.lower()
        with reading(path, "a table"):
            data = path.read_bytes()
            self.encoding = chardet.detect(data, max_bytes=2**40, include_encodings=ENCODINGS)["encoding"]
            if not data or not self.encoding:
                raise UserError(f"{path} holds no text. Save the table as CSV")
            content = data.decode(self.encoding, errors="backslashreplace")
            named = [
                loosely(name) for name in (self.key, options.get("label", "label")) if not name.isdecimal()
            ]
            if suffix in (".json", ".jsonl", ".ndjson"):
                header, *rows = json_rows(content, by_line=suffix != ".json")
            else:
                header, *rows = csv_rows(content, next(iter(named), ""), suffix == ".txt" or not named)
            self.rows = [row for row in rows if any(map(text, row))]
            if not header and self.rows and "split" in map(loosely, self.rows[0]):
                header = self.rows.pop(0)
            self.header = list(map(text, header))
        self.ignore = f"To ignore the table, add ,label=folders{',split=all' if self.has('split') else ''}"

    def has(self, name: str) -> bool:
        return loosely(name) in map(loosely, self.header)

    def cells(self, name: str, option: str) -> list[Any]:
        places = [place for place, heading in enumerate(self.header) if loosely(heading) == loosely(name)]
        if not places and name.isdecimal() and int(name):
            places = [int(name) - 1]
        cause = f"{self.path} needs one column '{name}'. It has {', '.join(filter(None, self.header[:50]))}"
        advice = f"Add {option} to the path, with numbers from 1 if there is no header. {self.ignore}"
        require(len(places) == 1, f"{cause}. {advice}")
        return [row[places[0]] if row[places[0] :] else None for row in self.rows]

    @cached_property
    def matched(self) -> tuple[list[str], list[list[int]]]:
        """Each row's cell that names an image, and the images that it fits."""
        cells = list(map(text, self.cells(self.key, ",file=COLUMN,label=COLUMN")))
        return cells, match(cells, self.files, self.above)

    def column(self, name: str) -> list[Any]:
        """Each image's value, which is empty if it has none."""
        cells, found = self.matched
        given = self.cells(name, ",label=COLUMN")
        shown = f"it has '{''.join(cells[-1:])}', and a file is '{'/'.join(self.files[-1])}'"
        require(
            any(found), f"{self.path} names no image: {shown}. Correct it, or add ,file=COLUMN. {self.ignore}"
        )
        width = len(self.header) or min(
            (len(row) for row in compress(self.rows, found) if row[1:]), default=1
        )
        values: dict[int, Any] = {}
        for row, cell, fitting, value in zip(self.rows, cells, found, given, strict=True):
            if len(fitting) > 1:
                both = " or ".join("/".join(self.files[index]) for index in fitting[:2])
                raise UserError(f"'{cell}' in {self.path} could be {both}. Write the whole path there")
            if fitting and any(map(text, row[width:])):
                advice = "Put cells that hold the separator in quotes. With no header, number the columns"
                raise UserError(f"{self.path} has over {width} cells for {cell}. {advice}")
            if fitting and text(value) and text(values.setdefault(fitting[0], value)) != text(value):
                raise UserError(f"{self.path} gives {cell} two values of '{name}'. Keep one of its rows")
        return [values.get(index, "") for index in range(len(self.files))]

    def classify(self, name: str, rows: np.ndarray) -> Classes:
        values = self.column(name)
        strays = [cell for cell, fitting in zip(*self.matched, strict=True) if not fitting]
        if lacking := ["/".join(self.files[row]) for row in rows if values[row] == ""]:
            cause = f"{self.path} has no label for {len(lacking)} image(s), such as '{lacking[0]}'"
            stray = f", and its '{strays[0]}' names no file" if strays else ""
            raise UserError(f"{cause}{stray}. Label them, or move them away. {self.ignore}")
        found = from_values(str(self.path), name, [values[row] for row in rows])
        spellings = Counter(label.casefold() for label in found.names if len(label) > 1)  # but A is not a
        odd = [label for label in found.names if spellings[label.casefold()] > 1 or re.match(FAULT, label)]
        cause = "differ only in case, or are a spreadsheet's errors"
        require(not odd, f"{self.path} has labels that {cause}: {', '.join(odd[:8])}. Correct them")
        if strays:
            found.origin += f". {len(strays)} row(s) name no image that is there"
        if self.encoding == "Windows-1252" and not "".join(found.names).isascii():
            found.origin += ". It was read as western text: if the names look wrong, save it as UTF-8"
        return found


class Folder:
    def __init__(self, path: Path, samples_first: bool) -> None:
        """A folder that holds both samples and other pictures reads as the others, unless `samples_first`."""
        self.path = path
        self.notes: list[str] = []
        self.table: Table | None = None
        self.files, self.others, outputs = find_images(path)
        if (samples_first or not self.files) and (record := samples_record(path)):
            complete = record.get("complete")
            require(complete, f"{path} holds only part of its samples. Repeat its command to finish it")
            require((path / "images").exists(), f"{path} holds no pictures: it was sampled without a decoder")
            self.path /= "images"
            if self.files:
                self.notes.append(f"reading {self.path}, not the {len(self.files)} picture(s) beside it")
            self.files, self.others, outputs = find_images(self.path)
        if outputs:
            self.notes.append(f"leaving out nanoRiT's own pictures in {', '.join(map(str, outputs))}")
        self.names = [names for names, _ in self.files]
        self.above = tuple(map(file_name, self.path.resolve().parts))
        self.is_samples = self.above[-1] == "images" and bool(samples_record(self.path.resolve().parent))

    def __len__(self) -> int:
        return len(self.files)

    def open_table(self, options: dict[str, str]) -> None:
        """The one that was named, or else one that a published convention names."""
        paths = [path for path in self.others if path.parent == self.path and path.name.lower() in STANDARD]
        if "table" in options:
            paths = [Path(os.path.expanduser(options["table"]))]
        tables = [Table(path, options, self.names, self.above) for path in paths]
        tables = [table for table in tables if table.path != self.path / EDM or table.has(table.key)]
        names = " and ".join(table.path.name for table in tables)
        require(len(tables) < 2, f"{self.path} has {names}. Choose one: add ,table=PATH to the path")
        if tables:
            self.table = tables[0]
        elif "file" in options or options.get("label", "none") not in ("none", "folders"):
            raise UserError(f"{self.path} has no metadata.csv in which to find that column. {NAME_A_TABLE}")

    def refuse_splits(self) -> None:
        splits = splits_among({names[0] for names in self.names if len(names) > 1})
        cause = f"{self.path} holds data splits ({', '.join(splits)}), not classes"
        table = f", with ,table={self.table.path}" if self.table else ""
        advice = f"Pass one of those folders{table}. If they are classes, add ,label=folders"
        require(not splits or self.is_samples or self.column("split"), f"{cause}. {advice}")

    def column(self, name: str) -> list[Any] | None:
        return self.table.column(name) if self.table and self.table.has(name) else None

    def classify(self, options: dict[str, str], rows: np.ndarray) -> Classes:
        asked = options.get("label")
        files = [self.names[row] for row in rows]
        tops = sorted({names[0] for names in files if len(names) > 1})
        table = None if asked == "folders" else self.table
        # Beside class folders, a metadata.csv may hold only captions or credits.
        captions = table and table.has("file_name") and not table.has("label") and len(tops) > 1
        unlabelled = table and table.path.name == EDM and not table.rows  # whose subfolders only store
        if table and not unlabelled and (not captions or options.keys() - {"split"}):
            return table.classify(asked or "label", rows)
        if not tops or unlabelled:
            return one_class(self.above[-1], len(rows), NAME_A_TABLE)
        if not asked and not self.is_samples:
            self.refuse_wrapper([names for names in files if len(names) > 1])
        if loose := [names[0] for names in files if len(names) == 1]:
            cause = f"{len(loose)} image(s) beside the class folders of {self.path}: {', '.join(loose[:5])}"
            advice = "Move them, or add ,label=folders to leave them out, or ,label=none for one class"
            require(asked or few(len(loose), len(rows)), f"there are {cause}. {advice}")
            self.notes.append(f"leaving out {cause}")
        place = {top: index for index, top in enumerate(tops)}
        labels = [place[names[0]] if len(names) > 1 else -1 for names in files]
        advice = f". {NAME_A_TABLE}" if len(tops) == 1 else ""
        if table:
            advice = (
                f". {table.path} has {', '.join(table.header[:12])}: to take them from one, add ,label=COLUMN"
            )
        return Classes(tops, np.array(labels), f"The labels are the subfolders' names{advice}")

    def refuse_wrapper(self, nested: list[Names]) -> None:
        """As an unpacked archive has. It could also be one class that is sorted by date."""
        trunk = Path(os.path.commonpath([os.path.join(*names[:-1]) for names in nested])).parts
        inner = sorted({names[len(trunk)] for names in nested if len(names) > len(trunk) + 1})
        cause = f"{self.path} has one folder, which holds {len(inner)} ({', '.join(inner[:3])})"
        advice = f"If those are the classes, pass {self.path.joinpath(*trunk)}. If not, add ,label=folders"
        require(not trunk or len(inner) < 2, f"{cause}. {advice}")

    def fingerprint(self) -> bytes:
        """Of each file's name, size and time."""
        entries = bytearray()
        for names, path in self.files:
            status = None
            with suppress(OSError):  # a link may dangle
                status = os.stat(path)
            entries += repr((names, status and (status.st_size, status.st_mtime_ns))).encode()
        return bytes(entries)

    def read(self, index: int) -> str:
        return self.files[index][1]


def few(lost: int, count: int) -> bool:
    """Can a set do without this many of its images, and still be the same set?"""
    return lost <= min(max(count / 10, 5), count / 2)


class Arrays:
    """Read a row at a time, where np.load would hold the whole array in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.notes: list[str] = []
        with reading(path, "an .npz of images"), zipfile.ZipFile(path) as archive:
            self.members = [(member.filename, member.file_size, member.CRC) for member in archive.infolist()]
            keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
            self.shapes = {key: npy_header(archive.open(f"{key}.npy"))[0] for key in keys}
            found = [key for key in IMAGE_ARRAYS if key in keys]
            require(found, f"{path} holds {', '.join(keys[:8]) or 'no array'}, but needs {LAYOUT}")
            self.stream = archive.open(f"{found[0]}.npy")
            shape, fortran, dtype = npy_header(self.stream)
        pictures = len(shape) > 2 and min(shape[1:3]) > 4 and shape[3:] in [(), (1,), (3,), (4,)]
        require(pictures and dtype == np.uint8 and not fortran, f"{path} needs {LAYOUT}, not {dtype} {shape}")
        del self.shapes[found[0]]
        self.count = shape[0]
        self.shape = shape[1:3] if shape[3:] == (1,) else shape[1:]
        self.start = self.stream.tell()

    def __len__(self) -> int:
        return self.count

    def array(self, name: str) -> list[Any]:
        with reading(self.path, "an .npz of images"), np.load(self.path) as arrays:
            return arrays[name].ravel().tolist()

    def column(self, name: str) -> list[Any] | None:
        keys = [
            key for key in self.shapes if key.lower() == name and math.prod(self.shapes[key]) == len(self)
        ]
        return self.array(keys[0]) if keys else None

    def classify(self, options: dict[str, str], rows: np.ndarray) -> Classes:
        where = str(self.path)
        others = {key: shape for key, shape in self.shapes.items() if key not in NAME_ARRAYS}
        columns = [key for key, shape in others.items() if self.count in shape[:2] or key in USUAL]
        column = choose_column(where, columns, options.get("label"))
        if column is None:
            return one_class(self.path.stem, len(rows), f"{where} has no array of labels")
        values = self.array(column)
        require(len(values) == self.count, f"{where} has {self.count} images but {len(values)} labels")
        names = next((self.array(key) for key in NAME_ARRAYS if key in self.shapes), None)
        return from_values(where, column, [values[row] for row in rows], names)

    def fingerprint(self) -> bytes:
        return repr(self.members).encode()

    def read(self, index: int) -> np.ndarray:
        with reading(self.path, "an .npz of images"):
            self.stream.seek(self.start + index * math.prod(self.shape))  # quick only when going forward
            return np.frombuffer(self.stream.read(math.prod(self.shape)), np.uint8).reshape(self.shape)


def npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    np.lib.format.read_magic(stream)
    return np.lib.format.read_array_header_1_0(stream)
