import pickle
from types import SimpleNamespace

import pytest
import torch
from helpers import OFFICIAL, call, random_model

import geork2
import sample
from geork2 import History, Settings
from support.checkpoint import Spec

PAPER = {"project": 1, "correction": 0.1, "damping": 0.85, "rollback": 1.5}
LINEAR = PAPER | {"rank": 8, "damping": 1, "rollback": 0}


def normal(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def difference(ours, theirs):
    return (ours - theirs).norm() / theirs.norm()


def generate(indices=(0, 1, 2), solver="geork2", steps=10, guidance=2.0, schedule="time_shift", **options):
    model, y, rows = random_model(), torch.tensor(indices) % 3, []
    model.blocks[0].register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
    config = sample.Settings(
        solver=solver,
        steps=steps,
        schedule=schedule,
        guidance=guidance,
        geork2={"rank": 8} | PAPER | options,
        bf16=False,
    )
    noise = sample.initial_noise(indices, model.shape, 0)
    z, passes = sample.generate(model, Spec(model.shape, [], "", 64, 4.9), noise, y, config)
    assert passes * len(y) == sum(rows)
    return z, passes


@pytest.mark.parametrize("options", [{}, PAPER | {"rank": 3}, LINEAR])
def test_second_order_on_a_known_solution(options):
    """The blocks supply all of dz/dt = 2 t z, whose solution is z(0) exp(t^2)."""

    class Model:
        shape = SimpleNamespace(depth=1)

        def layers(self, h, t, y):
            return [h + 2 * t * h]

    model = Model()
    start = normal(2, 20, 8)

    def velocity(z, t):
        return model.layers(z, z.new_full((2, 1, 1), t), torch.zeros(2))[-1] - z

    def error(steps):
        z, passes = geork2.solve(
            model, velocity, start, [(i / steps) ** 1.3 for i in range(steps + 1)], options
        )
        assert passes == steps + 1
        return (z - start * torch.e).norm().item()

    assert error(100) / error(200) == pytest.approx(4, rel=0.15)


def test_subspace_and_inverse_against_dense_algebra():
    layers = [normal(2, 200, 16, seed=seed) * 0.6 ** torch.arange(16) + 5 for seed in (0, 1)]
    metric = geork2.covariance(layers)
    torch.testing.assert_close(metric[1], sum(torch.cov(h[1].T, correction=0) for h in layers))
    values, basis = geork2.top_eigenpairs(metric, normal(2, 16, 4), 25)
    dense, vectors = torch.linalg.eigh(metric + 1e-6 * torch.eye(16))
    top, h = vectors[..., -4:], normal(2, 5, 16)
    torch.testing.assert_close(values, dense[:, -4:])
    torch.testing.assert_close(basis @ basis.mT, top @ top.mT)
    expected = torch.linalg.solve(metric + 1e-6 * torch.eye(16), top @ top.mT @ h.mT).mT
    torch.testing.assert_close(geork2.low_rank_inverse(h, values, basis), expected)


def test_the_metric_uses_the_papers_layers():
    assert geork2.metric_layers(28) == {5, 11, 17, 23} and geork2.metric_layers(4) == {0, 1, 2, 3}


def test_the_forecast_is_exact_for_linear_features_on_an_uneven_grid():
    (start, slope), history = normal(2, 3, 20, 8), History(Settings(**LINEAR))
    for count, t in enumerate([0.0, 0.03, 0.2, 0.25, 0.7, 0.95]):
        if count > 1:
            torch.testing.assert_close(history.forecast(t), start + t * slope)
        history.observe(t, start + t * slope, [start + t * slope])


def test_a_partial_projection_damps_only_what_lies_outside_the_subspace():
    slope, tokens = normal(1, 20, 8), normal(1, 20, 8, seed=1) * (torch.arange(8) < 3)
    history = History(Settings(rank=3, project=0.25, damping=1))
    for t in range(2):
        history.observe(t, t * slope, [tokens])
    torch.testing.assert_close(history.forecast(2) - slope, slope * torch.tensor([1] * 3 + [0.75] * 5))


def test_its_grid_is_even_in_the_offset_log_snr_and_is_its_default_alone():
    t = torch.tensor(sample.time_grid(sample.Settings(solver="geork2").grid()[1], 9, 4.9))
    gaps = ((t + 0.01) / (1.5 - t)).log().diff()
    torch.testing.assert_close(gaps, gaps.mean().expand(9), rtol=1e-4, atol=0)
    assert (
        sample.Settings().grid()[1]
        == sample.Settings(solver="geork2", schedule="time_shift").grid()[1]
        == "time_shift"
    )


def test_very_few_steps_keep_the_papers_grid():
    assert [sample.Settings(solver="geork2", steps=steps).grid()[1] for steps in (6, 7)] == [
        "time_shift",
        "logsnr_offset",
    ]


@pytest.mark.parametrize("interval", [1, 2, 5])
def test_an_interval_alone_does_not_cost_real_passes(interval):
    assert generate(steps=None, schedule=None, guidance=1, interval=interval)[1] == 12
    assert sample.Settings(solver="geork2", steps=11, geork2={"interval": 2}).grid()[1] == "time_shift"


def test_the_corrector_shrinks_a_repeated_miss():
    curve, misses = normal(1, 20, 8), []
    for correction in (0, 0.5):
        history = History(Settings(**LINEAR | {"correction": correction}))
        for t in range(3):
            history.observe(t, t**2 * curve, [curve])
        misses.append((history.forecast(3) - 9 * curve).norm())
    assert misses[1] < 0.9 * misses[0]


def test_a_spike_rolls_back_that_sample_alone():
    curve, calm, spiked = normal(3, 20, 8), History(Settings(**PAPER)), History(Settings(**PAPER))
    for t in range(9):
        h = (t + 0.01 * t**2) * curve
        calm.observe(t, h, [h])
        h = h.clone()
        h[1] += 5 * normal(20, 8, seed=1) * (t == 8)
        spiked.observe(t, h, [h])
    assert spiked.spiked.tolist() == [False, True, False] and not calm.spiked.any()
    assert torch.equal(spiked.forecast(9)[1], h[1])
    assert torch.equal(spiked.forecast(9)[[0, 2]], calm.forecast(9)[[0, 2]])


def test_with_nothing_skipped_it_is_the_midpoint_rule():
    (ours, passes), (plain, plain_passes) = generate(warmup=10), generate(solver="midpoint")
    assert torch.equal(ours, plain) and passes == plain_passes


@pytest.mark.parametrize("interval", [1, 3])
def test_no_state_leaks_between_runs_or_samples(interval):
    first = generate(interval=interval)[0]
    assert torch.equal(generate(interval=interval)[0], first)
    torch.testing.assert_close(generate([1], interval=interval)[0][0], first[1], atol=1e-4, rtol=0)


def test_a_branch_that_starts_late_runs_for_real_on_its_own_label():
    model = random_model()
    net, z, t = geork2.Forecaster(model, 1, Settings()), normal(1, 17, 12).float(), torch.tensor([0.5])
    expected = model(z.repeat(2, 1, 1), t.repeat(2), torch.tensor([0, 3]))
    model.layers = net
    model(z, t, torch.tensor([0]))
    net.t, net.real = 0.5, False
    torch.testing.assert_close(model(z.repeat(2, 1, 1), t.repeat(2), torch.tensor([0, 3])), expected)
    assert net.passes == 2


def test_the_defaults_need_a_quarter_of_heun_25s_passes():
    for guidance in (1, 2):
        assert (
            generate(steps=None, schedule=None, guidance=guidance)[1]
            <= generate(solver="heun", steps=25, guidance=guidance)[1] / 4
        )


def test_the_state_does_not_grow_with_the_steps():
    history, sizes = History(Settings(**PAPER)), []
    for t in range(30):
        history.observe(t, normal(2, 20, 8, seed=t), [normal(2, 20, 8)])
        sizes.append(len(pickle.dumps(history)))
    assert sizes[-1] < 1.05 * sizes[8]


@pytest.mark.parametrize(
    "option",
    [{"project": 0}, {"correction": 0.3}, {"damping": 0.5}, {"average": 0}, {"refresh": 1}, {"rollback": 0}],
)
def test_every_switch_acts(option):
    assert difference(generate(**option)[0], generate()[0]) > 1e-4


def test_rounding_alone_is_far_below_what_counts_as_acting():
    assert difference(generate([1])[0][0], generate()[0][1]) < 1e-5


@pytest.mark.parametrize("steps", [1, 2])
def test_one_and_two_steps_on_an_official_checkpoint(steps):
    result = call(sample, *OFFICIAL, "--solver", "geork2", "--steps", steps, "--guidance", 1, "--num", 2)
    assert result["passes"] == steps + 1 and (result["out"] / "grid.png").is_file()
