"""Class names: from a column of labels, from what the user typed, and made safe as a folder."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from support.errors import UserError, require

USUAL = ("labels", "label", "arr_1", "cls", "class", "class_name", "category", "y", "targets", "target")
NO_LABELS = "For one class, add ,label=none to the path"


@dataclass
class Classes:
    names: list[str]
    labels: np.ndarray  # each image's index into the names, or -1 to leave it out
    origin: str  # for the user: where they came from
    stated: bool = True


def one_class(name: str, count: int, why: str) -> Classes:
    return Classes([name], np.zeros(count, int), f"With no labels, there is one class. {why}", stated=False)


def plain(column: str) -> str:
    """WebDataset's json.label is a label too."""
    return column.rpartition(".")[2].lower()


def choose_column(where: str, columns: list[str], asked: str | None, typed: Sequence[str] = ()) -> str | None:
    """The one asked for, else one of a usual name, else the only `typed` one. None if there is none."""
    columns = [column for column in columns if plain(column) != "split"]
    by_name = {plain(column): column for column in columns}
    usual = [by_name[name] for name in USUAL if name in by_name and (name != "y" or "x" not in by_name)]
    typed = [column for column in typed if column in columns]
    chosen = asked or next(iter(usual), typed[0] if len(typed) == 1 else None)
    cause = f"{where} has no column '{asked or 'label'}'. It has {', '.join(columns[:50]) or 'no other'}"
    require(
        chosen in columns or not (columns or asked), f"{cause}. Add ,label=COLUMN to the path. {NO_LABELS}"
    )
    return chosen


def text(value: object) -> str:
    """A cell as it reads on the screen: any spacing is one space, and 1.0 is 1."""
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    spaced = " ".join(unicodedata.normalize("NFC", "" if value is None else str(value)).split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", spaced)


def from_values(where: str, column: str, values: list[Any], names: list[Any] | None = None) -> Classes:
    """Sorted by name, or by value if all are numbers. With `names`, the values index those."""
    for row, value in enumerate(values):
        if not np.isscalar(value) or value != value or value == "":  # NaN differs from itself
            raise UserError(f"image {row} of {where} has {value!r:.40} in place of one label. {NO_LABELS}")
    origin = f"The labels are the column '{column}' of {where}"
    if names:
        names = as_synsets(list(map(text, names)))
        present, labels = np.unique(values, return_inverse=True)  # a class without images is left out
        valid = present.dtype.kind in "iu" and present[0] >= 0 and present[-1] < len(names)
        distinct = len(set(names)) == len(names)
        require(valid and distinct, f"{where}: every label must index distinct classes. {NO_LABELS}")
        return Classes([names[index] for index in present], labels, origin)
    spelt = {value: text(value) for value in set(values)}
    names = sorted(set(spelt.values()))
    if are_numbers(names):
        names.sort(key=float)
    if missing := [name for name in names if name.lower() in ("na", "n/a", "nan", "null")]:
        origin += f". These count as classes, not as missing labels: {', '.join(missing)}"
    place = {name: index for index, name in enumerate(names)}
    return Classes(names, np.array([place[spelt[value]] for value in values]), origin)


def are_numbers(names: Iterable[str]) -> bool:
    return all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in names)


def as_synsets(names: list[str]) -> list[str]:
    """The Hub's ImageNet spells its classes out. Its folders and the released model say n01440764."""
    if len(names) != 1000:
        return names
    spelt = zip(names, imagenet().values(), strict=True)
    alike = sum(name.split(",")[0] == description.split(",")[0] for name, description in spelt)
    return list(imagenet()) if alike >= 990 else names  # editions differ in a few, such as crane2


@cache
def imagenet() -> dict[str, str]:
    """Each synset, in label order, and its English names."""
    from timm.data import ImageNetInfo  # which takes seconds

    return ImageNetInfo().label_descriptions(as_dict=True)  # type: ignore[return-value]


def synonyms(name: str) -> list[str]:
    """An ImageNet folder name such as n01443537 has English names; any other name is itself."""
    is_synset = re.fullmatch(r"n\d{8}", name) and name in imagenet()
    return imagenet()[name].split(", ") if is_synset else [name]


def loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def find(query: str, classes: list[str]) -> int:
    """By exact name, then by number, then by any synonym, ignoring case and separators."""
    if query in classes:
        return classes.index(query)
    if query.isdecimal() and int(query) < len(classes):
        return int(query)
    names = [(loosely(word), y) for y, name in enumerate(classes) for word in synonyms(name)]
    matches = sorted({y for word, y in names if word == loosely(query)})
    options = " or ".join(f"{y} ({', '.join(synonyms(classes[y]))})" for y in matches)
    require(len(matches) < 2, f"class '{query}' is ambiguous. Use its number: {options}")
    if matches:
        return matches[0]
    close = difflib.get_close_matches(loosely(query), sorted(dict(names)), n=5, cutoff=0)
    advice = f"Closest names: {', '.join(close)}. Numbers: 0 to {len(classes) - 1}"
    raise UserError(f"unknown class '{query}'. {advice}")


def choose_labels(queries: Sequence[str], num: int | None, classes: list[str]) -> list[int]:
    """The classes in turn, so that any number of pictures is as balanced as it can be."""
    chosen = [find(query, classes) for query in queries] or list(range(len(classes)))
    enough = not queries or not num or num >= len(chosen)
    require(enough, f"--num is the total, and {num} cannot cover {len(chosen)} classes")
    if not queries and len(chosen) > (num or 16):
        return np.linspace(0, len(classes) - 1, num or 16).round().astype(int).tolist()
    return np.resize(chosen, num or 8 * len(chosen)).tolist()


def folder_names(classes: list[str]) -> list[str]:
    """One plain path component for each class, distinct even where the file system ignores case."""
    unsafe = r'[\x00-\x1f<>:"/\\|?*]|^[. ]|[. ]$'
    names = [re.sub(unsafe, "_", synonyms(name)[0][:60]) or "_" for name in classes]
    uses = Counter(name.casefold() for name in names)
    return [name if uses[name.casefold()] == 1 else f"{name} ({y})" for y, name in enumerate(names)]
