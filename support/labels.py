"""From a column of values to classes, for every kind of image source. What is ambiguous is refused."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from timm.data import ImageNetInfo

from support.cli import say
from support.errors import UserError, require

USUAL = ("labels", "label", "arr_1", "cls", "class", "class_name", "category", "y", "targets", "target")
NO_LABELS = "For one class, add ,label=none to the path"


class Ambiguous(UserError):
    """No column clearly holds the classes."""


@dataclass
class Classes:
    names: list[str]
    labels: np.ndarray  # each image's index into the names
    named: bool  # whether someone gave them these names


def one_class(name: str, count: int) -> Classes:
    return Classes([name], np.zeros(count, int), named=False)


def choose_column(
    where: str, columns: list[str], asked: str | None, values: Callable[[str], Any] | None
) -> str:
    """The one asked for, else one with a usual name, else the only one if its `values` repeat."""
    listed = ", ".join(columns[:12]) or "no other"
    require(not asked or asked in columns, f"{where} has no column {asked}. It has {listed}")
    usual = [name for name in USUAL if name != "y" or "x" not in map(plain, columns)]  # or it is a position
    chosen = asked or next((column for name in usual for column in columns if plain(column) == name), None)
    if not chosen and values and len(columns) == 1:
        only = np.asarray(values(columns[0]), str)
        chosen = columns[0] if 2 * len(np.unique(only)) <= len(only) else None
    if not chosen:
        advice = f"Add ,label=NAME to the path to choose one. {NO_LABELS}"
        raise Ambiguous(f"cannot tell which column of {where} holds the classes. It has {listed}. {advice}")
    if chosen not in ("labels", "arr_1"):  # which nanoRiT writes itself
        say(f"taking the classes from '{chosen}' in {where}")
    return chosen


def plain(column: str) -> str:
    """WebDataset's json.label is a label too."""
    return column.rpartition(".")[2].lower()


def text(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def from_values(where: str, values: Sequence[Any] | np.ndarray) -> Classes:
    """Sorted by name, or by value if all are numbers."""
    for row, value in enumerate(values):
        single = np.isscalar(value) and text(value) != "" and value == value  # which NaN is not
        require(single, f"image {row} of {where} has {value!r:.40} in place of one label. {NO_LABELS}")
    distinct, labels = np.unique(values, return_inverse=True)
    names = list(map(text, distinct))
    numbered = distinct.dtype.kind in "iufb" or all(name.isdecimal() for name in names)
    order = np.argsort(distinct.astype(float), kind="stable") if numbered else np.arange(len(names))
    return Classes([names[index] for index in order], np.argsort(order)[labels], named=not numbered)


def from_indices(where: str, indices: np.ndarray, names: Sequence[object]) -> Classes:
    """In the data set's own order. A class without images is left out."""
    names = as_synsets(list(map(text, names)))
    valid = indices.dtype.kind in "iu" and indices.min() >= 0 and indices.max() < len(names)
    distinct = len(set(names)) == len(names)
    require(valid and distinct, f"{where}: every label must index distinct classes. {NO_LABELS}")
    present, labels = np.unique(indices, return_inverse=True)
    return Classes([names[index] for index in present], labels, named=True)


def as_synsets(names: list[str]) -> list[str]:
    """The Hub's ImageNet spells its classes out. Its folders and the released model say n01440764."""
    if len(names) != 1000:
        return names
    imagenet = ImageNetInfo()
    spelt = zip(names, imagenet.label_descriptions(), strict=True)
    alike = sum(name.split(",")[0] == description.split(",")[0] for name, description in spelt)
    return imagenet.label_names() if alike >= 990 else names  # editions differ in a few, such as crane2
