"""Every experiment, at tiny size."""

import json
from dataclasses import replace
from pathlib import Path

import attention
import bench
import common
import geork2_study
import numpy as np
import pytest
import solvers
import timed
import torch
import tutorial_figures
from helpers import call, copy_checkout, random_model

from support.errors import UserError


def table(path):
    rows = [line.strip("| ").split(" | ") for line in Path(path).read_text().splitlines()]
    return [dict(zip(rows[0], row, strict=False)) for row in rows[2:]]


def test_solver_study(pipeline):
    flags = "--ckpt", pipeline / "run", "--reference", pipeline / "photos", "--num", 2
    call(solvers, *flags, "--budgets", 4, 12, "--schedules", "uniform")
    rows = table("out/solvers/solvers.md")
    assert len({row["solver"] for row in rows}) == 6 and Path("out/solvers/solvers.png").is_file()
    coarse, fine = (float(row["error"]) for row in rows if row["solver"] == "euler")
    assert fine < coarse


def test_geork2s_cost_is_the_time_outside_the_blocks(monkeypatch):
    """On this clock, a pass through the blocks takes 4 seconds, and the head 1."""
    model, spec = common.synthetic("nano", 2, torch.device("cpu"))
    ticks = []
    model.blocks[1].register_forward_hook(lambda *_: ticks.append(4))
    model.patch_out.register_forward_hook(lambda *_: ticks.append(1))
    monkeypatch.setattr(geork2_study, "clock", lambda: sum(ticks))
    monkeypatch.setattr(geork2_study, "synthetic", lambda *_: (model, spec))
    call(geork2_study, "--cost-of", "nano")
    rows = table("out/geork2/cost-nano.md")
    # 11 steps have 22 stages, of which 12 are real. One more runs the blocks when guidance begins.
    assert [(row["blocks"], row["the rest"]) for row in rows] == [("52.000 s", f"{22 / 52:.1%}")] * 2


def test_the_appendix_is_measured_at_equal_passes(pipeline, monkeypatch):
    monkeypatch.setattr(geork2_study, "ROWS", {"paper": geork2_study.PAPER})
    flags = "--ckpt", pipeline / "run", "--reference", pipeline / "photos", "--num", 2, "--passes", 4
    out = call(geork2_study, *flags, "--steps", 3)["out"]
    assert [row["passes"] for row in table(out / "rivals-unguided.md")[:4]] == ["49", "4", "4", "4"]
    assert len(table(out / "ablation.md")[0]) == 5 and (out / "paths.png").is_file()
    sampler = common.Sampler(str(pipeline / "run"))
    variants = [replace(geork2_study.variant({}, interval, 6), guidance=1) for interval in (1, 2, 3, 5)]
    assert [sampler.draw(variant, 1)[1] for variant in variants] == [6] * 4


def test_the_spectrum_is_the_share_of_variance_in_the_top_directions():
    tokens = np.random.default_rng(0).normal(size=(200, 128)) * 0.99 ** np.arange(128) + 3
    variances = np.linalg.svd(tokens - tokens.mean(axis=0), compute_uv=False) ** 2
    blocks = torch.from_numpy(tokens).expand(4, 1, 1, -1, -1)
    row = geork2_study.spectrum(random_model(width=128), blocks)[0]
    for rank in (64, 7):  # 7 of 128 is the paper's 64 of 1152
        assert row[f"energy in the top {rank}"] == f"{variances[:rank].sum() / variances.sum():.1%}"


def test_attention_maps_are_the_weights_that_the_model_uses(monkeypatch):
    model, used, real = random_model(), [], torch.nn.functional.scaled_dot_product_attention

    def spy(q, k, v):  # with identity values, attention returns its own weights
        used.append(real(q, k, torch.eye(k.shape[2]).expand(*k.shape[:2], -1, -1)).mean(1)[0])
        return real(q, k, v)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    maps = attention.cls_attention(model, torch.randn(1, 17, 12), torch.tensor([0.3]), torch.tensor([1]))
    torch.testing.assert_close(maps[0, 0].flatten(), used[0][0, 1:])
    torch.testing.assert_close(maps[3, 1].flatten(), used[3][3:, 2])  # after the two in-context tokens
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_figures(pipeline):
    assert call(attention, "--ckpt", pipeline / "run", "--label", "$x^$")["figure"].is_file()
    assert len(list(call(tutorial_figures, "--ckpt", pipeline / "run")["out"].glob("*.png"))) == 3


def test_the_benchmark_times_the_steps_after_the_warm_up(monkeypatch, capsys):
    """On this clock a step takes 2 seconds, and the first takes 100 more. It has two optimisers."""
    ticks = [100]
    optimizers = [torch.optim.SGD([torch.zeros(1)]) for _ in range(2)]
    monkeypatch.setattr(timed, "clock", lambda: sum(ticks))

    def loop():
        for optimizer in optimizers * 50:
            ticks.append(1)
            optimizer.step()

    with pytest.raises(SystemExit):
        timed.time_steps(timed.Job("", "", batch=8, repeats=3), loop)
    assert json.loads(capsys.readouterr().out) == {"speed": 4}


@pytest.mark.slow
def test_the_benchmark_runs_the_other_revisions_own_code(monkeypatch):
    copy_checkout(Path("fork"))
    source = Path("fork/flow.py")
    source.write_text(source.read_text().replace("    z = torch.lerp(", "    1 / 0\n    z = torch.lerp("))
    monkeypatch.setitem(bench.TRAINING, "nano", (2, 2, 2, []))
    [row] = call(bench, "--only", "sample nano")["rows"]
    assert row["ours"].endswith("images/s")
    with pytest.raises(UserError, match="fork failed: ZeroDivisionError"):  # once ours has been timed
        call(bench, "--only", "train nano", "--repeats", 1, "--against", "fork")
