"""From noise to pictures: ODE solvers, time grids and guidance (Section 4.3, Appendices D.3 and G).

`main` calls `draw` for each batch. That makes the noise, and `generate` hands it to a solver, whose
velocity is the network under `guided`.

python sample.py --steps 10 --classes goldfish macaw
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

import flow
from model import RiT, Shape
from support import checkpoint, cli, devices
from support.checkpoint import Checkpoint, Spec
from support.classes import choose_labels
from support.errors import require, require_at_least
from support.files import exclusive
from support.samples import Samples, require_unfinished

Velocity = Callable[[Tensor, float], Tensor]  # (z, t) -> dz/dt
COMPILE_FROM = 512  # pictures; for fewer, compiling takes longer than it saves
MOST_PICTURES = 10**7


def euler(velocity: Velocity, z: Tensor, times: Sequence[float]) -> Tensor:
    for t, t_next in pairwise(times):
        z = z + (t_next - t) * velocity(z, t)
    return z


def heun(velocity: Velocity, z: Tensor, times: Sequence[float]) -> Tensor:
    for t, t_next in pairwise(times[:-1]):
        v = velocity(z, t)
        v_next = velocity(z + (t_next - t) * v, t_next)
        z = z + (t_next - t) * (v + v_next) / 2
    return euler(velocity, z, times[-2:])  # as released: the network is never asked about t = 1


def midpoint(velocity: Velocity, z: Tensor, times: Sequence[float]) -> Tensor:
    for t, t_next in pairwise(times):
        half = (t_next - t) / 2
        z_middle = z + half * velocity(z, t)
        z = z + 2 * half * velocity(z_middle, t + half)
    return z


def adams(velocity: Velocity, z: Tensor, times: Sequence[float]) -> Tensor:
    """Second-order Adams-Bashforth: extend the line through the last two velocities to the step's middle."""
    t_last = times[0]
    v_last = None
    for t, t_next in pairwise(times):
        v = velocity(z, t)
        slope = 0 if v_last is None else (v - v_last) / (t - t_last)
        z = z + (t_next - t) * (v + slope * (t_next - t) / 2)
        t_last, v_last = t, v
    return z


def offset_grid(u: Tensor, early: float, late: float) -> Tensor:
    """Even steps in log((t + early) / (1 + late - t)), which is finite at both ends, unlike the log-SNR."""
    ratio = (early / (1 + late)) ** (1 - u) * ((1 + early) / late) ** u
    return (ratio * (1 + late) - early) / (1 + ratio)


SOLVERS = {"heun": heun, "euler": euler, "midpoint": midpoint, "adams": adams}
SCHEDULES: dict[str, Callable[[Tensor, float], Tensor]] = {  # Table 9, with u = i / steps
    "time_shift": flow.time_shift,
    "uniform": lambda u, shift: u,
    "cosine": lambda u, shift: (1 - torch.cos(math.pi * u)) / 2,
    "logsnr_uniform": lambda u, shift: torch.sigmoid((2 * u - 1) * math.log(999)),
    "edm": lambda u, shift: 1 / (1 + ((1 - u) * 80 ** (1 / 7) + u * 0.002 ** (1 / 7)) ** 7),
    "power2": lambda u, shift: u**2,
    "logsnr_offset": lambda u, shift: offset_grid(u, 0.01, 0.5),  # ours
}


def time_grid(schedule: str, steps: int, shift: float, start: float = 0.0) -> list[float]:
    """A later `start` takes the place of the nearest time, and the steps before it are left out."""
    inner = SCHEDULES[schedule](torch.arange(1, steps, dtype=torch.float64) / steps, shift).float().tolist()
    nearest = np.abs(np.array([0, *inner]) - start).argmin()
    return [start, *inner[nearest:], 1.0]


@dataclass(frozen=True)
class Scale:
    """Guidance of this strength inside an interval of time, and none outside it."""

    strength: float
    interval: tuple[float, float]

    def at(self, t: float) -> float:
        now, low, high = np.array([t, *self.interval], np.float32)  # in float64, a grid's 0.1 exceeds 0.1
        return self.strength if now < high and (now > low or low == 0) else 1.0


def guided(net: flow.Net, y: Tensor, spec: Spec, patch_scale: Scale, cls_scale: Scale) -> Velocity:
    """Classifier-free guidance: push the velocity away from the one that knows no class."""
    dropped = torch.arange(2 * len(y), device=y.device) >= len(y)
    both = flow.without_condition(torch.cat([y, y]), dropped, spec.shape.classes)

    def predict(z: Tensor, t: float, y: Tensor) -> Tensor:
        times = z.new_full((len(z),), t)
        return flow.to_velocity(net(z, times, y), z, times, spec.prediction)

    def velocity(z: Tensor, t: float) -> Tensor:
        if patch_scale.at(t) == cls_scale.at(t) == 1:  # the second branch would cancel, so it is not run
            return predict(z, t, y)
        with_class, without = predict(torch.cat([z, z]), t, both).chunk(2)
        scale = z.new_full((z.shape[1], 1), patch_scale.at(t))  # (1+N, 1)
        scale[0] = cls_scale.at(t)
        return without + scale * (with_class - without)

    return velocity


