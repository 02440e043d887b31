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

# The length, rate and guidance come from the run by another way, and whether to compile is the machine's.
NOT_SUPPLIED = ("out", "steps", "epochs", "lr", "guidance", "compile", "cache", "decoder", "stats")


def stored_flags(folder: Path) -> dict[str, Any]:
    """Those of the run that would resume here. Empty if a new one would start."""
    ours = is_vacant(folder) or is_ours(folder / "run.json")
    require(ours, f"{folder} holds other files. Choose another --out")
    if not (folder / STATE).exists():
        return {}
    flags = checkpoint.read_run(folder)[1]
    require(flags, f"{folder} holds only weights to sample from. Pass it as --init-from")
    return flags


def with_stored_flags(defaults: Any, folder: Path) -> Any:
    """A flag that the run never recorded keeps its default."""
    stored = stored_flags(folder)
    if not stored:
        return defaults
    names = [field.name for field in fields(defaults) if field.name not in NOT_SUPPLIED]
    flags = {name: stored[name] for name in names if name in stored}
    flags["cache"] = checkpoint.find_cache(stored) or Path(stored["cache"])
    if stored["decoder"]:
        asked = Path(stored["decoder"])
        flags["decoder"] = asked if asked.exists() else folder / decoders.FILE
    return replace(defaults, **flags)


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
    elif len(spec.classes) != len(cache.classes) or not len(cache.rows_of(stored["cache_id"])):
        changes.append(f"a cache of other images than {cache.folder}")
    advice = "Leave that flag out, or choose another --out"
    require(not changes, f"{config.out} was trained with {'; '.join(changes)}. {advice}")
    return Checkpoint(RiT(spec.shape), spec, load_stats(config.out), config.out / decoders.FILE)


def data_of(stored: dict[str, Any], cache: Cache) -> dict[str, Any]:
    """Which images a run trains on. It keeps them, and its split, for life."""
    identity = stored.get("cache_id", cache.info["id"])
    if identity != cache.info["id"]:
        say(f"{cache.folder} has gained images, which this run leaves out. A new one can --init-from it")
    least = stored.get("least_held_out", 0) if stored else spare(len(cache))
    return {"cache_id": identity, "cache_folder": cache.folder.resolve(), "least_held_out": least}


def restore(state: State, folder: Path, steps: int, new_rate: bool) -> dict[str, Any]:
    """Load the saved step, and return its record. A length or rate that no step would follow is refused."""
    record = state.restore(folder / STATE)
    useful = state.step < steps or (state.step == steps and not new_rate)
    require(useful, f"{folder} is already at step {state.step}. Ask for more, or choose another --out")
    return record
