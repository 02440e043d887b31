"""Class names: finding a class from what the user typed, and making a name safe as a folder."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache

import numpy as np
from timm.data import ImageNetInfo

from support.errors import UserError, require


@cache
def imagenet() -> dict[str, str]:
    return ImageNetInfo().label_descriptions(as_dict=True)  # type: ignore[return-value]


def synonyms(name: str) -> list[str]:
    """An ImageNet folder name such as n01443537 has English names; any other name is itself."""
    is_synset = re.fullmatch(r"n\d{8}", name) and name in imagenet()
    return imagenet()[name].split(", ") if is_synset else [name]


def loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold())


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
