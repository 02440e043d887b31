"""Train RiT on a feature cache. With no flags this is the paper's RiT-XL recipe; the same command resumes.

torchrun --nproc_per_node=8 train.py
python train.py --model s --batch 64 --steps 5000
"""

import math
import re
import signal
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from threading import Event
from typing import Any, Literal

import torch

import checkpoint
import decoders
import flow
import released
import runtime
from checkpoint import PAPER_GUIDANCE, STATE, Checkpoint, Spec
from data import VARIANCE_EPS, Cache, Stats
from model import SIZES, RiT, Shape
from monitor import Monitor, split
from optimizer import Optimizer, lr_factor
from runtime import RANK, WORLD, reading, require, require_at_least, say, write_tensors
from trainer import Batch, Objective, Trainer, draw, fitting_micro_batch

PAPER_EPOCHS, WARMUP_EPOCHS, LOG_EVERY = 800, 5, 50
INHERITED = ("model", "prediction", "cls", "standardize", "label_std")  # fine-tuning takes these from its source
# These hold for a run's life.
FIXED = (*INHERITED, "init_from", "batch", "seed", "optimizer", "decay", "schedule", "shift", "cls_weight")
MUON_RATE = 5  # as a multiple of --lr


@dataclass
class Config:
    cache: Path = Path("cache")
    out: Path = Path("out/run")
    model: str = "xl"
    """nano, xs, s, b, l or xl."""
    init_from: str | None = None
    """Fine-tune a run, an official .pth, or rit-xl."""
    stats: Path | None = None
    """An official checkpoint's normalization_stats.pt, instead of a download."""
    decoder: Path | None = None
    """A decoder for the previews, instead of the cache's or the released one."""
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
    """Default: the paper's 5e-5 x batch / 256, but at least 1e-4, and more for narrow models."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """Muon learns faster in short runs. Its matrices get 5 times --lr. The paper uses AdamW."""
    decay: bool = False
    """Lower the learning rate to zero over the second half. The paper holds it constant."""
    seed: int = 0
    save_every: int = 1000
    eval_every: int = 500
    """Steps between validation losses and previews."""
    guidance: float | None = None
    """The run's default for sampling. Default: 3.7 with 1,000 classes, else 2."""
    bf16: bool = True
    """Use bfloat16 where the GPU or CPU has it."""
    compile: bool = field(default_factory=runtime.compiles_by_default)
    """Default: on with CUDA, from Ampere cards on."""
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


def check(config: Config) -> None:
    require_at_least(1, config, "steps", "epochs", "micro_batch", "save_every", "eval_every")
    require_at_least(0, config, "seed", "guidance", "cls_weight")
    require_at_least(1e-9, config, "lr", "shift", "label_std")
    require_at_least(WORLD, config, "batch")
    require(config.model in SIZES, f"unknown model '{config.model}'. Choose from {', '.join(SIZES)}")
    require(not (config.steps and config.epochs), "give --steps or --epochs, not both")
    require(config.init_from or not config.stats, "--stats is for --init-from an official checkpoint")
    ours = runtime.is_vacant(config.out) or (config.out / "run.json").exists()
    require(ours, f"{config.out} holds other files. Choose another --out")


def from_scratch(config: Config, cache: Cache) -> Checkpoint:
    grid = cache.size // decoders.PATCH
    shape = Shape(cache.channels, grid, len(cache.classes), **SIZES[config.model], cls=config.cls)
    shift = config.shift or flow.shift_for(grid**2, cache.channels)
    spec, stats = Spec(shape, cache.classes, cache.encoder, cache.size, shift, config.prediction), cache.stats
    if not config.standardize:
        stats = Stats(torch.zeros_like(stats.mean), torch.full_like(stats.var, 1 - VARIANCE_EPS))
    label_std = config.label_std or (1.0 if config.model in ("nano", "xs") else 0.02)
    return Checkpoint(RiT(shape, label_std), spec, stats, None)


