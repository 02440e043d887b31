"""Train RiT on a feature cache (Appendix D.2). `update` is the whole step.

With no flags this is the paper's RiT-XL recipe. The same command resumes.

torchrun --nproc_per_node=8 train.py
python train.py --model s --batch 64 --steps 5000
"""

import math
import re
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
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
from support import checkpoint, cli, devices, memory, official
from support.batches import Batch, Batches, noise_like, split
from support.cache import Cache
from support.checkpoint import Checkpoint, Spec, default_guidance
from support.decoders import PATCH
from support.devices import WORLD, autocast, send, trainable_attention
from support.errors import flag, require, require_at_least
from support.files import exclusive
from support.monitor import FixedLoss, Meter, Monitor
from support.muon import Muon
from support.run import (
    Run,
    State,
    data_of,
    first_code,
    recorded_flags,
    reopen,
    require_same_start,
    restore,
    stored_flags,
    with_recorded_flags,
)

PAPER_EPOCHS = 800
WARMUP_EPOCHS = 5
LABEL_DROPOUT = 0.1  # so that the network also learns "no class", which guidance needs
MAX_GRAD_NORM = 1.0
EMA_DECAYS = {"ema": 0.9999, "ema2": 0.9996}
BETAS = (0.9, 0.95)
MUON_RATE = 5  # as a multiple of --lr
LIGHT_RATE = 10  # as a multiple of the default --lr, since so few weights have to carry the change
LOG_EVERY = 50
RECIPE = ("init_from", "tune", "batch", "seed", "optimizer", "decay", "schedule", "shift", "cls_weight")
INHERITED = ("model", "prediction", "cls", "standardize", "label_std")  # flags that a source settles
FIXED = (*INHERITED, *RECIPE, "held_out")  # these flags hold for a run's life


@dataclass
class Config:
    cache: Path = Path("cache")
    out: Path = Path("out/run")
    model: str = "xl"
    """nano, xs, s, b, l or xl."""
    init_from: str | None = None
    """Fine-tune a run, an official .pth, or rit-xl."""
    tune: Literal["all", "light"] = "all"
    """light trains only the source's biases, norms and class embeddings, in a quarter of the memory."""
    stats: Path | None = None
    """An official checkpoint's normalization_stats.pt, instead of a download."""
    decoder: Path | None = None
    """The run's decoder. It replaces the one that the run has. Default: a copy of the cache's."""
    steps: int | None = None
    epochs: int | None = None
    """Default: 800, or the length that a resumed run was given."""
    batch: int = 1536
    """Images in an update, over all processes."""
    micro_batch: int | None = None
    """Images in a forward pass; the rest is accumulated. Default: what should fit in memory."""
    checkpoint_activations: bool = False
    """Recompute activations in the backward pass: far less memory for a third more work."""
    lr: float | None = None
    """Default: the paper's 5e-5 x batch / 256, but at least 1e-4. More if narrow, or with --tune light."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon learns faster in short runs. Its matrices get 5 times --lr. The paper uses AdamW."""
    decay: bool = False
    """Lower the learning rate to zero over the second half. The paper holds it constant."""
    seed: int = 0
    held_out: int | None = None
    """Keep at least this many images out of training, up to half. Default: about one in 50."""
    save_every: int = 1000
    save_minutes: float = 15
    """Also save when this long has passed since the last save."""
    keep_every: int | None = None
    """Steps between snapshots of the averaged weights, which stay in the run's snapshots/ folder."""
    eval_every: int = 500
    """Steps between validation losses and previews."""
    wandb: str | None = None
    """Also log the metrics and previews to this Weights & Biases project."""
    guidance: float | None = None
    """The run's default for sampling. Default: 3.7 with 1,000 classes, else 2."""
    bf16: bool = True
    """Use bfloat16 where the GPU or CPU has it."""
    compile: bool = field(default_factory=devices.compiles_by_default)
    """Default: on with CUDA, from Ampere cards on, where Triton can build its kernels."""
    prediction: Literal["x", "v"] = "x"
    schedule: Literal["shifted", "logit_normal"] = "shifted"
    shift: float | None = None
    """The time shift. Default: sqrt(N C / 4096)."""
    cls_weight: float = 0.2
    cls: bool = True
    """Model the [CLS] token along with the patches."""
    standardize: bool = True
    label_std: float | None = None
    """Initial scale of the class embeddings. Default: the paper's 0.02, but 1 for nano and xs, whose runs
    are too short to learn their classes from so faint a start."""

    def defaults(self) -> "Config":
        """What an omitted flag stands for: if there is a run at --out, the run's own."""
        return with_recorded_flags(Config(), self.out)


