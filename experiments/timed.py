"""One of bench.py's measurements, in a process of its own. Its one argument is a `Job` as JSON.

It imports nothing of ours until it knows whose code to time: the official code also has a `model.py`.
"""

import importlib
import json
import os
import runpy
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn
from unittest.mock import MagicMock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

WARMUP = 5  # steps, in which any compiling is done
LONG_RUN = 2200  # steps, as in the demo on photos. Only the first few are taken
DEVICE = "cuda" if torch.cuda.is_available() and os.environ.get("NANORIT_DEVICE") != "cpu" else "cpu"


@dataclass
class Job:
    kind: str  # one of KINDS
    code: str  # the folder that holds it
    batch: int
    repeats: int
    arguments: list[str] = field(default_factory=list)  # our script's name and flags
    sizes: dict[str, Any] = field(default_factory=dict)  # a row of model.SIZES
    grid: int = 16
    bf16: bool = False  # for the official code, in place of its default precision


def clock() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def finish(job: Job, seconds: float) -> NoReturn:
    print(json.dumps({"speed": job.repeats * job.batch / seconds}))
    sys.exit(0)


def time_steps(job: Job, train: Callable[[], object]) -> None:
    """Any training loop, from outside: by the steps of its first optimiser. It never gets to save."""
    optimizers = []
    start = 0.0

    def stepped(optimizer: torch.optim.Optimizer, *_: object) -> None:
        nonlocal start
        optimizers.append(optimizer)
        if optimizer is optimizers[0] and optimizers.count(optimizer) == WARMUP:
            start = clock()
        if optimizer is optimizers[0] and optimizers.count(optimizer) == WARMUP + job.repeats:
            finish(job, clock() - start)

    with register_optimizer_step_post_hook(stepped):
        train()


def time_calls(job: Job, work: Callable[[], object]) -> None:
    if DEVICE == "cuda":  # which compiles, and chooses its kernels, in the first call
        work()
    start = clock()
    for _ in range(job.repeats):
        work()
    finish(job, clock() - start)


def randomize(model: torch.nn.Module) -> None:
    """A fresh model's gates are zero, and a GPU multiplies zeros faster."""
    for name, parameter in model.named_parameters():
        parameter.data.uniform_(-0.02, 0.02).add_("norm" in name)


def our_script(job: Job) -> None:
    script, *flags = job.arguments
    # A fit has phases, so it is timed whole.
    steps = LONG_RUN if script == "train.py" else WARMUP + job.repeats
    sys.argv = [script, *flags, "--batch", str(job.batch), "--steps", str(steps)]
    time_steps(job, lambda: runpy.run_path(f"{job.code}/{script}", run_name="__main__"))


def our_sampler(job: Job) -> None:
    """As sample.py draws a large set."""
    import sample
    from model import RiT, Shape
    from support import checkpoint, devices

    device = devices.setup()
    with device:
        model = RiT(Shape(384, job.grid, 1000, **job.sizes)).to(device)
    randomize(model)
    if sample.Config().compile:
        model.compile_blocks()
    loaded = checkpoint.Checkpoint(model, checkpoint.official_spec(model.shape), MagicMock(), None)
    labels = list(range(job.batch))
    settings = sample.Settings(solver=job.arguments[0])
    time_calls(job, lambda: sample.draw(loaded, labels, labels, settings))


def official_denoiser(job: Job) -> tuple[Any, Namespace]:
    """With the flags of its own scripts, at one of our sizes."""
    sys.modules.update({name: MagicMock() for name in ("wandb", "cv2", "rae_decoder")})  # none is timed
    if DEVICE == "cpu":  # it takes a GPU for granted
        torch.Tensor.cuda = lambda tensor: tensor  # type: ignore[assignment, misc, method-assign]
    theirs = importlib.import_module("model")
    names = {"depth": "depth", "width": "hidden_size", "heads": "num_heads"}
    names |= {"context": "in_context_len", "context_start": "in_context_start"}
    theirs.RiT_models["timed"] = partial(theirs.RiT, **{names[key]: job.sizes[key] for key in names})
    flags = "--model timed --use_cls --lr 1e-4 --cfg 3.7 --interval_min 0.1 --interval_max 0.98"
    args = importlib.import_module("main").get_args_parser().parse_args(flags.split())
    args.rae_input_size = job.grid
    torch.backends.cudnn.benchmark = True
    with torch.device(DEVICE):
        denoiser = importlib.import_module("denoiser").Denoiser(args, latent_dim=384).to(DEVICE)
    randomize(denoiser)
    return denoiser, args


def official_training(job: Job) -> None:
    """Its own epoch, on images that are already in memory, through DINOv2-S with random weights."""
    denoiser, args = official_denoiser(job)
    transformers = importlib.import_module("transformers")
    small = transformers.Dinov2WithRegistersConfig(hidden_size=384, num_attention_heads=6, patch_size=14)
    with tempfile.TemporaryDirectory() as folder:
        transformers.Dinov2WithRegistersModel(small).save_pretrained(folder)
        transformers.BitImageProcessor().save_pretrained(folder)
        rae = importlib.import_module("rae").RAE(folder, 14 * job.grid, decoder_config_path=folder)
    rae.to(DEVICE).requires_grad_(False).eval()
    denoiser.ema_params1 = [parameter.detach().clone() for parameter in denoiser.parameters()]
    denoiser.ema_params2 = [parameter.detach().clone() for parameter in denoiser.parameters()]
    optimizer = torch.optim.AdamW(denoiser.parameters(), args.lr, betas=(0.9, 0.95))
    if job.bf16:  # it asks for bfloat16 only of a GPU
        denoiser.forward = torch.autocast(DEVICE, torch.bfloat16)(denoiser.forward)
    pixels = torch.randint(256, (job.batch, 3, 16 * job.grid, 16 * job.grid), dtype=torch.uint8)
    batch = pixels.pin_memory() if DEVICE == "cuda" else pixels, torch.arange(job.batch)
    loader = [batch] * (WARMUP + job.repeats)
    epoch = partial(importlib.import_module("engine").train_one_epoch, denoiser, denoiser, rae, loader)
    time_steps(job, lambda: epoch(optimizer, DEVICE, args.warmup_epochs, args=args))


def official_sampler(job: Job) -> None:
    denoiser = official_denoiser(job)[0].eval()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=job.bf16):
        time_calls(job, lambda: denoiser.generate(torch.arange(job.batch, device=DEVICE)))


KINDS = {kind.__name__: kind for kind in (our_script, our_sampler, official_training, official_sampler)}

if __name__ == "__main__":
    asked = Job(**json.loads(sys.argv[1]))
    sys.path[0] = asked.code
    KINDS[asked.kind](asked)
