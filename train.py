"""Train RiT on a feature cache (Appendix D.2). `update` is the whole step.

With no flags this is the paper's RiT-XL recipe. The same command resumes.

torchrun --nproc_per_node=8 train.py
python train.py --model s --batch 64 --steps 5000
"""

import math
import re
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

import flow
import sample
from model import SIZES, RiT, Shape
from support import checkpoint, cli, decoders, devices, memory, official
from support.batches import Batch, Batches, noise_like
from support.cache import Cache
from support.checkpoint import Checkpoint, Spec
from support.devices import WORLD, autocast, send, trainable_attention
from support.errors import flag, require, require_at_least
from support.monitor import Meter, Monitor
from support.muon import Muon
from support.run import Plan, Run, State

PAPER_EPOCHS = 800
WARMUP_EPOCHS = 5
LABEL_DROPOUT = 0.1  # so that the network also learns "no class", which guidance needs
MAX_GRAD_NORM = 1.0
EMA_DECAYS = {"ema": 0.9999, "ema2": 0.9996}
BETAS = (0.9, 0.95)
MUON_RATE = 5  # as a multiple of --lr
LIGHT_RATE = 10  # as a multiple of the default --lr, since so few weights have to carry the change
COMPILE_FROM = 4e12  # weights x tokens over a whole run, which is about 3 minutes on 2 CPU cores


@dataclass
class Config(cli.Flags):
    # Data and folder

    cache: Path = Path("cache")
    """The encoded images."""
    out: Path = Path("out/run")
    """The run's folder. If it resumes, omitted flags come from it."""
    init_from: str | None = None
    """Fine-tune a run, an official .pth, or rit-xl."""
    tune: Literal["all", "light"] = "all"
    """light trains only the source's biases, norms and class embeddings, in a quarter of the memory."""
    stats: Path | None = None
    """An official checkpoint's normalization_stats.pt, instead of a download."""
    decoder: Path | None = None
    """The run's decoder. It replaces the one that the run has. Default: a copy of the cache's."""
    held_out: int | None = None
    """Keep at least this many images out of training, up to half. Default: about one in 50."""

    # The paper's recipe

    model: str = "xl"
    """nano, xs, s, b, l or xl."""
    steps: int | None = None
    epochs: int | None = None
    """Default: 800, or the length that a resumed run was given."""
    batch: int = 1536
    """Images in an update, over all processes."""
    lr: float | None = None
    """Default: the paper's 5e-5 x batch / 256, but at least 1e-4. More if narrow, or with --tune light."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon learns faster in short runs. Its matrices get 5 times --lr. The paper uses AdamW."""
    decay: bool = False
    """Lower the learning rate to zero over the second half. The paper holds it constant."""
    shift: float | None = None
    """The time shift. Default: sqrt(N C / 4096)."""
    label_std: float | None = None
    """Initial scale of the class embeddings. Default: the paper's 0.02, but 1 for nano and xs, whose runs
    are too short to learn their classes from so faint a start."""
    guidance: float | None = None
    """The run's default for sampling. Default: 3.7 with 1,000 classes, else 2."""
    interval: tuple[float, float] | None = None
    """The times between which that guidance acts. Default: the paper's 0.1 0.98."""
    seed: int = 0

    # Its ablations

    prediction: Literal["x", "v"] = "x"
    """What the network outputs: the clean features, or the velocity."""
    schedule: Literal["shifted", "logit_normal"] = "shifted"
    cls_weight: float = 0.2
    cls: bool = True
    """Model the [CLS] token along with the patches."""
    standardize: bool = True

    # The machine and logging

    micro_batch: int | None = None
    """Images in a forward pass; the rest is accumulated. Default: what should fit in memory."""
    checkpoint_activations: bool = False
    """Recompute activations in the backward pass: far less memory for a third more work."""
    bf16: bool = True
    """Use bfloat16 where the GPU or CPU has it."""
    compile: bool = field(default_factory=partial(devices.can_compile, "cuda", "cpu"))
    """Default: on if the machine can, and the run is long enough to repay the wait."""
    save_every: int = 1000
    save_minutes: float = 15
    """Also save when this long has passed since the last save."""
    keep_every: int | None = None
    """Steps between snapshots of the averaged weights, which stay in the run's snapshots/ folder."""
    eval_every: int = 500
    """Steps between validation losses and previews."""
    wandb: str | None = None
    """Also log the metrics and previews to this Weights & Biases project."""


