"""Muon (Jordan et al., 2024), as an ordinary optimiser for matrices and convolution kernels.

It replaces a matrix's momentum by the nearest orthogonal matrix, so that rare directions learn as fast as
common ones. torch.optim.Muon takes no kernels, and insists on bfloat16, which many CPUs emulate. Ours
follows autocast.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ_STEPS = 4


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


class Muon(torch.optim.Optimizer):
    def __init__(self, params: Iterable[Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is not None:
                    by_shape[matrix.shape].append(matrix)
            for matrices in by_shape.values():  # a few large products are faster than many small ones
                momenta = torch.stack([self.nesterov(matrix).flatten(1) for matrix in matrices])
                _, rows, columns = momenta.shape
                rate = group["lr"] * max(1, rows / columns) ** 0.5
                for matrix, direction in zip(matrices, orthogonalize(momenta), strict=True):
                    matrix.sub_(direction.reshape(matrix.shape), alpha=rate)

    def nesterov(self, matrix: Tensor) -> Tensor:
        assert matrix.grad is not None
        if not self.state[matrix]:
            self.state[matrix]["momentum"] = torch.zeros_like(matrix)
        momentum = self.state[matrix]["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
        return matrix.grad.lerp(momentum, MOMENTUM)
