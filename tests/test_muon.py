import copy

import pytest
import torch
from torch import nn

from support import muon
from support.muon import Optimizer


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_orthogonalizing_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    matrices *= torch.tensor([1e-3, 1, 1e3])[:, None, None]
    u, _, vt = torch.linalg.svd(matrices, full_matrices=False)
    core = u.mT @ muon.orthogonalize(matrices) @ vt.mT
    values = core.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)
    assert values.min() > 0.6 and values.max() < 1.25


def test_both_groups_match_torchs_optimisers_on_a_schedule():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 8))
    start, twin = copy.deepcopy(net), copy.deepcopy(net)
    ours = Optimizer(net, 0.01, [layer.weight for layer in net], muon_lr=0.05)
    theirs = [
        torch.optim.Adam([layer.bias for layer in twin], 0.01, (0.9, 0.95)),
        torch.optim.Muon([layer.weight for layer in twin], 0.05, 0, ns_steps=muon.NEWTON_SCHULZ_STEPS),
    ]
    for share in (1, 0.5, 0.1):
        for mine, other in zip(net.parameters(), twin.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        ours.update(share)
        for reference in theirs:
            reference.param_groups[0]["lr"] = share * reference.defaults["lr"]
            reference.step()
    for mine, other, first in zip(net.parameters(), twin.parameters(), start.parameters(), strict=True):
        assert (mine - other).norm() < 0.05 * (other - first).norm()  # torch's Muon works in bfloat16