def update(state: State, batches: list[Batch], lr_share: float, config: Config, meter: Meter) -> None:
    """One step, on a batch that comes in parts which fit in memory."""
    spec = state.spec
    cls_weight = config.cls_weight if spec.shape.cls else 0
    for batch in batches:
        x = state.stats.standardize(send(batch.features, state.device))  # (B, 1+N, C), Sec. 3.1
        y = send(batch.y, state.device)  # (B,), with some labels dropped to "no class"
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
        with autocast(state.device, config.bf16):  # for Muon's matrix products
            optimizer.step()
    state.model.zero_grad()
    state.step += 1
    for name, decay in EMA_DECAYS.items():
        move_average(state.averages[name], state.model, decay, state.step)
    meter.end_step()


@torch.no_grad()
def move_average(average: RiT, model: RiT, decay: float, step: int) -> None:
    # Not in the paper: without this warm-up, 2,000 steps would average to 82% initial weights.
    decay = min(decay, step / (step + 9))
    pairs = zip(average.parameters(), model.parameters(), strict=True)
    means, weights = zip(*[(mean, weight) for mean, weight in pairs if weight.requires_grad], strict=True)
    torch._foreach_lerp_(means, weights, 1 - decay)


@dataclass
class Plan:
    steps: int
    lr: float
    warmup: int


def loop(
    state: State, upcoming: Iterable[list[Batch]], plan: Plan, config: Config, run: Run, monitor: Monitor
) -> None:
    with run.guarded(), cli.progress("train", plan.steps, state.step) as bar:
        for step, batches in enumerate(upcoming, start=state.step + 1):
            lr_share = lr_factor(state.step, plan.steps, plan.warmup, config.decay)
            update(state, batches, lr_share, config, monitor.meter)
            bar.update()
            evaluate = step % config.eval_every == 0 or step == plan.steps
            if evaluate or step % LOG_EVERY == 0 or run.scheduled(step):
                monitor.log(evaluate)
                bar.set_postfix(loss=f"{monitor.last['loss']:.4f}", refresh=False)
            if run.due(step):
                monitor.check()
                run.save()
            if evaluate and step < plan.steps:
                monitor.show()
            if run.stopping:
                break


def lr_factor(step: int, steps: int, warmup: int, decay: bool) -> float:
    """A linear warm-up, then 1. With `decay`, it falls to 0 over the second half."""
    return min((step + 1) / warmup, 2 * (1 - step / steps) if decay else 1, 1)


def default_lr(batch: int, width: int) -> float:
    """The paper's rule for L and XL. It would stall at a small batch, and narrow layers want larger steps."""
    return max(5e-5 * batch / 256, 1e-4) * max(1024 / width, 1)


def make_plan(config: Config, stored: dict[str, Any], images: int, width: int) -> Plan:
    """Each value is the one asked for, else the one that a resumed run had, else the recipe's."""
    epoch = images / config.batch  # in steps
    asked = math.ceil(config.epochs * epoch) if config.epochs else config.steps
    steps = asked or stored.get("steps") or math.ceil(PAPER_EPOCHS * epoch)
    boost = LIGHT_RATE if config.tune == "light" else 1
    lr = config.lr or stored.get("lr") or boost * default_lr(config.batch, width)
    warmup = stored.get("warmup") or math.ceil(min(max(WARMUP_EPOCHS * epoch, 100), steps / 10))
    return Plan(steps, lr, warmup)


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


def distribute(model: RiT, compile: bool, checkpoint_activations: bool) -> nn.Module:
    """The model as a step calls it, with its gradients averaged over all processes."""
    model.checkpoint_activations = checkpoint_activations
    if compile:
        model.compile_blocks()
    if WORLD == 1:
        return model
    torch._dynamo.config.optimize_ddp = False  # it would cut each compiled block into pieces
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def from_scratch(config: Config, cache: Cache) -> Checkpoint:
    grid = cache.size // PATCH
    shape = Shape(cache.channels, grid, len(cache.classes), **SIZES[config.model], cls=config.cls)
    shift = config.shift or flow.shift_for(grid**2, cache.channels)
    guidance = default_guidance(cache.classes)
    spec = Spec(shape, cache.classes, cache.encoder, cache.size, shift, config.prediction, guidance)
    stats = cache.stats if config.standardize else cache.stats.neutral()
    label_std = config.label_std or (1.0 if config.model in ("nano", "xs") else 0.02)
    return Checkpoint(RiT(shape, label_std), spec, stats, None)


def fine_tuned(name: str, config: Config, cache: Cache, device: torch.device) -> Checkpoint:
    """The source's averaged weights and its statistics, with a label table for the cache's classes."""
    if name == "rit-xl":  # refuse now what would be refused after the download
        check_source(checkpoint.official_spec(official.XL), config, cache)
        micro_batch(config, official.XL, device)
        memory.require_disk(official.XL, config.tune, config.out, official.missing_bytes())
    source = checkpoint.load_together(name, "ema", config.stats)
    check_source(source.spec, config, cache)
    source.spec.shift = config.shift or source.spec.shift
    return checkpoint.with_classes(source, cache.classes)