def holding(velocity: Velocity, x: Tensor, kept: Tensor) -> Velocity:
    """Inpainting: at the `kept` tokens, (1+N, 1), the known features x replace the network's estimate."""
    return lambda z, t: torch.where(kept, (x - z) / (1 - t), velocity(z, t))


@dataclass
class Start:
    """Where to start, in place of fresh noise at t = 0."""

    noise: Tensor | None = None  # (num, 1+N, C)
    x: Tensor | None = None  # a picture's features, (1, 1+N, C), to noise back to time t
    t: float = 0.0
    kept: Tensor | None = None  # its tokens that must not change, (1+N, 1)


def initial_noise(indices: Sequence[int], shape: Shape, seed: int, coupled: bool = True) -> Tensor:
    """Each picture has a generator of its own, so the batch and the process it lands in do not matter."""
    z = torch.empty(len(indices), 1 + shape.grid**2, shape.channels)
    for row, index in zip(z.numpy(), indices, strict=True):
        np.random.default_rng([seed, index]).standard_normal(dtype=np.float32, out=row)
    return couple(z) if coupled else z


def couple(z: Tensor) -> Tensor:
    """Sec. 3.2: the [CLS] noise is the mean of the patch noise, not rescaled."""
    return torch.cat([z[:, 1:].mean(dim=1, keepdim=True), z[:, 1:]], dim=1)


@dataclass
class Settings:
    """What to draw, and how. The script and `import nanorit` share these."""

    classes: tuple[str, ...] = ()
    """Names or numbers. Default: all, in turn."""
    num: int | None = None
    """Pictures in all. Default: 8 of each class, or one each of 16 classes if there are more.
    Write `--` after torchrun's own flags, or it takes this one for its --numa-binding."""
    steps: int | None = None
    """Solver steps. Default: 25, or 11 with geork2."""
    solver: str = "heun"
    """heun, euler, midpoint, adams or geork2."""
    schedule: str | None = None
    """time_shift, uniform, cosine, logsnr_uniform, edm, power2 or logsnr_offset. Default: the first, or the
    last with geork2 from 7 steps."""
    guidance: float | None = None
    """1 is none, and 0 ignores the class. Default: the checkpoint's, which is 3.7 for RiT-XL."""
    cls_guidance: float | None = None
    """The scale for the [CLS] token. Default: --guidance."""
    interval: tuple[float, float] | None = None
    """Guide only between these times. Default: the checkpoint's, which is 0.1 0.98 for RiT-XL."""
    cls_interval: tuple[float, float] | None = None
    coupled: bool = True
    """Start [CLS] from the mean of the patch noise."""
    geork2: dict[str, float] = field(default_factory=dict)
    """That solver's settings as pairs, such as `damping 0.5 interval 2` (docs/geork2.md)."""
    seed: int = 0
    batch: int = 16
    """Pictures at a time in each process."""
    bf16: bool = True
    """Use bfloat16 where the GPU or CPU has it. The paper samples in float32."""

    def check(self) -> None:
        require_at_least(1, self, "num", "steps", "batch")
        require_at_least(0, self, "seed", "guidance", "cls_guidance")
        require((self.num or 0) <= MOST_PICTURES, f"--num must be at most {MOST_PICTURES:,}, not {self.num}")
        solvers = [*SOLVERS, "geork2"]
        require(self.solver in solvers, f"'{self.solver}' is not one of {', '.join(solvers)}")
        require(self.solver == "geork2" or not self.geork2, "--geork2 settings need --solver geork2")
        _, schedule = self.grid()
        require(schedule in SCHEDULES, f"'{schedule}' is not one of {', '.join(SCHEDULES)}")
        for low, high in filter(None, (self.interval, self.cls_interval)):
            require(0 <= low < high <= 1, f"a guidance interval needs 0 <= low < high <= 1, not {low} {high}")

    def grid(self) -> tuple[int, str]:
        """The steps and the schedule: those asked for, or else the solver's own."""
        if self.solver == "geork2":
            import geork2

            return geork2.Settings.parse(self.geork2).grid(self.steps, self.schedule)
        return self.steps or 25, self.schedule or "time_shift"

    def scales(self, spec: Spec) -> tuple[Scale, Scale]:
        """For the patches, and for [CLS]."""
        patches = spec.guidance if self.guidance is None else self.guidance
        cls = patches if self.cls_guidance is None else self.cls_guidance
        interval = self.interval or (spec.interval if patches else (0.0, 1.0))  # 0 never tells the class
        return Scale(patches, interval), Scale(cls, self.cls_interval or interval)


