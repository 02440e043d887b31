"""Labels that lie beside a folder's images: metadata.csv and the like, and EDM2's dataset.json."""

import csv
import io
import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support import labels
from support.cli import say
from support.errors import reading, require

STANDARD = ("metadata.csv", "metadata.jsonl", "dataset.json")
READABLE = (".csv", ".tsv", ".txt", ".jsonl")
KINDS = (*READABLE, ".json", ".xlsx", ".xls", ".ods", ".mat", ".npy", ".parquet")
LARGEST = 10**7  # bytes, and 1,000 more for each image. A larger file of another name is not about them
IGNORE = "To ignore it, add ,label=folders to the path"
Names = tuple[str, ...]  # an image's path from the folder down


def decode(data: bytes) -> str:
    """Spreadsheets write UTF-8 with a mark, UTF-16, or a Windows code page."""
    if data[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="backslashreplace")


def read_rows(path: Path) -> list[list[Any]]:
    """With the header first, if the file has one."""
    content = unicodedata.normalize("NFC", decode(path.read_bytes()))
    if path.name == "dataset.json":
        document = json.loads(content)
        pairs = document.get("labels") if isinstance(document, dict) else None
        return pairs if isinstance(pairs, list) else []
    if path.suffix.lower() == ".jsonl":
        records = [json.loads(line) for line in content.split("\n") if line.strip()]
        header = list(dict.fromkeys(key for record in records for key in record))
        return [header, *([record.get(key) for key in header] for record in records)]
    content = re.sub(r"\Asep=.\s+", "", content)  # Excel's hint
    first = content.lstrip().partition("\n")[0]
    if not re.search("[,;\t]", first):  # a name, a space, and a label that may have more
        return [line.strip().split(maxsplit=1) for line in content.split("\n") if line.strip()]
    delimiter = max(",;\t", key=first.count)
    rows = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]


class Lookup:
    """Finds the image that a cell names: by its path, its name or its stem, if that fits only one."""

    def __init__(self, files: list[Names]) -> None:
        """Paths are from the table's own folder."""
        self.whole = {"/".join(names): index for index, names in enumerate(files)}
        self.partial: dict[str, int | None] = {}
        for index, names in enumerate(files):
            stem = names[-1].rpartition(".")[0]
            keys = {"/".join(names[start:]) for start in range(len(names))}
            for key in {*keys, stem, stem.lstrip("0") or "0"}:  # a spreadsheet drops leading zeros
                self.partial[key] = None if key in self.partial else index

    def __call__(self, cell: object) -> int | None:
        key = str(cell).replace("\\", "/").removeprefix("./")
        found = self.whole.get(key, self.partial.get(key))
        while found is None and "/" in key:  # a path from further up, or from another machine
            key = key.partition("/")[2]
            found = self.whole.get(key)
        return found


def key_column(rows: list[list[Any]], lookup: Lookup) -> int | None:
    """The one that names the images. A number may just count rows, so it needs a heading such as id."""

    def strength(place: int) -> tuple[int, int]:
        cells = [str(row[place]) for row in rows if row[place:] and lookup(row[place]) is not None]
        if not re.search("id|file|im|name|photo", str(rows[0][place]).lower()):
            cells = [cell for cell in cells if not cell.isdecimal()]
        return len({cell for cell in cells if "." in cell}), len(set(cells))

    strengths = list(map(strength, range(len(rows[0]))))
    return strengths.index(max(strengths)) if any(max(strengths)) else None


@dataclass
class Table:
    path: Path
    header: list[str]
    key: int
    rows: list[list[Any]]
    images: list[int | None]  # each row's

    @staticmethod
    def read(path: Path, files: list[Names]) -> "Table | None":
        """None unless it names some of the images, and says something about them."""
        rows = read_rows(path)
        if not rows or len(rows[0]) < 2:
            return None
        lookup = Lookup(files)
        key = key_column(rows, lookup)
        if key is None:
            return None
        if lookup(rows[0][key]) is None and not re.search(r"\.\w{3,4}$", str(rows[0][key])):
            header = list(map(str, rows.pop(0)))
        else:
            header = ["label"] * 2 if len(rows[0]) == 2 else [str(place + 1) for place in range(len(rows[0]))]
        header[key] = ""
        rows = [row + [""] * (len(header) - len(row)) for row in rows]
        return Table(path, header, key, rows, [lookup(row[key]) for row in rows])

    def column(self, name: str) -> list[Any]:
        return [row[self.header.index(name)] for row in self.rows]

    def classify(self, files: list[Names], asked: str | None, guess: bool) -> labels.Classes:
        where = str(self.path)
        name = labels.choose_column(
            where, list(filter(None, self.header)), asked, self.column if guess else None
        )
        for row in self.rows:
            cause = f"{where} has more cells than headings for {row[self.key]}"
            require(not any(row[len(self.header) :]), f"{cause}. Put labels that hold a comma in quotes")
        values: dict[int, Any] = {}
        for index, value in zip(self.images, self.column(name), strict=True):
            if index is not None and value not in (None, ""):
                require(
                    values.setdefault(index, value) == value,
                    f"{where} gives {'/'.join(files[index])} two labels",
                )
        lacking = ["/".join(names) for index, names in enumerate(files) if index not in values]
        cause = f"{where} has no label for {len(lacking)} image(s), such as {', '.join(lacking[:3])}"
        require(not lacking, f"{cause}. Label them, or move them away. {IGNORE}")
        if None in self.images:
            say(f"{self.images.count(None)} row(s) of {where} name no image that is there")
        return labels.from_values(where, [values[index] for index in range(len(files))])


def find(candidates: dict[Path, list[Names]], count: int) -> Table | None:
    """The file that describes the images, whose paths come with each candidate as seen from its folder."""
    found: list[Table] = []
    for path, files in candidates.items():
        if path.name in STANDARD:
            with reading(path, "a table of labels"):
                if table := Table.read(path, files):
                    return table
        elif path.suffix.lower() in READABLE and path.stat().st_size < LARGEST + 1000 * count:
            with suppress(csv.Error, ValueError, TypeError, AttributeError, OSError):  # it may be anything
                found += filter(None, [Table.read(path, files)])
    advice = f"Save one table in their folder as metadata.csv, with the columns file_name and label. {IGNORE}"
    if 2 * len({index for table in found for index in table.images} - {None}) >= count:
        largest = [table for table in found if 2 * len(set(table.images) - {None}) >= count]
        names = " and ".join(str(table.path) for table in found[:3])
        require(len(largest) == 1, f"{names} each describe some of the images. {advice}")
        return largest[0]
    for path in candidates:
        if re.fullmatch(r"\w*(labels?|metadata)", path.stem.lower()) and path.suffix != ".txt":
            raise labels.Ambiguous(f"cannot match {path} to the images. {advice}")
    return None
