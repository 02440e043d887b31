"""The optimiser of RiT and of the decoder: AdamW, with Muon for any matrices that are handed to it.

Muon (Jordan et al., 2024) replaces a matrix's momentum by the nearest orthogonal matrix, so that rare
directions learn as fast as common ones. torch.optim.Muon takes no kernels, and insists on bfloat16, which
many CPUs emulate.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

BETAS = (0.9, 0.95)
MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 4


def lr_factor(step: int, steps: int, warmup: int, decay: bool) -> float:
    """A linear warm-up, then 1. With `decay`, it falls to 0 over the second half."""
    return min((step + 1) / warmup, 2 * (1 - step / steps) if decay else 1, 1)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Move every singular value to about 1, by a quintic Newton-Schulz iteration. (n, rows, columns)."""
    if matrices.shape[1] > matrices.shape[2]:  # keep the Gram matrix small
        return orthogonalize(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445)
    return x


class Optimizer(torch.optim.AdamW):
    def __init__(
        self,
        net: nn.Module,
        lr: float,
        matrices: Sequence[Tensor] = (),
        muon_lr: float = 0,
        betas: tuple[float, float] = BETAS,
    ) -> None:
        """Muon updates `matrices`, which may include convolution kernels, and AdamW the rest of `net`."""
        self.names: dict[Tensor, str] = {parameter: name for name, parameter in net.named_parameters()}
        chosen = set(matrices)
        rest = [parameter for parameter in self.names if parameter not in chosen]
        groups = [{"params": rest, "base_lr": lr}, {"params": list(matrices), "base_lr": muon_lr}]
        super().__init__(groups, betas=betas, weight_decay=0, fused=True)

    @torch.no_grad()
    def update(self, share: float) -> None:
        """Step every group at this share of its rate, and clear the gradients. Muon follows autocast."""
        for group in self.param_groups:
            group["lr"] = group["base_lr"] * share
        muon = self.param_groups[1]
        by_shape = defaultdict(list)
        for matrix in muon["params"]:
            by_shape[matrix.shape].append(matrix)
        for matrices in by_shape.values():  # a few large products are faster than many small ones
            directions = orthogonalize(torch.stack([self.nesterov(matrix).flatten(1) for matrix in matrices]))
            _, rows, columns = directions.shape
            rate = muon["lr"] * max(1, rows / columns) ** 0.5
            for matrix, direction in zip(matrices, directions, strict=True):
                matrix.sub_(direction.reshape(matrix.shape), alpha=rate)
                matrix.grad = None  # so AdamW passes it over
        self.step()
        self.zero_grad()

    def nesterov(self, matrix: Tensor) -> Tensor:
        assert matrix.grad is not None
        if not self.state[matrix]:
            self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
        return matrix.grad.lerp(momentum, MOMENTUM)

    def tensors(self) -> dict[str, Tensor]:
        """The state, under names such as labels.exp_avg."""
        return {
            f"{self.names[p]}.{key}": value for p, state in self.state.items() for key, value in state.items()
        }

    def restore(self, tensors: dict[str, Tensor]) -> None:
        parameters = {name: parameter for parameter, name in self.names.items()}
        for full_name, value in tensors.items():
            name, key = full_name.rsplit(".", 1)
            parameter = parameters[name]
            # The fused kernel needs each moment laid out in memory as its parameter is.
            like = torch.empty_like(parameter if value.ndim else value, device=parameter.device)
            self.state[parameter][key] = like.copy_(value)
