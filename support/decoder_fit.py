"""What a decoder's fit reads and saves: features beside their pixels, and its state in the cache's fit/."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from support.batches import spread
from support.cache import Cache
from support.checkpoint import pack, unpack
from support.cli import say
from support.errors import UserError, require
from support.files import read_metadata, read_tensors, write_tensors
from support.images import Images

POOL_BYTES = 2**27  # of pixels in memory at once
LEAST_ROUND = 400  # steps through all lots, or a GPU would spend its time reading a few of them again
FIT_STATE = "fit/state.safetensors"  # in the cache
BEST = "best."  # starts the names of those weights in the saved state


class Pairs:
    """A large folder is dealt into lots, and one lot is in memory at a time."""

    def __init__(self, cache: Cache, source: Path | None, batch: int) -> None:
        """`source` is where the cache's images are, if they have moved."""
        self.cache = cache
        try:
            self.images = Images.of_cache(cache.info, source)
        except UserError as error:
            raise UserError(f"{error}. Say where the cache's images are with --images") from error
        self.batch = batch
        capacity = max(POOL_BYTES // (3 * cache.size**2), 4)
        self.lots = math.ceil(len(self.images) / capacity)
        one_pass = math.ceil(len(self.images) / self.lots / batch)
        self.steps_a_lot = max(one_pass, LEAST_ROUND // self.lots)
        self.load(0)
        self.require_most()
        held_out = spread(len(self.rows), min(len(self.rows) // 20 + 1, 256))
        self.held_rows = self.rows[held_out]
        self.held_pixels = self.pixels[held_out]

    def require_most(self) -> None:
        """Each lot is a fair sample of the folder, so the first tells how many of the images still match."""
        distinct = len(np.unique(self.cache.hashes))
        found = min(len(self.rows) * self.lots, distinct)
        amount = f"{'about ' if self.lots > 1 else ''}{found} of the cache's {distinct} images"
        advice = "Pass the ones that were encoded as --images, or encode these"
        require(found >= 0.8 * distinct, f"{self.images.path} holds only {amount}. {advice}")
        if found < distinct and self.lots == 1:
            say(f"fitting on the {amount} that {self.images.path} still holds")

    def load(self, lot: int) -> None:
        self.lot = lot
        _, pixels = self.images.read(range(lot, len(self.images), self.lots), self.cache.size)
        self.rows, self.pixels = self.cache.find(pixels)
        found = f"found {len(self.rows)} in {self.images.path}"
        require(len(self.rows) >= 2, f"a fit needs at least 2 of the cache's images, and {found}")

    def draw(self, step: int) -> tuple[Tensor, Tensor]:
        """Raw features, and targets in [0, 1], (B, 3, size, size)."""
        lot = step // self.steps_a_lot % self.lots
        if lot != self.lot:
            self.load(lot)
        rng = np.random.default_rng(step)
        chosen = rng.choice(np.flatnonzero(~np.isin(self.rows, self.held_rows)), self.batch)
        mirrored = bool(rng.integers(self.cache.views))
        target = self.pixels[chosen.tolist()].permute(0, 3, 1, 2) / 255
        return self.cache.read(self.rows[chosen], mirrored).float(), target.flip(3) if mirrored else target

    def held_out(self, most: int = 256) -> tuple[Tensor, Tensor]:
        """Raw features, and 8-bit pixels."""
        chosen = spread(len(self.held_rows), most)
        return self.cache.read(self.held_rows[chosen]), self.held_pixels[chosen]


class Unfinished:
    """The last saved step, and the decoder's best weights so far."""

    def __init__(self, cache: Path, settings: str) -> None:
        """`step` is where the fit goes on from: 0, unless one was saved."""
        self.path = cache / FIT_STATE
        self.settings = settings
        saved: Any = read_metadata(self.path) if self.path.exists() else {"settings": settings, "step": 0}
        self.step = saved["step"]
        self.best_step, self.best_error = saved.get("best", (0, math.inf))
        self.best_weights = read_tensors(self.path, BEST)[0] if self.best_step else {}
        cause = f"there is an unfinished fit with {saved['settings']}, at step {self.step}"
        advice = f"Pass those flags to resume it, or delete {self.path} to discard it"
        require(saved["settings"] == settings, f"{cause}. {advice}")

    def preview(self, step: int) -> Path:
        return self.path.with_name(f"{step:07}.png")

    def begin(self, nets: nn.Module, optimizers: list[Optimizer]) -> None:
        """Load what was saved, or else clear an earlier fit's previews."""
        if self.step == 0:
            for stale in self.path.parent.glob("[0-9]" * 7 + ".png"):
                stale.unlink()
            return
        unpack(self.path, {"nets": nets}, optimizers, prefix="")

    def keep_if_best(self, decoder: nn.Module, step: int, error: float) -> None:
        if error < self.best_error:
            self.best_step = step
            self.best_error = error
            self.best_weights = {
                key: value.to("cpu", copy=True) for key, value in decoder.state_dict().items()
            }

    def save(self, nets: nn.Module, optimizers: list[Optimizer], step: int) -> None:
        tensors = pack({"nets": nets}, optimizers, prefix="")
        tensors |= {BEST + key: value for key, value in self.best_weights.items()}
        record = {"settings": self.settings, "step": step, "best": (self.best_step, self.best_error)}
        write_tensors(self.path, tensors, record)
