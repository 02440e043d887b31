"""From noise to pictures: time grids, guidance and ODE solvers (Section 4.3, Appendices D.3 and G).

python sample.py --steps 10 --classes goldfish macaw
"""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import checkpoint
import classes
import flow
import released
import runtime
from checkpoint import Spec
from model import RiT, Shape
from outputs import Outputs
from runtime import RANK, WORLD, progress, require, require_at_least

Velocity = Callable[[Tensor, float], Tensor]  # (z, t) -> dz/dt
DEFAULT_STEPS, GEORK2_STEPS = 25, 11
COMPILE_FROM = 512  # pictures; for fewer, compiling takes longer than it saves


@dataclass
class Config:
    ckpt: str | None = None
    """A run, an official .pth, or rit-xl. Default: the newest run under out/, else rit-xl."""
    classes: tuple[str, ...] = ()
    """Names or numbers. Default: all, in turn."""
    num: int | None = None
    """Pictures in all. Default: 8 of each class, or one each of 16 classes if there are more.
    Write `torchrun ... -- sample.py`, or torchrun takes this flag for its own --numa-binding."""
    steps: int | None = None
    """Default: 25, or 11 with geork2."""
    solver: str = "heun"
    """heun, euler, midpoint, adams or geork2."""
    schedule: str = "time_shift"
    """The time grid: time_shift, uniform, cosine, logsnr_uniform, edm or power2."""
    guidance: float | None = None
    """1 is none. Default: the checkpoint's, which is 3.7 for RiT-XL."""
    cls_guidance: float | None = None
    """The scale for the [CLS] token. Default: --guidance."""
    interval: tuple[float, float] = (0.1, 0.98)
    """Guide only between these times."""
    cls_interval: tuple[float, float] | None = None
    coupled: bool = True
    """Start [CLS] from the mean of the patch noise."""
    geork2: dict[str, float] = field(default_factory=dict)
    """That solver's settings as pairs, such as `rank 32 interval 2` (docs/geork2.md)."""
    weights: Literal["ema", "ema2", "raw"] = "ema"
    seed: int = 0
    batch: int = 16
    """Pictures at a time in each process."""
    out: Path | None = None
    """Default: a new folder under out/samples."""
    latents: bool = False
    """Also write latents.npy, which needs no decoder."""
    npz: bool = False
    """Also write samples.npz for ADM's evaluator."""
    decoder: Path | None = None
    """A decoder from decode.py, or RAE's model.pt, instead of the checkpoint's."""
    stats: Path | None = None
    """An official checkpoint's normalization_stats.pt, instead of a download."""
    bf16: bool = True
    """Use bfloat16 where the GPU or CPU has it. The paper samples in float32."""
    compile: bool = field(default_factory=runtime.compiles_by_default)
    """Default: on with CUDA, where it takes effect from 512 pictures."""


SCHEDULES: dict[str, Callable[[Tensor, float], Tensor]] = {  # Table 9, with u = i / steps
    "time_shift": flow.time_shift,
    "uniform": lambda u, shift: u,
    "cosine": lambda u, shift: (1 - torch.cos(math.pi * u)) / 2,
    "logsnr_uniform": lambda u, shift: torch.sigmoid((2 * u - 1) * math.log(999)),
    "edm": lambda u, shift: 1 / (1 + ((1 - u) * 80 ** (1 / 7) + u * 0.002 ** (1 / 7)) ** 7),
    "power2": lambda u, shift: u**2,
}


def time_grid(schedule: str, steps: int, shift: float) -> list[float]:
    inner = SCHEDULES[schedule](torch.arange(1, steps, dtype=torch.float64) / steps, shift)
    return [0.0, *inner.float().tolist(), 1.0]


def euler(velocity: Velocity, z: Tensor, times: Sequence[float]) -> Tensor:
    for t, t_next in pairwise(times):
        z = z + (t_next - t) * velocity(z, t)
    return z


