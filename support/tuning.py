"""Where a fine-tune starts: its source's weights, made to fit the cache's classes."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from model import RiT
from support import checkpoint, official
from support.cache import Cache
from support.checkpoint import Checkpoint, Spec, default_guidance
from support.errors import flag, require
from support.memory import Job

INHERITED = ("model", "prediction", "cls", "standardize", "label_std")  # flags that the source settles


def fine_tuned(name: str, config: Any, cache: Cache, job: Job) -> Checkpoint:
    """The source's averaged weights and its statistics, with a label table for the cache's classes."""
    if name == "rit-xl":  # refuse now what would be refused after the download
        check_source(checkpoint.official_spec(official.XL), config, cache)
        job.require_card(official.XL)
        job.require_disk(official.XL, official.missing_bytes())
    source = checkpoint.load_together(name, "ema", config.stats)
    old = source.spec
    check_source(old, config, cache)
    weights = source.model.state_dict()
    if not Path(name).is_dir():  # an official file's tensors are mapped from the disk
        weights = {key: value.clone() for key, value in weights.items()}
    weights["labels"] = relabel(weights["labels"], old.classes, cache.classes)
    shape = replace(old.shape, classes=len(cache.classes))
    spec = replace(old, shape=shape, classes=cache.classes, guidance=default_guidance(cache.classes))
    spec.shift = config.shift or old.shift
    return Checkpoint(RiT.from_weights(shape, weights), spec, source.stats, source.decoder)


def check_source(old: Spec, config: Any, cache: Cache) -> None:
    mismatch = f"{old.encoder} at size {old.size}, but the cache has {cache.encoder} at {cache.size}"
    require((old.encoder, old.size) == (cache.encoder, cache.size), f"{config.init_from} models {mismatch}")
    for key in INHERITED:
        allowed = getattr(type(config), key), old.flags().get(key)  # left out, or the source's own
        require(getattr(config, key) in allowed, f"{flag(key)} comes from --init-from. Leave it out")


def relabel(table: Tensor, old: list[str], new: list[str]) -> Tensor:
    """A known class keeps its row. A new one starts near "no class", as far off as trained rows are."""
    no_class = table[-1]
    distance = (table[:-1] - no_class).std()
    known = dict(zip(old, table[:-1], strict=True))
    rows = [known.get(name, no_class + distance * torch.randn_like(no_class)) for name in new]
    return torch.stack([*rows, no_class])


def freeze_matrices(model: RiT) -> None:
    """DiffFit's way to fine-tune (Xie et al., 2023), without its extra scale factors."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.ndim == 1 or name == "labels")
