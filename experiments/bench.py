"""Time the training step, the sampler and the cache reader beside a baseline without our optimisations, each
in a process of its own on random weights. Then time every command, which downloads DINOv2-S and ResNet-18.

python experiments/bench.py
python experiments/bench.py --only train
"""

import resource
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from multiprocessing import get_context
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import commands
from common import clock, report, synthetic

import sample
import train
from model import RiT, Shape
from support import cli, devices, errors
from support.batches import Batches
from support.cache import Cache
from support.cache_writer import CacheWriter
from support.checkpoint import Checkpoint, Spec
from support.decoders import ViTDecoder, ViTShape
from support.monitor import Meter
from support.run import State

BF16_PEAKS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
}  # dense
WARMUP = 2
BF16_MODES = "eager", "compiled"  # where the device has it


@dataclass
class Config:
    only: tuple[str, ...] = ("train", "forward", "reader", "decoder", "picture", "commands")
    """Cases whose names start with one of these. The long ones, geometry and neighbours, run only by name."""
    modes: tuple[str, ...] = ("baseline", "float32", "eager", "compiled", "default")
    train_model: str | None = None
    """Default: s on a CPU, xl on a GPU."""
    sample_model: str = "xl"
    grid: int = 16
    repeats: int = 7
    size: int = 128
    """Of the commands' pictures."""
    out: Path = Path("out/bench")


