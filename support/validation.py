"""Losses with fixed images, times and noise: on held-out images to watch, and on a few to guard each save."""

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


@dataclass
class FixedLoss:
    state: State
    batches: Batches
    schedule: str
    cls_weight: float
    bf16: bool

    @torch.no_grad()
    def __call__(self, net: flow.Net, rows: np.ndarray, draws: int) -> float:
        state = self.state
        cache = self.batches.cache
        cls_weight = self.cls_weight if state.spec.shape.cls else 0
        rows = np.resize(rows, draws)
        u = (torch.from_numpy(np.random.default_rng(0).permutation(draws)) + 0.5) / draws
        summed = 0.0
        for part in torch.arange(draws).split(self.batches.micro_batch):
            chosen = rows[part.numpy()]
            x = state.stats.standardize(cache.read(chosen).to(state.device))
            y = torch.from_numpy(cache.labels[chosen]).to(state.device)
            t = flow.training_times(u[part], state.spec.shift, self.schedule).to(state.device)
            noise = noise_like(x, part.tolist())
            with autocast(state.device, self.bf16), torch.compiler.set_stance("force_eager"):
                loss = flow.flow_loss(net, x, y, t, noise, cls_weight, state.spec.prediction)
            summed += loss.item() * len(part)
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
