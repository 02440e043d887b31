"""The straight path from noise (t = 0) to data (t = 1), and the loss that learns it (Sections 3.1 to 3.3).

A state is one tensor, (B, 1+N, C): the [CLS] token, then N patch tokens.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Net = Callable[[Tensor, Tensor, Tensor], Tensor]  # (z, t, y) -> prediction, shaped like z
T_EPS = 0.05  # floor of 1 - t wherever we divide by it; it caps the loss weight at 400
T_EDGE = 1e-3  # shifted training times stay this far from 0 and 1
VARIANCE_EPS = 1e-5


@dataclass
class Stats:
    """Standardisation (Sec. 3.1): every element of x gets the noise's mean and variance. Both: (1+N, C)."""

    mean: Tensor
    var: Tensor

    def standardize(self, raw: Tensor) -> Tensor:
        return (raw - self.mean) / (self.var + VARIANCE_EPS).sqrt()

    def restore(self, x: Tensor) -> Tensor:
        return x * (self.var + VARIANCE_EPS).sqrt() + self.mean

    def neutral(self) -> "Stats":
        """Statistics that leave the features raw, for Table 3's ablation."""
        return Stats(torch.zeros_like(self.mean), torch.full_like(self.var, 1 - VARIANCE_EPS))

    def to(self, device: torch.device) -> "Stats":
        return Stats(self.mean.to(device), self.var.to(device))


def shift_for(patches: int, channels: int) -> float:
    """More dimensions need more noise to hide the same picture (Sec. 3.3). RiT-XL has 4.9."""
    return math.sqrt(patches * channels / 4096)


def time_shift(u: Tensor, shift: float) -> Tensor:
    """Bend [0, 1] towards noise: 1/2 goes to 1 / (1 + shift)."""
    return u / (u + shift * (1 - u))


def training_times(u: Tensor, shift: float, schedule: str = "shifted") -> Tensor:
    """Turn uniform draws into logit-normal times."""
    normal = torch.special.ndtri(u)
    if schedule == "logit_normal":  # Table 3's baseline: JiT's schedule for pixels, with median 0.31
        return torch.sigmoid(-0.8 + 0.8 * normal)
    return time_shift(torch.sigmoid(-normal), shift).clamp(T_EDGE, 1 - T_EDGE)


class Real(NamedTuple):
    x: Tensor  # standardised features, (B, 1+N, C)
    rows: np.ndarray  # in the cache, (B,)


def condition(labels: Tensor, real: Callable[[], Real]) -> Tensor:
    """What the network is told of each picture, y. Training, validation and sampling all take it from here.

    A fork may call `real()`. It gives the batch's own images or, in sampling, a training image of each label.
    """
    return labels


def without_condition(y: Tensor, dropped: Tensor, classes: int) -> Tensor:
    """Tell the network nothing of the `dropped` pictures, (B,). Guidance needs it to have learnt that too."""
    return y.masked_fill(dropped, classes)  # the number after the last class


def to_velocity(output: Tensor, z: Tensor, t: Tensor, prediction: str = "x") -> Tensor:
    """The velocity that takes z to the predicted clean features in the time that is left."""
    if prediction == "v":  # Table 2's baseline: the network outputs the velocity itself
        return output
    return (output - z) / (1 - t[:, None, None]).clamp_min(T_EPS)


def flow_loss(
    net: Net, x: Tensor, y: Tensor, t: Tensor, noise: Tensor, cls_weight: float, prediction: str = "x"
) -> Tensor:
    """Predict x, pay for the error in velocity (Eq. 2; the [CLS] term is Sec. 3.2).

    x, noise: (B, 1+N, C).  t: (B,).  y: the condition.
    """
    z = torch.lerp(noise, x, t[:, None, None])  # t x + (1 - t) noise
    error = to_velocity(net(z, t, y), z, t, prediction) - to_velocity(x, z, t)
    per_token = error.square().mean(dim=(0, 2))  # (1+N,)
    return per_token[1:].mean() + cls_weight * per_token[0]