def forward_flops(shape: Shape) -> float:
    """Matrix products only, two operations a multiply-add."""
    D = shape.width
    tokens = 1 + shape.grid**2
    lengths = [tokens + shape.context * (index >= shape.context_start) for index in range(shape.depth)]
    blocks = sum(T * (4 * D * D + 3 * D * (8 * D // 3) + 2 * T * D) + 6 * D * D for T in lengths)
    return 2 * (blocks + 2 * tokens * D * shape.channels)


def median_seconds(work: Callable[[], object], repeats: int, warmup: int = 1) -> float:
    times = []
    for _ in range(warmup + repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return statistics.median(times[warmup:])


def matmul_rate(device: torch.device, bf16: bool) -> float:
    """The best that torch reaches. On some CPUs, that is a 1 x 1 convolution, which another library runs."""
    side = 8192 if device.type == "cuda" else 2048
    dtype = torch.bfloat16 if bf16 and devices.has_bf16(device) else torch.float32
    a, b, out = torch.randn(3, side, side, device=device, dtype=dtype)
    ways = [lambda: torch.mm(a, b, out=out)]
    if device.type == "cpu":
        ways.append(lambda: F.conv2d(a[None, :, None].permute(0, 3, 1, 2), b[:, :, None, None]))
    return 2 * side**3 / min(median_seconds(way, 3) for way in ways)


def throughput(
    work: Callable[[], object], images: int, flops: float, repeats: int, device: torch.device, bf16: bool
) -> dict[str, float]:
    """A shared machine's speed drifts, so each call is compared with the matrix products around it."""
    for _ in range(WARMUP):
        work()
    rates = [matmul_rate(device, bf16)]
    seconds = []
    for _ in range(repeats):
        seconds.append(median_seconds(work, 1, warmup=0))
        rates.append(matmul_rate(device, bf16))
    shares = [
        images * flops / s / statistics.mean(pair) for s, pair in zip(seconds, pairwise(rates), strict=True)
    ]
    low, share, high = np.percentile(shares, [25, 50, 75])
    speed = images / statistics.median(seconds)
    rate = statistics.median(rates)
    return {"images": speed, "flops": flops, "rate": rate, "share": share, "low": low, "high": high}


def fake_cache(folder: Path, count: int, grid: int) -> Cache:
    shape = [2, 1 + grid**2, 384]
    writer = CacheWriter(folder, {"encoder": "dinov2-s", "size": 16 * grid, "shape": shape}, count)
    features = torch.randn(len(writer.shards[0]), *shape)
    for shard, rows in enumerate(writer.shards):
        writer.write(
            shard, [(torch.zeros(len(rows), 1), torch.zeros(len(rows)).long(), features[: len(rows)])], []
        )
    writer.finish(["noise"])
    return Cache(folder)


def all_rows(cache: Cache, batch: int, micro_batch: int) -> Batches:
    return Batches(cache, np.arange(len(cache)), batch, micro_batch, 0, train.LABEL_DROPOUT)


def looped_lerp(averages: Iterable[Tensor], weights: Iterable[Tensor], share: float) -> None:
    for average, weight in zip(averages, weights, strict=True):
        average.mul_(1 - share).add_(weight, alpha=share)


def state_of(model: RiT, cache: Cache, device: torch.device, recipe: train.Config) -> State:
    spec = Spec(model.shape, cache.classes, cache.encoder, cache.size, shift=4.9)
    start = Checkpoint(model, spec, cache.stats, None).to(device)
    if recipe.tune == "light":
        train.freeze_matrices(model)
    state = State(start, train.make_optimizers(model, recipe.optimizer, 1e-4), train.EMA_DECAYS)
    state.net = train.distribute(model, recipe.compile, recipe.checkpoint_activations)
    return state


def training(config: Config, device: torch.device, mode: str, folder: Path) -> dict[str, float]:
    gpu = device.type == "cuda"
    model, spec = synthetic(config.train_model or ("xl" if gpu else "s"), config.grid, device)
    batch = 192 if gpu else 8
    cache = fake_cache(folder, 256, config.grid)
    bf16 = mode in BF16_MODES or (gpu and mode == "baseline")  # the official code trains in bfloat16 on a GPU
    recipe = train.Config(bf16=bf16, compile=mode == "compiled")
    state = state_of(model, cache, device, recipe)
    meter = Meter()
    micro_batch = min(train.micro_batch(recipe, spec.shape, device), batch) if gpu else batch
    source = all_rows(cache, batch, micro_batch)
    batches = source.between(0, config.repeats + WARMUP)
    with ExitStack() as stack:
        if mode == "baseline":
            state.optimizers[0].param_groups[0]["fused"] = None
            stack.enter_context(patch.object(torch, "_foreach_lerp_", looped_lerp))
            batches = map(source.draw, range(config.repeats + WARMUP))
        flops = 3 * forward_flops(spec.shape)

        def step() -> None:
            train.update(state, next(batches), 1, recipe, meter)
            meter.end_step()

        return throughput(step, batch, flops, config.repeats, device, bf16)


def sampling_inputs(config: Config, device: torch.device, mode: str) -> tuple[RiT, Any, Tensor, Tensor]:
    model, spec = synthetic(config.sample_model, config.grid, device)
    batch = 32 if device.type == "cuda" else 1
    if mode == "compiled":
        model.compile_blocks()
    z = sample.initial_noise(range(batch), spec.shape, 0).to(device)
    return model, spec, z, torch.arange(batch, device=device)


@torch.no_grad()
def forward(config: Config, device: torch.device, mode: str, _: Path) -> dict[str, float]:
    model, spec, z, y = sampling_inputs(config, device, mode)
    flops = forward_flops(spec.shape)
    bf16 = mode in BF16_MODES
    with devices.autocast(device, bf16):
        return throughput(lambda: model(z, y * 0 + 0.5, y), len(z), flops, config.repeats, device, bf16)


def decoder_for(config: Config, device: torch.device) -> ViTDecoder:
    sizes = (1152, 28, 16, 4096) if config.sample_model == "xl" else (64, 1, 2, 128)
    with device:
        return ViTDecoder(ViTShape(384, config.grid, *sizes)).to(device)


def decoder(config: Config, device: torch.device, mode: str, _: Path) -> dict[str, float]:
    net = decoder_for(config, device)
    x = torch.randn(32 if device.type == "cuda" else 1, 1 + config.grid**2, 384)
    D = net.shape.width
    T = x.shape[1]
    flops = 2 * T * D * (net.shape.depth * (4 * D + 2 * net.shape.inner + 2 * T) + 384 + 768)
    return throughput(lambda: net.pixels(x), len(x), flops, config.repeats, device, bf16=False)


def picture(
    config: Config, device: torch.device, mode: str, _: Path, settings: sample.Settings
) -> dict[str, float]:
    """From noise to pixels at guidance 3.7. The baseline runs both branches at every time, in turn."""
    model, spec, z, y = sampling_inputs(config, device, mode)
    net = model
    pixels = decoder_for(config, device).pixels
    if mode == "baseline":
        settings = replace(settings, interval=(0, 1), bf16=False)
        net = lambda *inputs: torch.cat(list(map(model, *(part.chunk(2) for part in inputs))))  # type: ignore  # noqa: E731
    for guidance in (1, 3.7):  # meet both batch shapes before the clock starts
        sample.generate(
            net, spec, z, y, replace(settings, solver="euler", steps=1, guidance=guidance, interval=(0, 1))
        )
    pixels(z)
    start = clock()
    x, passes = sample.generate(net, spec, z, y, settings)
    pixels(x)
    return {"images": len(z) / (clock() - start), "passes": passes}


def reader(config: Config, device: torch.device, mode: str, folder: Path) -> dict[str, float]:
    cache = fake_cache(folder, 2048, config.grid)
    source = all_rows(cache, batch=192, micro_batch=64)
    seconds = median_seconds(lambda: sum(map(len, source.between(0, 20))), config.repeats)
    return {"images": 20 * 192 / seconds}


def geometry(config: Config, device: torch.device, mode: str, _: Path) -> dict[str, float]:
    from geometry import measure

    x = np.random.default_rng(0).random((10_000, 3 * (16 * config.grid) ** 2), np.float32)
    return {"seconds": median_seconds(lambda: measure(x), 1, warmup=0)}


def neighbours(config: Config, device: torch.device, mode: str, _: Path) -> dict[str, float]:
    from fid import precision_recall

    sets = torch.randn(60_000, 2048, device=device).split(50_000)
    return {"seconds": median_seconds(lambda: precision_recall(*sets), 1, warmup=0)}


MODES = ("baseline", "float32", *BF16_MODES)

CASES: dict[str, tuple[Callable[..., dict[str, float]], tuple[str, ...]]] = {
    "train": (training, MODES),
    "forward": (forward, MODES),
    "reader": (reader, ("eager",)),
    "decoder": (decoder, ("eager",)),
    "picture, Heun 25": (partial(picture, settings=sample.Settings()), ("baseline", "default")),
    "picture, GeoRK2": (partial(picture, settings=sample.Settings(solver="geork2")), ("default",)),
    "geometry": (geometry, ("eager",)),
    "neighbours": (neighbours, ("eager",)),
}


def run_case(name: str, mode: str, config: Config) -> dict[str, Any]:
    with ExitStack() as stack:
        if mode == "baseline":
            stack.enter_context(patch.object(devices, "tune_allocator"))
        device = devices.setup()
        gpu = device.type == "cuda"
        mode = ("compiled" if gpu else "eager") if mode == "default" else mode
        result = CASES[name][0](
            config, device, mode, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        )
    usage = resource.getrusage(resource.RUSAGE_SELF)
    host = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    row = {
        "case": name,
        "mode": mode,
        "peak GB": f"{(torch.cuda.max_memory_allocated() if gpu else host) / 1e9:.1f}",
    }
    images = result.get("images")
    row |= {"images/s": f"{images:.5g}"} if images else {"seconds": f"{result['seconds']:.1f}"}
    if "passes" in result:
        row["passes"] = str(result["passes"])
    if images and "flops" in result:
        row["of matmul rate"] = "{share:.0%} (quartiles {low:.0%} to {high:.0%})".format(**result)
        row["matmul GFLOP/s"] = f"{result['rate'] / 1e9:.0f}"
        peaks = [peak for card, peak in BF16_PEAKS.items() if gpu and card in torch.cuda.get_device_name()]
        row |= {"of bf16 peak": f"{images * result['flops'] / peaks[0]:.0%}"} if peaks else {}
    return row


def time_commands(config: Config) -> list[dict[str, str]]:
    with tempfile.TemporaryDirectory() as folder:
        return list(commands.measure(Path(folder), config.size, partial(matmul_rate, devices.setup())))


def main(config: Config) -> dict[str, Any]:
    errors.require_at_least(1, config, "grid", "repeats")
    names = [name for name in CASES if name.startswith(config.only)]
    with_commands = "commands".startswith(config.only)
    errors.require(names or with_commands, f"--only matches none of: {'; '.join(CASES)}; commands")
    rows = []
    processes = get_context("forkserver")  # which imports torch once for all
    processes.set_forkserver_preload(["torch", "timm"])
    with ProcessPoolExecutor(1, processes, max_tasks_per_child=1) as pool:
        for name in names:
            speeds = {}
            for mode in (mode for mode in CASES[name][1] if mode in config.modes):
                row = pool.submit(run_case, name, mode, config).result()
                speeds[mode] = float(row.get("images/s", "nan"))
                for slow in sorted({"baseline", "float32"} & speeds.keys()):
                    row[f"times {slow}"] = f"{speeds[mode] / speeds[slow]:.2f}"
                rows.append(row)
                cli.say(", ".join(f"{key}: {value}" for key, value in row.items()))
        if with_commands:
            rows += pool.submit(time_commands, config).result()
    report(config.out / "bench.md", rows)
    return {"torch": torch.__version__, "threads": torch.get_num_threads(), "rows": rows}


if __name__ == "__main__":
    cli.run(main, Config, smaller="--grid, or choose smaller models")
