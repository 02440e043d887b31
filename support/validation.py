"""Losses with fixed images, times and noise: on held-out images to watch, and on a few to guard each save."""

import math
from dataclasses import dataclass

import numpy as np
import torch

import flow
from support.batches import Batches, noise_like
from support.devices import autocast
from support.errors import require
from support.images import spread
from support.parallel import WORLD, total
from support.state import State

GUARD_DRAWS = 16
CLS_WEIGHT = 0.2


@dataclass
class FixedLoss:
    """The paper's loss, written out again so that no flag, and no edit of flow.py, changes the measure."""

    state: State
    batches: Batches
    bf16: bool

    @torch.no_grad()
    def __call__(self, net: flow.Net, rows: np.ndarray, draws: int) -> float:
        state = self.state
        cache = self.batches.cache
        cls_weight = CLS_WEIGHT if state.spec.shape.cls else 0
        rows = np.resize(rows, draws)
        u = (torch.from_numpy(np.random.default_rng(0).permutation(draws)) + 0.5) / draws
        times = torch.sigmoid(-torch.special.ndtri(u) - math.log(state.spec.shift)).clamp(1e-3, 1 - 1e-3)
        summed = 0.0
        for part in torch.arange(draws).split(self.batches.micro_batch):
            chosen = rows[part.numpy()]
            x = state.stats.standardize(cache.read(chosen).to(state.device))
            y = torch.from_numpy(cache.labels[chosen]).to(state.device)
            t = times[part, None, None].to(state.device)
            z = torch.lerp(noise_like(x, part.tolist()), x, t)
            with autocast(state.device, self.bf16), torch.compiler.set_stance("force_eager"):
                output = net(z, t.flatten(), y)
            left = (1 - t).clamp_min(0.05)
            velocity = output if state.spec.prediction == "v" else (output - z) / left
            error = (velocity - (x - z) / left).square().mean(dim=(0, 2))  # (1+N,)
            summed += (error[1:].mean() + cls_weight * error[0]).item() * len(part)
        return summed / draws


class Guard:
    """Keeps ruined weights from replacing good ones, even while their loss is finite.

    The training loss would not do: it is noisy, and has not seen the last update.
    """

    def __init__(self, loss: FixedLoss) -> None:
        self.loss = loss
        self.rows = loss.batches.rows[spread(len(loss.batches.rows), GUARD_DRAWS)]
        self.nets = [loss.state.model, loss.state.averages["ema"]]
        self.untrained = self.measure(lambda z, t, y: torch.zeros_like(z))
        self.best = [self.measure(net) for net in self.nets]

    def measure(self, net: flow.Net) -> float:
        """Averaged over the processes, so that all decide alike."""
        return total(torch.tensor(self.loss(net, self.rows, GUARD_DRAWS))).item() / WORLD

    def check(self) -> None:
        """Ruined means a loss that has risen by half, and is also nearer to no training than to its best."""
        now = [self.measure(net) for net in self.nets]
        for loss, best in zip(now, self.best, strict=True):
            cause = f"the loss blew up from {best:.3g} to {loss:.3g} by step {self.loss.state.step}"
            advice = "Nothing of it was saved. Run again with a lower --lr"
            require(loss <= max(1.5 * best, (best + self.untrained) / 2), f"{cause}. {advice}")
        self.best = list(map(min, now, self.best))
