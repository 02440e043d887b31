"""Losses with fixed images, times and noise: on held-out images to watch, and on a few to guard each save."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

import flow
from support.batches import Batches, noise_like
from support.devices import autocast
from support.errors import require
from support.images import spread
from support.parallel import WORLD, total
from support.state import State

GUARD_DRAWS = 16
CLS_WEIGHT = 0.2


def papers_loss(
    net: flow.Net, x: Tensor, y: Tensor, t: Tensor, noise: Tensor, cls_weight: float, prediction: str
) -> Tensor:
    """Written out again, so that no edit of flow.py changes the measure."""
    z = torch.lerp(noise, x, t[:, None, None])
    left = (1 - t[:, None, None]).clamp_min(0.05)
    velocity = net(z, t, y) if prediction == "v" else (net(z, t, y) - z) / left
    error = (velocity - (x - z) / left).square().mean(dim=(0, 2))  # (1+N,)
    return error[1:].mean() + cls_weight * error[0]


@dataclass
class FixedLoss:
    state: State
    batches: Batches
    trained_cls_weight: float
    bf16: bool

    @torch.no_grad()
    def __call__(self, net: flow.Net, rows: np.ndarray, draws: int, as_trained: bool = False) -> float:
        """The paper's loss, unless `as_trained`. The times are the paper's either way."""
        state = self.state
        cache = self.batches.cache
        formula = flow.flow_loss if as_trained else papers_loss
        cls_weight = (self.trained_cls_weight if as_trained else CLS_WEIGHT) * state.spec.shape.cls
        rows = np.resize(rows[spread(len(rows), draws)], draws)
        u = (torch.from_numpy(np.random.default_rng(0).permutation(draws)) + 0.5) / draws
        times = torch.sigmoid(-torch.special.ndtri(u) - math.log(state.spec.shift)).clamp(1e-3, 1 - 1e-3)
        summed = 0.0
        for part in torch.arange(draws).split(self.batches.micro_batch):
            chosen = rows[part.numpy()]
            x = state.stats.standardize(cache.read(chosen).to(state.device))
            y = torch.from_numpy(cache.labels[chosen]).to(state.device)
            t = times[part].to(state.device)
            noise = noise_like(x, part.tolist())
            with autocast(state.device, self.bf16), torch.compiler.set_stance("force_eager"):
                loss = formula(net, x, y, t, noise, cls_weight, state.spec.prediction)
            summed += loss.item() * len(part)
        return summed / draws


class Guard:
    """Keeps ruined weights from replacing good ones, even while their loss is finite.

    The training loss would not do: it is noisy, and has not seen the last update.
    """

    def __init__(self, loss: FixedLoss) -> None:
        self.loss = loss
        self.nets = [loss.state.model, loss.state.averages["ema"]]
        # An untrained model outputs zeros, in whatever form a fork has given its output.
        with self.nets[1].register_forward_hook(lambda _, __, output: tree_map(torch.zeros_like, output)):
            self.untrained = self.measure(self.nets[1])
        self.best = [self.measure(net) for net in self.nets]

    def measure(self, net: flow.Net) -> float:
        """Averaged over the processes, so that all decide alike."""
        loss = self.loss(net, self.loss.batches.rows, GUARD_DRAWS, as_trained=True)
        return total(torch.tensor(loss)).item() / WORLD

    def check(self) -> None:
        """Ruined means a loss that has risen by half, and is also nearer to no training than to its best."""
        now = [self.measure(net) for net in self.nets]
        for loss, best in zip(now, self.best, strict=True):
            cause = f"the loss blew up from {best:.3g} to {loss:.3g} by step {self.loss.state.step}"
            advice = "Nothing of it was saved. Run again with a lower --lr"
            require(loss <= max(1.5 * best, (best + self.untrained) / 2), f"{cause}. {advice}")
        self.best = list(map(min, now, self.best))