def update(state: State, batches: list[Batch], lr_share: float, config: Config, meter: Meter) -> None:
    """One step, on a batch that comes in parts which fit in memory."""
    spec = state.spec
    cls_weight = config.cls_weight if spec.shape.cls else 0
    state.net.train()  # here alone, so that a fork's dropout stays out of validation and sampling
    torch.manual_seed(batches[0].seeds[0] + 1)  # for such a fork: it follows the seed, step and process
    for batch in batches:
        x = state.stats.standardize(send(batch.features, state.device))  # (B, 1+N, C), Sec. 3.1
        y = flow.condition(send(batch.labels, state.device), partial(flow.Real, x, batch.rows))
        y = flow.without_condition(y, send(batch.dropped, state.device), spec.shape.classes)
        t = send(flow.training_times(batch.u, spec.shift, config.schedule), state.device)  # (B,), Sec. 3.3
        noise = noise_like(x, batch.seeds)
        sync = WORLD == 1 or batch is batches[-1]  # gradients cross the network once a step
        with nullcontext() if sync else state.net.no_sync(), trainable_attention(state.device, x.shape[1]):
            with autocast(state.device, config.bf16):
                loss = flow.flow_loss(state.net, x, y, t, noise, cls_weight, spec.prediction)
            (batch.share * loss).backward()
        meter.add(batch.share, loss=loss)  # a new loss term is logged by naming it here
    meter.add(grad_norm=nn.utils.clip_grad_norm_(state.model.parameters(), MAX_GRAD_NORM))
    for optimizer in state.optimizers:
        for group in optimizer.param_groups:
            group["lr"] = lr_share * group.setdefault("initial_lr", group["lr"])
        with autocast(state.device, config.bf16 and isinstance(optimizer, Muon)):  # for its matrix products
            optimizer.step()
    state.model.zero_grad()
    state.net.eval()
    state.step += 1
    for name, decay in EMA_DECAYS.items():
        move_average(state.averages[name], state.model, decay, state.step)


@torch.no_grad()
def move_average(average: RiT, model: RiT, decay: float, step: int) -> None:
    # Not in the paper: without this warm-up, 2,000 steps would average to 82% initial weights.
    decay = min(decay, step / (step + 9))
    pairs = zip(average.parameters(), model.parameters(), strict=True)
    means, weights = zip(*[(mean, weight) for mean, weight in pairs if weight.requires_grad], strict=True)
    torch._foreach_lerp_(means, weights, 1 - decay)
    for copy, buffer in zip(average.buffers(), model.buffers(), strict=True):  # such as a batch norm's
        copy.copy_(buffer)


def lr_factor(step: int, plan: Plan) -> float:
    """A linear warm-up from step 1, then a constant. With `decay`, it falls to 0 over the second half."""
    falling = 2 * (1 - (step - 1) / plan.steps) if plan.decay else 1
    return min(step / plan.warmup, falling, 1)


def default_lr(batch: int, width: int) -> float:
    """The paper's rule for L and XL. It would stall at a small batch, and narrow layers want larger steps."""
    return max(5e-5 * batch / 256, 1e-4) * max(1024 / width, 1)


def make_plan(config: Config, images: int, width: int) -> Plan:
    epoch = images / config.batch  # in steps
    steps = config.steps or math.ceil((config.epochs or PAPER_EPOCHS) * epoch)
    boost = LIGHT_RATE if config.tune == "light" else 1
    lr = config.lr or boost * default_lr(config.batch, width)
    warmup = math.ceil(min(max(WARMUP_EPOCHS * epoch, 100), steps / 10))
    return Plan(steps, lr, warmup, config.decay)


def make_optimizers(model: RiT, kind: str, lr: float) -> Optimizer | list[Optimizer]:
    """Any of torch.optim's will do, or a list of them: each follows the schedule, and is saved."""
    adamw = partial(torch.optim.AdamW, lr=lr, betas=BETAS, weight_decay=0, fused=True)
    if kind == "adamw":
        return adamw(model.parameters())
    # Muon takes the attention, MLP and input matrices. Embeddings, modulation and heads stay with AdamW.
    named = dict(model.named_parameters())
    inner = [name for name, p in named.items() if p.ndim == 2 and re.search(r"attn|mlp|_in\.", name)]
    matrices = [named[name] for name in inner]
    rest = [named[name] for name in named if name not in inner]
    return [adamw(rest), Muon(matrices, lr=MUON_RATE * lr)]


def is_long(shape: Shape, images: int) -> bool:
    return memory.parameters(shape) * shape.grid**2 * images >= COMPILE_FROM


def distribute(model: RiT, compile: bool, checkpoint_activations: bool) -> nn.Module:
    """The model as a step calls it, with its gradients averaged over all processes."""
    model.checkpoint_activations = checkpoint_activations
    if compile:
        devices.forgive_compiler()
        model.compile_blocks()
    if WORLD == 1:
        return model
    torch._dynamo.config.optimize_ddp = False  # it would cut each compiled block into pieces
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def from_scratch(config: Config, cache: Cache) -> Checkpoint:
    grid = math.isqrt(cache.tokens - 1)
    shape = Shape(cache.channels, grid, len(cache.classes), **SIZES[config.model], cls=config.cls)
    shift = config.shift or flow.shift_for(grid**2, cache.channels)
    guidance = checkpoint.default_guidance(cache.classes)
    spec = Spec(shape, cache.classes, cache.encoder, cache.size, shift, config.prediction, guidance)
    stats = cache.stats if config.standardize else cache.stats.neutral()
    label_std = config.label_std or (1.0 if config.model in ("nano", "xs") else 0.02)
    return Checkpoint(RiT(shape, label_std), spec, stats, None)