def fine_tuned(name: str, config: Config, cache: Cache) -> Checkpoint:
    """The source's averaged weights and its statistics, with a label table for the cache's classes."""
    source = checkpoint.load(name, "ema", config.stats)
    old, weights = source.spec, {key: value.clone() for key, value in source.model.state_dict().items()}
    same = (old.encoder, old.size) == (cache.encoder, cache.size)
    require(same, f"{name} models {old.encoder} at size {old.size}, but the cache has {cache.encoder} at {cache.size}")
    for key in INHERITED:
        agrees = getattr(config, key) == getattr(Config, key)
        agrees |= key == "model" and SIZES[config.model].items() <= asdict(old.shape).items()
        require(agrees, f"--{key.replace('_', '-')} comes from --init-from. Leave it out")
    # A class the source knows keeps its row. A new one starts near "no class", as far off as trained rows are.
    table, null = weights["labels"], weights["labels"][-1]
    known = dict(zip(old.classes, table[:-1], strict=True))
    rows = [known.get(c, null + (table[:-1] - null).std() * torch.randn_like(null)) for c in cache.classes]
    weights["labels"] = torch.stack([*rows, null])
    shape = replace(old.shape, classes=len(cache.classes))
    spec = replace(old, shape=shape, classes=cache.classes, shift=config.shift or old.shift)
    return Checkpoint(RiT.from_weights(shape, weights), spec, source.stats, source.decoder)


def resumed(config: Config, cache: Cache) -> tuple[Checkpoint, dict[str, Any]]:
    spec, before = checkpoint.read_run(config.out)
    before = asdict(Config()) | before  # a stored run that lacks a flag was trained with its default
    changes = [
        f"{key} {before[key]}, not {getattr(config, key)}" for key in FIXED if before[key] != getattr(config, key)
    ]
    if before["cache_id"] != cache.info["id"]:
        other = f"{spec.encoder} at size {spec.size}, not {cache.encoder} at size {cache.size}"
        same = (spec.encoder, spec.size) == (cache.encoder, cache.size)
        changes.append("a cache of " + (f"other images than {cache.folder}" if same else other))
    require(not changes, f"{config.out} was trained with {'; '.join(changes)}. Match that, or choose another --out")
    return Checkpoint(RiT(spec.shape), spec, Stats.load(config.out), None), before


def default_lr(batch: int, width: int) -> float:
    """The paper's rule for L and XL. It would stall at a small batch, and narrow layers want larger steps."""
    return max(5e-5 * batch / 256, 1e-4) * max(1024 / width, 1)


def make_optimizer(model: RiT, kind: str, lr: float) -> Optimizer:
    """Muon takes the attention, MLP and input matrices. Embeddings, modulation and the heads stay with AdamW."""
    inner = [p for name, p in model.named_parameters() if p.ndim == 2 and re.search(r"attn|mlp|_in\.", name)]
    return Optimizer(model, lr, inner if kind == "muon" else [], muon_lr=MUON_RATE * lr)


def open_run(config: Config, start: Checkpoint, training: dict[str, Any], resuming: bool) -> decoders.Decoder | None:
    """Write all of the run but its weights. The first process gets the decoder for the previews."""
    spec, own = start.spec, config.out / decoders.FILE
    candidates = own if resuming else None, config.cache / decoders.FILE, start.decoder
    path = config.decoder or next((path for path in candidates if path and path.exists()), None)
    decoder = released.find_decoder(path, spec.encoder, spec.size, "previews") if RANK == 0 else None
    runtime.barrier()  # every process has looked at the folder before anything in it changes
    if RANK == 0:
        checkpoint.write_run(config.out, spec, start.stats, training)
        if path is None:
            own.unlink(missing_ok=True)  # from an attempt that never saved
        elif decoder and path != own:
            decoder.save(own, spec.encoder)
    return decoder


