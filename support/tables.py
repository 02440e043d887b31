"""Labels that lie beside a folder's images: metadata.csv and the like, and EDM2's dataset.json."""

import csv
import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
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
KEY_WORDS = "id|file|im|name|photo"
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
    delimiter = max(",;\t", key=first.count) if re.search("[,;\t]", first) else " "
    rows = csv.reader(io.StringIO(content, newline=""), delimiter=delimiter, skipinitialspace=True)
    return [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]


class Lookup:
    """Finds the image that a cell names: by its path, its name or its stem, if that fits only one."""

    def __init__(self, files: list[Names]) -> None:
        self.places: dict[str, int | None] = {}
        for index, names in enumerate(files):
            endings = {"/".join(names[start:]) for start in range(len(names))}
            for key in {*endings, names[-1].rpartition(".")[0]}:
                self.places[key] = None if key in self.places else index
        self.places |= {"/".join(names): index for index, names in enumerate(files)}

    def __call__(self, cell: object) -> int | None:
        key = str(cell).replace("\\", "/")
        while key not in self.places and "/" in key:
            key = key.partition("/")[2]
        return self.places.get(key)


@dataclass
class Table:
    path: Path
    columns: list[str]  # but for the one that names the files
    rows: list[tuple[int | None, dict[str, Any]]]  # an image's index, and the other cells

    @staticmethod
    def read(path: Path, lookup: Lookup) -> "Table":
        """The key is the column that names the most images."""
        rows = read_rows(path) or [[""]]
        hits = [
            len({lookup(row[place]) for row in rows if row[place:]} - {None}) for place in range(len(rows[0]))
        ]
        key = hits.index(max(hits))
        headed = lookup(rows[0][key]) is None and not re.search(r"\.\w{3,4}$", str(rows[0][key]))
        header = list(map(str, rows.pop(0))) if headed else [str(place + 1) for place in range(len(rows[0]))]
        if len(header) == 2 and not headed:
            header[1 - key] = "label"
        counts = rows and str(rows[-1][key]).isdecimal() and not re.search(KEY_WORDS, header[key].lower())
        if counts:  # such as a column of steps beside 0.png, 1.png and so on
            rows = []
        records = [dict(zip(header, row, strict=False)) for row in rows]
        keyed = [(lookup(record.pop(header[key], "")), record) for record in records]
        return Table(path, [name for name in header if name not in (header[key], "")], keyed)

    def images(self) -> set[int]:
        return {index for index, _ in self.rows if index is not None}

    def classify(self, files: list[Names], asked: str | None) -> labels.Classes:
        where = str(self.path)
        column = labels.choose_column(
            where, self.columns, asked, lambda name: [r.get(name) for _, r in self.rows]
        )
        values: dict[int, Any] = {}
        for index, record in self.rows:
            if index is not None and record.get(column) not in (None, ""):
                same = values.setdefault(index, record[column]) == record[column]
                require(same, f"{where} gives {'/'.join(files[index])} two labels")
        lacking = ["/".join(names) for index, names in enumerate(files) if index not in values]
        cause = f"{where} has no label for {len(lacking)} image(s), such as {', '.join(lacking[:3])}"
        require(not lacking, f"{cause}. Label them, or move them away. {labels.NO_LABELS}")
        if unmatched := Counter(index for index, _ in self.rows)[None]:
            say(f"{unmatched} row(s) of {where} name no image that is there")
        return labels.from_values(where, [values[index] for index in range(len(files))])


def find(candidates: Iterable[Path], files: list[Names]) -> Table | None:
    """The file that describes these images. One that looks as if it should, but does not, is refused."""
    stems = {names[-1].rpartition(".")[0] for names in files}  # a caption beside each image is no table
    lookup = None
    tables = []
    suspects = []
    for path in candidates:
        standard = path.name in STANDARD
        small = path.suffix.lower() in READABLE and path.stat().st_size < LARGEST + 1000 * len(files)
        if path.stem in stems:
            continue
        if standard or small:
            lookup = lookup or Lookup(files)
            with reading(path, "a table of labels") if standard else suppress(Exception):
                table = Table.read(path, lookup)
                if not table.columns:  # a mere list of files, or EDM2's set without labels
                    continue
                if standard and table.images():
                    return table
                if 2 * len(table.images()) >= len(files):
                    tables.append(table)
        if standard or re.search("label|^metadata", path.stem.lower()):
            suspects.append(path)
    found = " and ".join(str(table.path) for table in tables)
    require(len(tables) < 2, f"{found} all describe the images. Keep one as metadata.csv in their folder")
    if suspects and not tables:
        advice = "Save it in their folder as metadata.csv, with the columns file_name and label"
        raise labels.Ambiguous(f"cannot match {suspects[0]} to the images. {advice}. {labels.NO_LABELS}")
    return tables[0] if tables else None