def starting_point(config: Config, cache: Cache, device: torch.device) -> Checkpoint:
    """Random weights, or a source's averaged ones with its statistics and the cache's classes."""
    if not config.init_from:
        return from_scratch(config, cache)
    if config.init_from == "rit-xl":  # refuse now what would be refused after the download
        decoder = config.decoder or decoders.first_in(cache.folder)
        released = checkpoint.foresee_released("ema", decoder)
        check_source(released, released.flags() | {"standardize": True}, config, cache)
        micro_batch(config, official.XL, device)
        memory.require_disk(official.XL, config.tune, config.out, official.missing_bytes("ema", not decoder))
    source = checkpoint.load_together(config.init_from, "ema", config.stats, tuning=True)
    check_source(source.spec, source.flags(), config, cache)
    if source.step and not source.split:
        cli.say(f"{config.init_from} has no record of its images, so it may have trained on held-out ones")
    source.spec.shift = config.shift or source.spec.shift
    return checkpoint.with_classes(source, cache.classes)


def check_source(spec: Spec, settled: dict[str, Any], config: Config, cache: Cache) -> None:
    mismatch = f"{spec.encoder} at size {spec.size}, but the cache has {cache.encoder} at {cache.size}"
    require((spec.encoder, spec.size) == (cache.encoder, cache.size), f"{config.init_from} models {mismatch}")
    for name, value in (settled | {"label_std": None}).items():
        agrees = not config.gave(name) or getattr(config, name) == value
        require(agrees, f"{flag(name)} comes from --init-from. Leave it out")


def freeze_matrices(model: RiT, fresh: Sequence[str] = ()) -> None:
    """DiffFit's way to fine-tune (Xie et al., 2023), without its extra scale factors."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.ndim == 1 or name == "labels")
        require(
            parameter.requires_grad or name not in fresh, f"--tune light would never train the new {name}"
        )


def micro_batch(config: Config, shape: Shape, device: torch.device) -> int:
    each = memory.image_bytes(shape, device, config.checkpoint_activations, config.bf16, config.compile)
    fitting = memory.images_that_fit(memory.fixed_bytes(shape, config.tune), each, device)
    return min(config.micro_batch or fitting, math.ceil(config.batch / WORLD))


def preview(run: Run, indices: Sequence[int], labels: list[int], solver: str) -> Tensor:
    settings = sample.Settings(solver=solver, steps=10, bf16=run.config.bf16)
    return sample.draw(run.averaged(), indices, labels, settings)[0]


def check(config: Config) -> None:
    require_at_least(1, config, "steps", "epochs", "micro_batch", "save_every", "keep_every", "eval_every")
    require_at_least(0, config, "seed", "held_out", "guidance", "cls_weight")
    require_at_least(1e-9, config, "lr", "shift", "label_std", "save_minutes")
    require_at_least(WORLD, config, "batch")
    sample.Settings(interval=config.interval).check()
    known = config.model in SIZES or config.init_from
    require(known, f"unknown model '{config.model}'. Choose from {', '.join(SIZES)}")
    require(not (config.steps and config.epochs), "give --steps or --epochs, not both")
    require(config.init_from or not config.stats, "--stats is for --init-from an official checkpoint")
    if config.tune == "light":
        require(config.init_from, "--tune light needs weights to start from: --init-from")
        require(config.optimizer == "adamw", "--tune light leaves Muon no matrix to train")
    if config.wandb:
        require(find_spec("wandb"), "--wandb needs `pip install wandb`. --wandb None turns it off")


def main(config: Config) -> dict[str, Any]:
    with Run.open(config) as run:  # locks the folder, and refuses flags that contradict it
        config = run.config  # if it resumes, with its own flags in place of omitted ones
        check(config)
        device = devices.setup(thrifty=config.checkpoint_activations)
        cache = Cache(config.cache)
        torch.manual_seed(config.seed)

        start = run.reopen(cache) or starting_point(config, cache, device)
        rows = run.choose_split(cache, start.split).training
        plan = make_plan(config, len(rows), start.spec.shape.width)
        config.compile &= "compile" in config.typed or is_long(start.spec.shape, plan.steps * config.batch)
        at_a_time = micro_batch(config, start.spec.shape, device)
        batches = Batches(cache, rows, config.batch, at_a_time, config.seed, LABEL_DROPOUT)

        start = start.to(device)
        if config.tune == "light":
            freeze_matrices(start.model, start.fresh)
        state = State(start, make_optimizers(start.model, config.optimizer, plan.lr), EMA_DECAYS)
        run.begin(state, plan, cache)  # loads the last save, if there is one
        state.net = distribute(state.model, config.compile, config.checkpoint_activations)
        monitor = Monitor(run, batches, partial(preview, run))

        for step, parts in enumerate(batches.between(state.step, plan.steps), start=state.step + 1):
            update(state, parts, lr_factor(step, plan), config, monitor.meter)
            monitor.log(step)
            if run.due(step):
                monitor.check()  # refuses ruined weights
                run.save(step)
            monitor.preview(step)
            if run.stopping:
                break
        return monitor.finish()  # or, if a signal stopped the run, exit with its status


if __name__ == "__main__":
    cli.run(main, Config)