def heun(velocity: Velocity, z: Tensor, times: Sequence[float]) -> Tensor:
    for t, t_next in pairwise(times[:-1]):
        v = velocity(z, t)
        z = z + (t_next - t) * (v + velocity(z + (t_next - t) * v, t_next)) / 2
    return euler(velocity, z, times[-2:])  # as released: the network is never asked about t = 1


def midpoint(velocity: Velocity, z: Tensor, times: Sequence[float]) -> Tensor:
    for t, t_next in pairwise(times):
        half = (t_next - t) / 2
        z = z + 2 * half * velocity(z + half * velocity(z, t), t + half)
    return z


def adams(velocity: Velocity, z: Tensor, times: Sequence[float]) -> Tensor:
    """Second-order Adams-Bashforth: extend the line through the last two velocities to the step's middle."""
    last = None
    for t, t_next in pairwise(times):
        v = velocity(z, t)
        slope = (v - last[1]) / (t - last[0]) if last else 0
        z, last = z + (t_next - t) * (v + slope * (t_next - t) / 2), (t, v)
    return z


SOLVERS = {"heun": heun, "euler": euler, "midpoint": midpoint, "adams": adams}


def scale_at(t: float, scale: float | None, interval: tuple[float, float]) -> float:
    now, low, high = np.array([t, *interval], np.float32)  # in float64, the grid's 0.1 would exceed the bound 0.1
    return scale if scale is not None and now < high and (now > low or low == 0) else 1.0


def guided(net: flow.Net, y: Tensor, spec: Spec, config: Config) -> Velocity:
    """Classifier-free guidance: push the velocity away from the one that knows no class."""

    def velocity(z: Tensor, t: float) -> Tensor:
        patch_scale = scale_at(t, config.guidance, config.interval)
        cls_scale = scale_at(t, config.cls_guidance, config.cls_interval or config.interval)
        labels = y
        if patch_scale != 1 or cls_scale != 1:  # otherwise the second branch would cancel, so it is not run
            z, labels = torch.cat([z, z]), torch.cat([y, torch.full_like(y, spec.shape.classes)])
        times = z.new_full((len(z),), t)
        v = flow.to_velocity(net(z, times, labels), z, times, spec.prediction)
        if len(v) == len(y):
            return v
        scale = z.new_full((z.shape[1], 1), patch_scale)
        scale[0] = cls_scale
        with_class, without = v.chunk(2)
        return without + scale * (with_class - without)

    return velocity


def initial_noise(indices: Sequence[int], shape: Shape, seed: int, coupled: bool = True) -> Tensor:
    """Each picture has a generator of its own, so the batch and the process it lands in do not matter."""
    z = torch.empty(len(indices), 1 + shape.grid**2, shape.channels)
    for row, index in zip(z.numpy(), indices, strict=True):
        np.random.default_rng([seed, index]).standard_normal(dtype=np.float32, out=row)
    return couple(z) if coupled else z


def couple(z: Tensor) -> Tensor:
    """Sec. 3.2: the [CLS] noise is the mean of the patch noise, not rescaled."""
    return torch.cat([z[:, 1:].mean(dim=1, keepdim=True), z[:, 1:]], dim=1)


def with_defaults(config: Config, spec: Spec) -> Config:
    guidance = spec.guidance if config.guidance is None else config.guidance
    cls_guidance = guidance if config.cls_guidance is None else config.cls_guidance
    steps = config.steps or (GEORK2_STEPS if config.solver == "geork2" else DEFAULT_STEPS)
    return replace(config, guidance=guidance, cls_guidance=cls_guidance, steps=steps)


