"""Recognising our outputs, so that they are never read as photos and no other tool's are overwritten."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from support.errors import reading

RECORDS = {  # a file of ours: a key that it always has, and the pictures that lie beside it
    "cache.json": ("fingerprint", {"reconstructions.png", "fit"}),
    "run.json": ("context_start", {"loss.png", "copies.png", "previews", "wandb"}),
    "samples.json": ("complete", {"grid.png", "images"}),
    "geometry.json": ("twonn", {"figure1.png", "figure2.png", "figure3.png"}),
}


def is_ours(record: Path) -> bool:
    with suppress(OSError):
        return f'"{RECORDS[record.name][0]}":'.encode() in record.read_bytes()
    return False


def samples_record(folder: Path) -> dict[str, Any]:
    """The folder's samples.json. Empty if it has none of ours."""
    path = folder / "samples.json"
    if not is_ours(path):
        return {}
    with reading(path, "a record of samples"):
        return json.loads(path.read_text())


def own_pictures(folder: Path, entries: Iterable[str]) -> set[str]:
    """Those of a folder's entries that hold pictures which we drew."""
    names = set(entries)
    records = [name for name in RECORDS if name in names and is_ours(folder / name)]
    return {picture for record in records for picture in RECORDS[record][1] if picture in names}
