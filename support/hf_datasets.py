"""Data sets that the `datasets` library loads: from the Hub, or from parquet or WebDataset files."""

import glob
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from support.classes import NO_LABELS, Classes, choose_column, from_values, one_class, plain
from support.devices import RANK
from support.errors import UserError, require
from support.files import write_json

HUB = "hf:"
BUILDERS = {".parquet": "parquet", ".tar": "webdataset"}
UNPACK = "If it is an ordinary archive, unpack it first"
BOOKKEEPING = ("__key__", "__url__")  # WebDataset's


class Shards:
    """The library copies the rows, still compressed, into its own cache, and maps them from there."""

    def __init__(self, path: Path, options: dict[str, str], files: list[str]) -> None:
        """`files` are the shards at `path`, if it is local."""
        self.path = path
        self.notes: list[str] = []
        if files:
            with open(files[0], "rb") as file:
                pointer = file.read(24) == b"version https://git-lfs."
            require(not pointer, f"{files[0]} is only a Git LFS pointer. Fetch the data with `git lfs pull`")
        # Parquet files beside tars only describe them.
        tars = [file for file in files if file.lower().endswith(".tar")]
        self.advice = f". {UNPACK}" if tars else ""
        require(find_spec("datasets"), f"reading {path} needs `pip install datasets`{self.advice}")
        import datasets

        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # local files need no network
        with self.explained():
            rows, self.identity = self.load(options, tars or files) if files else self.from_hub(options)
        self.picture_column = self.choose_pictures(rows.features, options.get("image"))
        self.pictures = rows.data.column(self.picture_column)
        self.others = rows.remove_columns(self.picture_column).flatten()

    def load(self, options: dict[str, str], files: list[str]) -> tuple[Any, str]:
        """The rows, and what identifies them."""
        import datasets

        source = self.choose_split(options, files)
        outline = datasets.load_dataset(**source, streaming=True).features  # before a long copy
        if outline and "__key__" in outline:
            column = self.choose_pictures(outline, options.get("image"))
            labelled = "label" in options or set(outline) - {column, *BOOKKEEPING}
            cause = f"{self.path} holds no labels such as WebDataset's .cls"
            require(labelled, f"{cause}{self.advice}. {NO_LABELS}")
            source["features"] = datasets.Features(settled(outline))
        rows = datasets.load_dataset(**source, verification_mode="no_checks")  # which count every split
        return rows, rows._fingerprint

    def from_hub(self, options: dict[str, str]) -> tuple[Any, str]:
        """Offline, the library cannot find its own copy of a single split. So we note where that lies."""
        import datasets

        name = quote(f"{self.path},{options.get('config', '')},{options.get('split', 'all')}", safe="")
        note = Path(datasets.config.HF_DATASETS_CACHE, "nanorit", f"{name}.json")
        try:
            rows, identity = self.load(options, [])
        except (OSError, ValueError):
            if not note.exists():
                raise
            files, identity, self.split, self.several = json.loads(note.read_text())
            self.notes.append(f"reading the cached copy of {self.path}, since the Hub does not give it")
            parts = [datasets.Dataset.from_file(os.path.normpath(note.parent / file)) for file in files]
            return datasets.concatenate_datasets(parts), identity
        files = [os.path.relpath(file["filename"], note.parent) for file in rows.cache_files]
        if RANK == 0:
            write_json(note, [files, identity, self.split, self.several])
        return rows, identity

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except (UserError, MemoryError):
            raise
        except Exception as error:  # the library raises its own errors, Arrow's and the Hub's
            cause = " ".join(str(error.__cause__ or error).split())[:300]
            advice = ". Add ,config=NAME to the path" if "Config name" in cause else self.advice
            raise UserError(f"cannot load {self.path} as a data set ({cause}){advice}") from error

    def choose_split(self, options: dict[str, str], files: list[str]) -> dict[str, Any]:
        """The arguments that load one split, and fetch or copy no other."""
        import datasets

        source = {"path": str(self.path).removeprefix(HUB), "name": options.get("config")}
        place = {}
        if (self.path / "README.md").exists():  # a copy of a repository, whose card may name its parts
            source["path"] = str(self.path.absolute())
        elif files:
            source["path"] = BUILDERS[Path(files[0]).suffix.lower()]
            place["data_dir" if self.path.is_dir() else "data_files"] = glob.escape(str(self.path.absolute()))
        builder = datasets.load_dataset_builder(**source, **place)
        splits = builder.config.data_files or builder.info.splits  # offline, a cached set lists no files
        split = str(next(iter(splits))) if len(splits) == 1 else options.get("split")
        advice = "Add ,split=NAME to the path"
        require(split in splits, f"{self.path} has the splits {', '.join(map(str, splits))}. {advice}")
        self.several = len(splits) > 1
        if not builder.config.data_files:
            self.split = split
            return source | {"split": split}
        chosen = [file for file in splits[split] if not files or Path(file).suffix == Path(files[0]).suffix]
        # The library calls any files "train". That counts only if it was chosen, or is in their name.
        stated = split == options.get("split") or str(split) in "/".join(Path(chosen[0]).parts[-2:])
        self.split = split if stated else None
        if len(chosen) < len(files):
            self.notes.append(f"reading the split {split}: {len(chosen)} of the {len(files)} shards")
        if files and files[0].endswith(".parquet"):
            require_same_classes(chosen)
        return source | {"data_files": {split: list(map(glob.escape, chosen))}, "split": split}

    def choose_pictures(self, features: Any, asked: str | None) -> str:
        import datasets

        def is_file(kind: Any) -> bool:
            return getattr(kind, "dtype", "").endswith("binary") or (
                isinstance(kind, dict) and "bytes" in kind
            )

        typed = [name for name, kind in features.items() if isinstance(kind, datasets.Image)]
        found = typed or [name for name, kind in features.items() if is_file(kind)]
        require(found, f"{self.path} has no column of images among {', '.join(list(features)[:12])}")
        chosen = asked or (found[0] if len(found) == 1 else "image")
        advice = "Add ,image=NAME to the path"
        require(chosen in found, f"{self.path} has images in {', '.join(found)}. {advice}")
        return chosen

    def __len__(self) -> int:
        return len(self.pictures)

    def values(self, column: str) -> list[Any]:
        return self.others.data.column(column).to_pylist()

    def column(self, name: str) -> list[Any] | None:
        column = next((column for column in self.others.features if plain(column) == name), None)
        if column is None:
            return None
        values = self.values(column)
        if names := getattr(self.others.features[column], "names", None):
            values = list(map(dict(enumerate(names)).get, values))
        if self.several and len(set(values)) > 1:  # the option has chosen among the files
            self.notes.append(f"taking every row of {self.split}, whatever its column {column} says")
        return None if self.several else values

    def classify(self, options: dict[str, str], rows: np.ndarray) -> Classes:
        where = str(self.path)
        features = {name: kind for name, kind in self.others.features.items() if name not in BOOKKEEPING}
        typed = {name: kind.names for name, kind in features.items() if hasattr(kind, "names")}  # ClassLabel
        column = choose_column(where, list(features), options.get("label"), list(typed))
        if column is None:
            name = Path(where.removeprefix(HUB)).absolute().stem
            return one_class(name, len(rows), f"{where} has no column of labels")
        values = self.values(column)
        return from_values(where, column, [values[row] for row in rows], typed.get(column))

    def fingerprint(self) -> bytes:
        return f"{self.identity} {self.picture_column}".encode()

    def read(self, index: int) -> bytes | str:
        cell = self.pictures[index].as_py()
        return (cell["bytes"] or cell["path"] if isinstance(cell, dict) else cell) or b""


def require_same_classes(files: list[str]) -> None:
    """The library would give every shard's labels the first one's names."""
    from datasets import Features
    from pyarrow.parquet import read_schema

    def names(file: str) -> list[Any]:
        return [
            kind.names
            for kind in Features.from_arrow_schema(read_schema(file)).values()
            if hasattr(kind, "names")
        ]

    first = names(files[0])
    for file in files:
        require(
            names(file) == first, f"{file} numbers its classes unlike {files[0]}. Save them with one list"
        )


def settled(features: dict[str, Any]) -> dict[str, Any]:
    """A tar's types come from its first rows. A field that is empty there would fail in a later one."""
    kept = {}
    for name, kind in features.items():
        kind = settled(kind) if isinstance(kind, dict) else kind
        if kind and "'null'" not in repr(kind):
            kept[name] = kind
    return kept