@torch.no_grad()
def generate(model: RiT, spec: Spec, z: Tensor, y: Tensor, config: Config) -> tuple[Tensor, int]:
    """Carry the noise z to standardised features. Also returns the network passes spent on each picture."""
    config, rows = with_defaults(config, spec), 0
    assert config.steps
    times = time_grid(config.schedule, config.steps, spec.shift)

    def counted(z: Tensor, t: Tensor, y: Tensor) -> Tensor:
        nonlocal rows
        rows += len(z)
        return model(z, t, y)

    def guide(net: flow.Net) -> Velocity:
        return guided(net, y, spec, config)

    with runtime.autocast(z.device, config.bf16):
        if config.solver == "geork2":  # it reaches inside the model, so it counts its own passes
            return import_module("geork2").solve(model, guide, z, times, config.geork2)
        return SOLVERS[config.solver](guide(counted), z, times), rows // len(z)


def check(config: Config) -> None:
    require_at_least(1, config, "num", "steps", "batch")
    require_at_least(0, config, "seed", "guidance", "cls_guidance")
    for name, options in ((config.solver, [*SOLVERS, "geork2"]), (config.schedule, list(SCHEDULES))):
        require(name in options, f"'{name}' is not one of {', '.join(options)}")
    for low, high in (config.interval, config.cls_interval or config.interval):
        require(0 <= low < high <= 1, f"a guidance interval needs 0 <= low < high <= 1, not {low} {high}")
    require(config.solver == "geork2" or not config.geork2, "--geork2 settings need --solver geork2")


def choose_labels(config: Config, names: list[str]) -> list[int]:
    """The classes in turn, so that any number of pictures is as balanced as it can be."""
    chosen = [classes.find(query, names) for query in config.classes] or list(range(len(names)))
    if not config.classes and len(chosen) > (config.num or 16):
        return np.linspace(0, len(names) - 1, config.num or 16).round().astype(int).tolist()
    return np.resize(chosen, config.num or 8 * len(chosen)).tolist()


def main(config: Config) -> dict[str, Any]:
    check(config)
    device, name = runtime.setup(), config.ckpt or checkpoint.newest()
    loaded = checkpoint.load(name, config.weights, config.stats)
    model, spec, stats = loaded.model.to(device), loaded.spec, loaded.stats.to(device)
    labels = choose_labels(config, spec.classes)
    outputs = Outputs(config.out, spec.classes, labels)
    config = replace(with_defaults(config, spec), ckpt=name, num=len(labels), out=outputs.folder)
    config.bf16 &= runtime.has_bf16(device)
    config.compile &= device.type != "cuda" or len(labels) >= COMPILE_FROM
    if config.compile:
        model.compile_blocks()
    source = config.decoder or loaded.decoder, spec.encoder, spec.size
    optional = config.latents and not config.npz
    decoder = released.find_decoder(*source, "pictures") if optional else released.read_decoder(*source)
    decoder = decoder and decoder.to(device)

    start, passes = time.perf_counter(), 0
    with progress("sample", len(labels)) as bar:
        for first in range(0, len(labels), config.batch * WORLD):
            everyone = range(first, min(first + config.batch * WORLD, len(labels)))
            indices = list(everyone[RANK * config.batch :][: config.batch])  # may be empty in the last round
            x, pixels = initial_noise(indices, spec.shape, config.seed, config.coupled).to(device), None
            if indices:
                x, passes = generate(model, spec, x, torch.tensor([labels[i] for i in indices], device=device), config)
                require(x.isfinite().all(), "the samples are not finite: check the weights and the guidance scale")
                with runtime.autocast(device, config.bf16):
                    pixels = decoder.pixels(stats.restore(x)) if decoder else None
            outputs.add(indices, pixels, x if config.latents else None)
            bar.update(len(everyone))
    result = {"passes": passes, "seconds": round(time.perf_counter() - start, 3), **asdict(config)}
    outputs.finish(decoder is not None, config.npz, result)
    runtime.say(f"wrote {len(labels)} samples to {outputs.folder}")
    return result


if __name__ == "__main__":
    runtime.run(main, Config)