def loop(
    trainer: Trainer, batches: Iterable[list[Batch]], monitor: Monitor | None, config: Config, warmup: int
) -> dict[str, float]:
    """Update, log and save until the last step or SIGTERM. Returns the last record."""
    assert config.steps and config.lr
    steps, terminated, stop = config.steps, Event(), False
    handler = signal.signal(signal.SIGTERM, lambda *_: terminated.set())
    recent: list[torch.Tensor] = []
    record: dict[str, float] = {}
    saving: Future[None] | None = None
    with runtime.progress("train", steps, trainer.step) as bar, ThreadPoolExecutor(1) as saver:
        for batch in batches:
            share = lr_factor(trainer.step, steps, warmup, config.decay)
            recent.append(trainer.update(batch, config.batch, share))
            bar.update()
            step, stop = trainer.step, bool(runtime.total(torch.tensor(float(terminated.is_set()))))
            save = stop or step == steps or step % config.save_every == 0
            evaluate = step == steps or (step % config.eval_every == 0 and not stop)
            if not (save or evaluate or step % LOG_EVERY == 0):
                continue
            # A NaN anywhere since the last look shows in these means, on every process, before it can be saved.
            loss, norm = (runtime.total(torch.stack(recent).mean(0)) / WORLD).tolist()
            advice = "Nothing of it was saved. Run again with a lower --lr"
            require(math.isfinite(loss + norm), f"the loss or its gradient became non-finite by step {step}. {advice}")
            record, recent = {"step": step, "loss": loss, "grad_norm": norm, "lr": config.lr * share}, []
            bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
            if monitor:  # the first process
                monitor.log(record, evaluate)
                if saving and (save or saving.done()):
                    saving.result()  # raises if the disk filled up
                if save:
                    saving = saver.submit(write_tensors, config.out / STATE, trainer.state(), record)
                    if trainer.parameters[0].is_cpu or stop or step == steps:  # only a GPU's state is a copy
                        saving.result()
            if stop:
                break
    signal.signal(signal.SIGTERM, handler)
    runtime.barrier()
    if stop and trainer.step < steps:
        say(f"terminated: saved step {trainer.step}. The same command resumes")
        sys.exit(128 + signal.SIGTERM)
    return record


def main(config: Config) -> dict[str, Any]:
    check(config)
    device, cache, before = runtime.setup(), Cache(config.cache), dict[str, Any]()
    torch.manual_seed(config.seed)
    if (config.out / STATE).exists():
        start, before = resumed(config, cache)
    else:
        start = fine_tuned(config.init_from, config, cache) if config.init_from else from_scratch(config, cache)
        start.spec.guidance = PAPER_GUIDANCE if len(cache.classes) == 1000 else 2.0
    model, spec = start.model.to(device), start.spec
    spec.guidance = spec.guidance if config.guidance is None else config.guidance
    model.checkpoint_activations = config.checkpoint_activations
    objective = Objective(spec, start.stats.to(device), config.schedule, config.cls_weight, config.bf16)
    lr = config.lr or before.get("lr") or default_lr(config.batch, spec.shape.width)
    trainer = Trainer(model, objective, make_optimizer(model, config.optimizer, lr), config.compile)
    record: dict[str, Any] = {}
    if before:
        with reading(config.out / STATE, "this run's checkpoint"):
            record = trainer.restore(config.out / STATE)

    rows, held_out = split(cache.labels)
    epoch = len(rows) / config.batch
    steps = math.ceil(config.epochs * epoch) if config.epochs else config.steps or before.get("steps")
    steps = steps or math.ceil(PAPER_EPOCHS * epoch)
    warmup = before.get("warmup") or math.ceil(min(max(WARMUP_EPOCHS * epoch, 100), steps / 10))
    nothing_to_do = trainer.step > steps or (trainer.step == steps and lr != before["lr"])
    require(not nothing_to_do, f"{config.out} is already at step {trainer.step}. Ask for more, or choose another --out")
    plan = {"steps": steps, "lr": lr, "warmup": warmup, "cache_id": cache.info["id"]}
    micro_batch = config.micro_batch or fitting_micro_batch(model, device, config.bf16)
    micro_batch = min(micro_batch, math.ceil(config.batch / WORLD))
    say(f"{sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters on {WORLD} x {device.type}")
    say(f"{len(rows)} training images, {len(held_out)} held out, {len(spec.classes)} classes, shift {spec.shift:.2f}")
    say(f"step {trainer.step} of {steps}, batch {config.batch} ({micro_batch} at a time), learning rate {lr:.1e}")

    decoder = open_run(config, start, asdict(config) | plan, resuming=bool(before))
    monitor = Monitor(config.out, trainer, cache, decoder and decoder.to(device), micro_batch) if RANK == 0 else None
    todo = range(trainer.step, steps)
    batches = runtime.prefetch(lambda step: draw(cache, rows, step, config.batch, micro_batch, config.seed), todo, 2)
    record = loop(trainer, batches, monitor, replace(config, steps=steps, lr=lr), warmup) or record
    return record | (monitor.check_copies() if monitor else {}) | {"out": config.out}


if __name__ == "__main__":
    runtime.run(main, Config, smaller="--micro-batch, or pass --checkpoint-activations")
