"""GeoRK2: the midpoint rule at one network pass a step. A reconstruction; docs/geork2.md gives the reasons.

Only a step's midpoint runs the blocks. Its first stage forecasts h, what the blocks add to the tokens. The
paper steers that forecast by a low-rank metric: the directions in which that picture's activations vary most.
We measure no gain from it, so it is off by default. These are the paper's parts:

python sample.py --solver geork2 --geork2 project 1 correction 0.1 damping 0.85 rollback 1.5
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from model import RiT
from support.errors import require

METRIC_LAYERS = (6 / 28, 12 / 28, 18 / 28, 24 / 28)  # the paper's four, as shares of the depth
METRIC_EPS = 1e-6
COLD_ITERATIONS = 6
WARM_ITERATIONS = 2
ROLLBACK_WINDOW = 4


@dataclass(frozen=True)
class Settings:
    rank: int = 64  # r
    project: float = 0  # the share of the change outside the subspace that is dropped; the paper has 1
    correction: float = 0  # lambda; the paper has 0.1
    damping: float = 0.6  # rho; 1 is off, and 0 reuses the last features unchanged. The paper has 0.85
    average: float = 0.9  # beta; 0 is off
    refresh: int = 5  # real passes between updates of the subspace
    rollback: float = 0  # alpha; the paper has 1.5
    warmup: int = 1  # steps whose two stages are both real
    interval: int = 1  # N; after the warm-up, every N-th midpoint is real

    @staticmethod
    def parse(options: dict[str, float]) -> "Settings":
        types: dict[str, Any] = {field.name: field.type for field in fields(Settings)}
        for key, value in options.items():
            require(key in types, f"unknown GeoRK2 setting '{key}'. Choose from {', '.join(types)}")
            low = 1 if key in ("rank", "refresh", "interval") else 0
            high = {"project": 1, "damping": 1, "average": 0.999}.get(key, 10**6)
            kind = "a whole number" if types[key] is int else "a number"
            valid = low <= value <= high and types[key](value) == value
            require(valid, f"GeoRK2's {key} must be {kind} from {low} to {high}, not {value}")
        return Settings(**{key: types[key](value) for key, value in options.items()})

    def grid(self, steps: int | None, schedule: str | None) -> tuple[int, str]:
        """The steps and the schedule, unless they were asked for. The default makes 12 real passes."""
        steps = steps or 1 + 10 * self.interval
        enough = steps > 6 * self.interval  # with under 8 real passes, the forecasts overshoot on our grid
        return steps, schedule or ("logsnr_offset" if enough else "time_shift")


def metric_layers(depth: int) -> set[int]:
    return {math.ceil(share * depth - 1e-9) - 1 for share in METRIC_LAYERS}


def covariance(activations: Sequence[Tensor]) -> Tensor:
    """Eq. 2 and 3: each layer's token covariance, summed. (B, T, D) each to (B, D, D)."""
    tokens = torch.cat([h - h.mean(dim=1, keepdim=True) for h in activations], dim=1)
    return tokens.mT @ (tokens / activations[0].shape[1])


def orthonormal(columns: Tensor) -> Tensor:
    """QR by Cholesky's method, which a GPU does for all pictures at once. It needs twice the digits."""
    exact = columns.double()
    gram = exact.mT @ exact
    gram.diagonal(dim1=1, dim2=2).mul_(1 + 1e-13)  # stays positive definite even if columns coincide
    upper = torch.linalg.cholesky_ex(gram, upper=True).L
    return torch.linalg.solve_triangular(upper, exact, upper=True, left=False).to(columns.dtype)


def top_eigenpairs(metric: Tensor, basis: Tensor, iterations: int) -> tuple[Tensor, Tensor]:
    """Subspace iteration from `basis`, (B, D, r): O(D^2 r), where a dense solve is O(D^3). Values rise."""
    home = metric.device
    if home.type == "mps":  # which has neither float64 nor eigh
        metric = metric.cpu()
        basis = basis.cpu()
    for _ in range(iterations):
        basis = orthonormal(metric @ basis + METRIC_EPS * basis)
    values, rotation = torch.linalg.eigh(basis.mT @ metric @ basis)
    return (values.clamp_min(0) + METRIC_EPS).to(home), (basis @ rotation).to(home)


def low_rank_inverse(h: Tensor, values: Tensor, basis: Tensor) -> Tensor:
    """Eq. 8: the inverse metric within the subspace, and zero outside it."""
    return (h @ basis / values[:, None]) @ basis.mT


