"""The tutorial's figures: training times and SNR (Figure 5), the time grids, and decoded trajectories.

python experiments/tutorial_figures.py --ckpt out/demo/run
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import Sampler

import flow
import sample
from support import cli
from support.batches import spread
from support.figures import plot, save_sheet


@dataclass
class Config:
    ckpt: str | None = None
    out: Path = Path("out/tutorial")


@torch.no_grad()
def main(config: Config) -> dict[str, Any]:
    sampler = Sampler(config.ckpt)
    shift = flow.shift_for(256, 384)
    u = (torch.arange(100_000) + 0.5) / 100_000
    with plot(config.out / "times.png", 1, 2) as (density, snr):
        for schedule in ("shifted", "logit_normal"):
            t = flow.training_times(u, shift, schedule)
            density.hist(
                t.numpy(),
                100,
                range=(0, 1),
                density=True,
                histtype="step",
                label=f"{schedule}, median {t.median():.2f}",
            )
            snr.semilogy(u.numpy(), (t / (1 - t)).square().sort().values.numpy())
        density.set(xlabel="t (0 is noise)", ylabel="density in training")
        snr.set(xlabel="share of training samples", ylabel="SNR, t² / (1 − t)²", ylim=(1e-4, 1e2))
        density.legend()
    with plot(config.out / "grids.png", panel=(8.4, 2.2)) as (axis,):
        for name in reversed(sample.SCHEDULES):
            axis.plot(sample.time_grid(name, 10, shift), [name] * 11, "o-", ms=4, lw=0.5)
        axis.set_xlabel("t, for 10 steps")

    spec = sampler.spec
    states = []
    estimates = []
    y = torch.from_numpy(spread(len(spec.classes), 3)).to(sampler.device)
    velocity = sample.guided(sampler.model, y, spec, *sample.Settings().scales(spec))

    def recorded(z: Tensor, t: float) -> Tensor:
        v = velocity(z, t)
        states.append(sampler.pixels(z))
        estimates.append(sampler.pixels(z + (1 - t) * v))
        return v

    noise = sample.initial_noise(range(len(y)), spec.shape, 0).to(sampler.device)
    final = sampler.pixels(sample.euler(recorded, noise, sample.time_grid("uniform", 10, 1)))
    strips = {
        "state z": torch.stack([*states, final], dim=1),
        "estimate of x": torch.stack([*estimates, final], dim=1),
    }
    save_sheet(
        config.out / "trajectory.png", [(name, strips[name][i]) for i in range(len(y)) for name in strips]
    )
    return {"out": config.out}


if __name__ == "__main__":
    cli.run(main, Config)
