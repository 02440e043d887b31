import copy

import pytest
import torch
from torch import nn

from support import muon


@pytest.mark.parametrize("shape", [(12, 40), (40, 12)])
def test_orthogonalizing_keeps_the_singular_vectors_and_levels_the_values(shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    matrices *= torch.tensor([1e-3, 1, 1e3])[:, None, None]
    u, _, vt = torch.linalg.svd(matrices, full_matrices=False)
    core = u.mT @ muon.orthogonalize(matrices) @ vt.mT
    values = core.diagonal(dim1=1, dim2=2)
    torch.testing.assert_close(core, values.diag_embed(), atol=1e-4, rtol=0)
    assert values.min() > 0.6 and values.max() < 1.25


def test_it_matches_torchs_muon_on_a_schedule_and_passes_over_unused_matrices():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(8, 24, False), nn.Linear(24, 8, False), nn.Linear(8, 8, False))
    start, twin = copy.deepcopy(net), copy.deepcopy(net)
    ours = muon.Muon(net.parameters(), 0.05)
    theirs = torch.optim.Muon(twin.parameters(), 0.05, 0, ns_steps=muon.NEWTON_SCHULZ_STEPS)
    for share in (1, 0.5, 0.1):
        for mine, other in zip(net[:2].parameters(), twin[:2].parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["lr"] = share * 0.05
            optimizer.step()
    for mine, other, first in zip(net.parameters(), twin.parameters(), start.parameters(), strict=True):
        assert (mine - other).norm() <= 0.05 * (other - first).norm()  # torch's Muon works in bfloat16
