"""Resuming a run: the flags that it supplies, and the ones that would contradict it."""

import os
from collections.abc import Iterable
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from model import RiT
from support import checkpoint, decoders
from support.batches import spare
from support.cache import Cache, load_stats
from support.checkpoint import STATE, Checkpoint
from support.cli import say
from support.errors import require
from support.files import is_vacant
from support.own_files import is_ours
from support.state import State

# The length and rate come from the run by another way, and whether to compile is the machine's business.
NOT_SUPPLIED = ("out", "steps", "epochs", "lr", "compile")


def recorded_flags(folder: Path) -> dict[str, Any]:
    """Those of the run in this folder, whether or not it has saved. Empty if there is none."""
    if is_vacant(folder):
        return {}
    require(is_ours(folder / "run.json"), f"{folder} holds other files. Choose another --out")
    flags = checkpoint.read_run(folder)[1]
    require(flags, f"{folder} holds only weights to sample from. Pass it as --init-from")
    return flags


def stored_flags(folder: Path) -> dict[str, Any]:
    """Those of the run that resumes here. Empty if training starts at step 0."""
    flags = recorded_flags(folder)
    return flags if (folder / STATE).exists() else {}


def with_recorded_flags(defaults: Any, folder: Path) -> Any:
    """A flag that the run never recorded keeps its default."""
    recorded = recorded_flags(folder)
    if not recorded:
        return defaults
    if not (folder / STATE).exists():
        say(f"{folder} never saved. It starts again, with its own flags in place of omitted ones")
    names = [field.name for field in fields(defaults) if field.name not in NOT_SUPPLIED]
    flags = {name: recorded[name] for name in names if name in recorded}
    flags["cache"] = checkpoint.find_cache(recorded) or Path(recorded["cache"])
    flags["stats"] = recorded["stats"] and Path(recorded["stats"])
    own = folder / decoders.FILE  # a copy of the one that it was given
    flags["decoder"] = own if recorded["decoder"] and own.exists() else None
    return replace(defaults, **flags)


def unsaved_plan(config: Any, fixed: Iterable[str], cache: Cache) -> dict[str, Any]:
    """The length and rate of an attempt that never saved, if this is the same run again."""
    recorded = recorded_flags(config.out)
    same = recorded.get("cache_id") == cache.info["id"]
    same &= all(recorded.get(key) == getattr(config, key) for key in fixed)
    return {"steps": recorded["steps"], "lr": recorded["lr"]} if same else {}


def reopen(config: Any, fixed: Iterable[str], cache: Cache) -> Checkpoint:
    """The run at `config.out` without its weights, if the cache and the `fixed` flags agree with it."""
    spec, stored = checkpoint.read_run(config.out)
    changes = []
    for key in fixed:
        given = getattr(config, key)
        before = stored.get(key, getattr(type(config), key))
        actual = spec.flags().get(key, before)  # such as the shift that its default stood for
        if key == "init_from" and given and before and os.path.abspath(given) == os.path.abspath(before):
            continue
        if given not in (before, actual):
            changes.append(f"{key} {actual}, not {given}")
    if (spec.encoder, spec.size) != (cache.encoder, cache.size):
        changes.append(f"a cache of {spec.encoder} at size {spec.size}, not {cache.encoder} at {cache.size}")
    elif not len(cache.rows_of(stored["cache_id"])):
        changes.append(f"a cache of other images than {cache.folder}")
    advice = "Match that, or choose another --out"
    require(not changes, f"{config.out} was trained with {'; '.join(changes)}. {advice}")
    return Checkpoint(RiT(spec.shape), spec, load_stats(config.out), config.out / decoders.FILE)


def data_of(stored: dict[str, Any], cache: Cache, held_out: int | None) -> dict[str, Any]:
    """Which images a run trains on. It keeps them, and its split, for life."""
    identity = stored.get("cache_id", cache.info["id"])
    if identity != cache.info["id"]:
        say(f"{cache.folder} has gained images, which this run leaves out. A new one can --init-from it")
    wanted = spare(len(cache)) if held_out is None else held_out
    least = stored.get("least_held_out", 0) if stored else wanted
    return {"cache_id": identity, "cache_folder": cache.folder.resolve(), "least_held_out": least}


def restore(state: State, folder: Path, steps: int, new_rate: bool) -> dict[str, Any]:
    """Load the saved step, and return its record. A length or rate that no step would follow is refused."""
    record = state.restore(folder / STATE)
    useful = state.step < steps or (state.step == steps and not new_rate)
    require(useful, f"{folder} is already at step {state.step}. Ask for more, or choose another --out")
    return record