@torch.no_grad()
def generate(
    model: RiT, spec: Spec, z: Tensor, y: Tensor, settings: Settings, start: Start | None = None
) -> tuple[Tensor, int]:
    """Carry z to standardised features. Also returns the network passes a picture."""
    start = start or Start()
    steps, schedule = settings.grid()
    times = time_grid(schedule, steps, spec.shift, start.t)
    rows = []

    def network(z: Tensor, t: Tensor, y: Tensor) -> Tensor:
        rows.append(len(z))
        return model(z, t, y)

    velocity = guided(network, y, spec, *settings.scales(spec))
    if start.x is not None and start.kept is not None:
        velocity = holding(velocity, start.x.to(z), start.kept.to(z.device))
    with devices.autocast(z.device, settings.bf16):
        if settings.solver == "geork2":  # it skips the blocks in most calls, so it counts its own passes
            import geork2

            return geork2.solve(model, velocity, z, times, settings.geork2)
        x = SOLVERS[settings.solver](velocity, z, times)
    return x, sum(rows) // len(z)


def draw(
    loaded: Checkpoint,
    indices: Sequence[int],
    labels: list[int],
    settings: Settings,
    start: Start | None = None,
) -> tuple[Tensor, int]:
    """`generate` these pictures of a set."""
    start = start or Start()
    if start.noise is None:
        z = initial_noise(indices, loaded.spec.shape, settings.seed, settings.coupled).to(loaded.device)
    else:
        z = start.noise[list(indices)].to(loaded.device, torch.float32)
    if start.x is not None:
        z = torch.lerp(z, start.x.to(z), start.t)
    classes = torch.tensor([labels[index] for index in indices], device=loaded.device)
    with torch.random.fork_rng([z.device] if z.is_cuda else []):
        torch.manual_seed(hash((settings.seed, indices[0])))  # for a fork that draws more noise on the way
        y = flow.condition(classes, lambda: loaded.examples(indices, labels, settings.seed))
        x, passes = generate(loaded.model, loaded.spec, z, y, settings, start)
    require(x.isfinite().all(), "the samples are not finite: check the weights and the guidance scale")
    return x, passes


@dataclass
class Config(Settings):
    ckpt: str | None = None
    """A run, an official .pth, or rit-xl. Default: the newest run under out/, else rit-xl."""
    weights: Literal["ema", "ema2", "raw"] = "ema"
    out: Path | None = None
    """Default: a new folder under out/samples. Name an unfinished job's folder to resume it."""
    latents: bool = False
    """Also write latents.npy, which needs no decoder."""
    npz: bool = False
    """Also write samples.npz for ADM's evaluator."""
    decoder: Path | None = None
    """A fitted decoder, or RAE's model.pt, instead of the checkpoint's."""
    stats: Path | None = None
    """An official checkpoint's normalization_stats.pt, instead of a download."""
    compile: bool = field(default_factory=partial(devices.can_compile, "cuda"))
    """Default: on with CUDA, where it takes effect from 512 pictures."""


def in_effect(config: Config, loaded: Checkpoint, num: int) -> Config:
    """With every default filled in, as the result names them."""
    steps, schedule = config.grid()
    patch_scale, cls_scale = config.scales(loaded.spec)
    return replace(
        config,
        decoder=config.decoder or loaded.decoder,
        num=num,
        steps=steps,
        schedule=schedule,
        guidance=patch_scale.strength,
        cls_guidance=cls_scale.strength,
        interval=patch_scale.interval,
        bf16=config.bf16 and devices.has_bf16(loaded.device),
        compile=config.compile and (loaded.device.type != "cuda" or num >= COMPILE_FROM),
    )


@exclusive("out")
def main(config: Config) -> dict[str, Any]:
    config.check()
    require_unfinished(config.out)
    name = config.ckpt or checkpoint.newest()
    device = devices.setup(thrifty=not Path(name).is_dir())  # an official file is large
    if name == "rit-xl":  # refuse now what would be refused after the download
        released = checkpoint.foresee_released(config.weights, config.decoder)
        choose_labels(config.classes, config.num, released.classes)
    loaded = checkpoint.load_together(name, config.weights, config.stats).to(device)
    labels = choose_labels(config.classes, config.num, loaded.spec.classes)
    config = in_effect(replace(config, ckpt=name), loaded, len(labels))
    if config.compile:
        devices.forgive_compiler()
        loaded.model.compile_blocks()

    samples = Samples(asdict(config), loaded, labels)  # which decodes and writes them
    with samples.open():
        for indices in samples.rounds(config.batch):
            short = len(indices) < min(config.batch, len(labels))  # which is not worth compiling again
            with torch.compiler.set_stance("force_eager") if config.compile and short else nullcontext():
                x, passes = draw(loaded, indices, labels, config)
            samples.add(indices, x, passes)
        return samples.finish()


if __name__ == "__main__":
    cli.run(main, Config)