class History:
    """What one guidance branch remembers. Every tensor has a row for each picture, and rows never mix."""

    t: float  # of the last real pass
    h: Tensor  # what the blocks added then, (B, 1+N, D)
    slope: Tensor  # dh/dt between the last two real passes
    direction: Tensor  # that slope, projected
    correction: Tensor | float = 0.0
    spiked: Tensor  # (B,)

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.count = 0
        self.accelerations: deque[Tensor] = deque(maxlen=ROLLBACK_WINDOW)

    def forecast(self, t: float) -> Tensor:
        if self.count == 1:
            return self.h
        # Rollback: where the features have just turned sharply, hold them instead of extrapolating.
        trust = self.settings.damping * ~self.spiked[:, None, None]
        return self.h + trust * ((t - self.t) * self.direction - self.correction)

    def observe(self, t: float, h: Tensor, activations: Sequence[Tensor]) -> None:
        """Learn from a real pass."""
        s = self.settings
        if s.project or s.correction:
            self.update_metric(activations)
        if self.count:
            slope = (h - self.h) / (t - self.t)
            if self.count > 1:  # only now has a forecast had a slope, to miss or to turn away from
                if s.correction:  # times the smallest kept eigenvalue, so the gain is at most lambda
                    gain = s.correction * self.values[:, :1, None]
                    miss = self.forecast(t) - h
                    self.correction = gain * low_rank_inverse(miss, self.values, self.basis)
                self.spiked = self.is_spike((slope - self.slope) * (t - self.t))
            self.direction = self.steer(slope) if s.project else slope
            self.slope = slope
        else:
            self.spiked = h.new_zeros(len(h), dtype=torch.bool)
        self.t = t
        self.h = h
        self.count = self.count + 1

    def steer(self, slope: Tensor) -> Tensor:
        """Eq. 6's projection, in part or in full."""
        return torch.lerp(slope, slope @ self.basis @ self.basis.mT, self.settings.project)

    def update_metric(self, activations: Sequence[Tensor]) -> None:
        s = self.settings
        fresh = covariance(activations)
        if self.count == 0:
            B, _, D = fresh.shape
            spanned = len(activations) * (activations[0].shape[1] - 1)  # by the centred tokens
            rank = min(s.rank, D, spanned)
            start = torch.randn(D, rank, generator=torch.Generator().manual_seed(0))
            self.metric = fresh
            self.basis = start.to(fresh).expand(B, -1, -1)
        else:  # debiased as in Adam, or the pure noise of t = 0 would outweigh the next ten passes
            self.metric.lerp_(fresh, (1 - s.average) / (1 - s.average ** (self.count + 1)))
        if self.count and (self.count - 1) % s.refresh == 0:  # no forecast needs it before the second pass
            iterations = COLD_ITERATIONS if self.count == 1 else WARM_ITERATIONS
            self.values, self.basis = top_eigenpairs(self.metric, self.basis, iterations)

    def is_spike(self, acceleration: Tensor) -> Tensor:
        variance = acceleration.var(dim=(1, 2))
        spiked = torch.zeros_like(self.spiked)
        if self.settings.rollback and len(self.accelerations) == ROLLBACK_WINDOW:
            usual = torch.stack(list(self.accelerations)).quantile(0.5, dim=0)
            spiked = variance > self.settings.rollback * usual
        self.accelerations.append(variance)
        return spiked


class Forecaster:
    """Stands in for `RiT.layers`. The rest of `forward` always runs; the blocks only when `real` is set."""

    def __init__(self, model: RiT, batch: int, settings: Settings) -> None:
        self.blocks = model.layers
        self.depth = model.shape.depth
        self.batch = batch
        self.layers = metric_layers(self.depth)
        self.branches = [History(settings), History(settings)]  # with the class, and without
        self.t = 0.0
        self.real = True
        self.passes = 0

    def __call__(self, tokens: Tensor, condition: Tensor, y: Tensor) -> list[Tensor]:
        """Only the last block's output is forecast. The others are NaN, so no fork uses them unawares."""
        branches = self.branches[: len(tokens) // self.batch]
        # A branch that has no history yet, because guidance has just begun, runs for real.
        known = [] if self.real else [branch for branch in branches if branch.count]
        parts = tokens.split(self.batch)
        outputs = [h + branch.forecast(self.t) for branch, h in zip(known, parts, strict=False)]
        if rest := branches[len(known) :]:
            rows = slice(len(known) * self.batch, None)
            outputs.append(self.run_blocks(tokens[rows], condition[rows], y[rows], rest))
        unknown = tokens.new_full((), math.nan).expand_as(tokens)
        return [unknown] * (self.depth - 1) + [torch.cat(outputs)]

    def run_blocks(self, tokens: Tensor, condition: Tensor, y: Tensor, branches: list[History]) -> Tensor:
        activations = []
        for index, output in enumerate(self.blocks(tokens, condition, y)):
            if index in self.layers:
                activations.append(output)
        with torch.autocast(tokens.device.type, enabled=False):  # the geometry needs float32
            for index, branch in enumerate(branches):
                rows = slice(index * self.batch, (index + 1) * self.batch)
                branch.observe(self.t, output[rows] - tokens[rows], [h[rows] for h in activations])
        self.passes += len(branches)
        return output


def solve(
    model: RiT,
    velocity: Callable[[Tensor, float], Tensor],
    z: Tensor,
    times: Sequence[float],
    options: dict[str, float],
) -> tuple[Tensor, int]:
    """The final state and the real passes for each picture. `velocity` calls the model."""
    settings = Settings.parse(options)
    net = Forecaster(model, len(z), settings)

    def stage(z: Tensor, t: float, real: bool) -> Tensor:
        net.t = t
        net.real = real
        vars(model)["layers"] = net
        try:
            return velocity(z, t)
        finally:
            del vars(model)["layers"]

    for step, (t, t_next) in enumerate(pairwise(times)):
        half = (t_next - t) / 2
        warming = step < settings.warmup
        due = (len(times) - 2 - step) % settings.interval == 0  # counted from the end: the last step is real
        # An O(dt) error in the first stage costs O(dt^3) in the step, so a forecast there keeps the order.
        z_middle = z + half * stage(z, t, real=warming)
        z = z + 2 * half * stage(z_middle, t + half, real=warming or due)
    cause = "GeoRK2 needs a `forward` that takes only the last output of `layers`, once a call"
    require(net.passes and z.isfinite().all(), f"no finite samples: {cause}. Try --solver adams")
    return z, net.passes