def check_source(old: Spec, config: Config, cache: Cache) -> None:
    mismatch = f"{old.encoder} at size {old.size}, but the cache has {cache.encoder} at {cache.size}"
    require((old.encoder, old.size) == (cache.encoder, cache.size), f"{config.init_from} models {mismatch}")
    for key in INHERITED:
        allowed = getattr(type(config), key), old.flags().get(key)  # left out, or the source's own
        require(getattr(config, key) in allowed, f"{flag(key)} comes from --init-from. Leave it out")


def freeze_matrices(model: RiT) -> None:
    """DiffFit's way to fine-tune (Xie et al., 2023), without its extra scale factors."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.ndim == 1 or name == "labels")


def micro_batch(config: Config, shape: Shape, device: torch.device) -> int:
    each = memory.image_bytes(shape, device, config.checkpoint_activations, config.bf16, config.compile)
    fitting = memory.images_that_fit(memory.fixed_bytes(shape, config.tune), each, device)
    return min(config.micro_batch or fitting, math.ceil(config.batch / WORLD))


def preview(state: State, bf16: bool, indices: Sequence[int], labels: list[int], solver: str) -> Tensor:
    averaged = Checkpoint(state.averages["ema"], state.spec, state.stats, None)
    settings = sample.Settings(solver=solver, steps=10, bf16=bf16)
    return sample.draw(averaged, indices, labels, settings)[0]


def check(config: Config) -> None:
    require_at_least(1, config, "steps", "epochs", "micro_batch", "save_every", "keep_every", "eval_every")
    require_at_least(0, config, "seed", "held_out", "guidance", "cls_weight")
    require_at_least(1e-9, config, "lr", "shift", "label_std", "save_minutes")
    require_at_least(WORLD, config, "batch")
    require(
        not config.wandb or find_spec("wandb"), "--wandb needs `pip install wandb`. --wandb None turns it off"
    )
    require(config.model in SIZES, f"unknown model '{config.model}'. Choose from {', '.join(SIZES)}")
    require(not (config.steps and config.epochs), "give --steps or --epochs, not both")
    require(config.init_from or not config.stats, "--stats is for --init-from an official checkpoint")
    require(config.init_from or config.tune == "all", "--tune light needs weights to start from: --init-from")
    require(
        config.optimizer == "adamw" or config.tune == "all", "--tune light leaves Muon no matrix to train"
    )


@exclusive("out")
def main(config: Config) -> dict[str, Any]:
    check(config)
    stored = stored_flags(config.out)
    if recorded_flags(config.out) and not stored:
        require_same_start(config)
    device = devices.setup(thrifty=config.checkpoint_activations)
    cache = Cache(config.cache)
    torch.manual_seed(config.seed)
    if stored:
        start = reopen(config, FIXED, cache)
    elif config.init_from:
        start = fine_tuned(config.init_from, config, cache, device)
    else:
        start = from_scratch(config, cache)
    if config.guidance is not None:
        start.spec.guidance = config.guidance
    if config.tune == "light":
        freeze_matrices(start.model)
    at_a_time = micro_batch(config, start.spec.shape, device)
    start = start.to(device)

    data = data_of(stored, cache, config.held_out)
    rows, held_out = split(cache, data["cache_id"], data["least_held_out"])
    batches = Batches(cache, rows, held_out, config.batch, at_a_time, config.seed, LABEL_DROPOUT)
    plan = make_plan(config, stored, len(rows), start.spec.shape.width)
    state = State(start, make_optimizers(start.model, config.optimizer, plan.lr), EMA_DECAYS)
    state.net = distribute(state.model, config.compile, config.checkpoint_activations)
    if stored:
        restore(state, config.out, plan.steps, plan.lr != stored["lr"])
    if state.step < plan.steps:
        memory.require_disk(start.spec.shape, config.tune, config.out)

    code = first_code(stored.get("code", []), config.out)
    run = Run(config.out, state, asdict(config) | asdict(plan) | data | {"code": code})
    decoder = run.begin(cache, start.decoder, asdict(config))
    loss = FixedLoss(state, batches, config.cls_weight, config.bf16)
    monitor = Monitor(config.out, loss, partial(preview, state, config.bf16), decoder)
    monitor.announce(plan.steps, plan.lr)
    if config.wandb and devices.RANK == 0:
        with monitor.optional("wandb"):
            monitor.track(config.wandb, run.training)
    loop(state, batches.between(state.step, plan.steps), plan, config, run, monitor)
    return monitor.finish() | {"out": config.out}


if __name__ == "__main__":
    cli.run(main, Config)
