import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from model import RiT, Shape
from support import cli
from support.cache_writer import CacheWriter

ROOT = Path(__file__).parent.parent
GOLDEN = ROOT / "tests/golden"
TINY = GOLDEN / "rit_tiny_checkpoint.pth"
TINY_STATS = GOLDEN / "normalization_stats_tiny.pt"
TINY_DECODER = GOLDEN / "rae_decoder_tiny.pt"
OFFICIAL = ["--ckpt", TINY, "--stats", TINY_STATS, "--decoder", TINY_DECODER]
TINY_ENCODER = "an encoder of width 24"
SIGNAL_AT = """
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
number, event, name, count = sys.argv[1:5]
del sys.argv[:5]
seen = []

def watch(happening, arguments):
    if happening == event and str(arguments[0]).endswith(name):
        seen.append(name)
        if len(seen) == int(count):
            os.kill(os.getpid(), int(number))

sys.addaudithook(watch)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def call(script, *flags):
    """A script's main, from flags, in this process."""
    return script.main(cli.parse(script.Config, args=[str(flag) for flag in flags]))


def command(script, *flags, processes=1):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}", "--"]
    return [sys.executable, *(launcher if processes > 1 else []), str(ROOT / script), *map(str, flags)]


def launch(script, *flags, processes=1, env=None, check=True, **options):
    environment = os.environ | (env or {})
    line = command(script, *flags, processes=processes)
    done = subprocess.run(line, capture_output=True, text=True, env=environment, timeout=300, **options)
    if not check:
        return done
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def interrupt(script, *flags, at, number=signal.SIGKILL):
    """The script signals itself, so nothing races. at: (audit event, file name, which time)."""
    line = [sys.executable, "-c", SIGNAL_AT, *map(str, (int(number), *at, ROOT / script, *flags))]
    return subprocess.run(line, capture_output=True, timeout=300).returncode


def copy_checkout(folder):
    shutil.copytree(ROOT / "support", folder / "support")
    for path in ROOT.glob("*.py"):
        shutil.copy(path, folder)


def git(*arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    done = subprocess.run(
        ["git", *identity, *arguments], capture_output=True, text=True, check=True, timeout=60
    )
    return done.stdout.strip()


def commit_checkout(folder):
    """A copy of the code, as a repository with one commit."""
    copy_checkout(folder)
    shutil.copytree(ROOT / "experiments", folder / "experiments")
    git("-C", folder, "init")
    git("-C", folder, "add", "*.py")
    git("-C", folder, "commit", "--no-gpg-sign", "-m", "start")
    return folder


def random_vit(name):
    """A timm model with random weights, and a file of them as the hub would have it."""
    torch.manual_seed(0)
    model = timm.create_model(name).eval()
    save_file(model.state_dict(), "model.safetensors")
    return model, Path("model.safetensors")


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def picture(seed, height=40, width=48):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def make_photos(folder, counts):
    for y, (name, count) in enumerate(counts.items()):
        (folder / name).mkdir(parents=True)
        for i in range(count):
            picture([y, i]).save(folder / name / f"{i:03}.png")
    return folder


def write_cache(folder, features, labels, classes, encoder=TINY_ENCODER, size=64):
    """A cache of made-up features, (n, views, 17, C), through the product's writer."""
    plan = {
        "encoder": encoder,
        "size": size,
        "flip": features.shape[1] == 2,
        "shape": list(features.shape[1:]),
    }
    writer = CacheWriter(folder, plan | {"source": "nowhere", "fingerprint": ""}, len(features))
    writer.begin()
    for shard, rows in enumerate(writer.shards):
        part = slice(rows.start, rows.stop)
        writer.write(shard, [(features[part], labels[part], features[part])], [])
    writer.finish(classes)
    return folder


def clustered_cache(folder, classes=("ash", "birch", "cedar"), each=20, seed=0):
    """Each class is a tight cloud around a random centre. Returns the centres, (classes, 17, 24)."""
    generator = torch.Generator().manual_seed(seed)
    centres = torch.randn(len(classes), 1, 24, generator=generator).expand(-1, 17, -1)
    labels = torch.arange(len(classes)).repeat_interleave(each)
    features = centres[labels][:, None] + 0.2 * torch.randn(len(labels), 2, 17, 24, generator=generator)
    write_cache(folder, features, labels, list(classes))
    return centres


def random_model(seed=0, **changes):
    """A fresh RiT outputs zero, so every weight is redrawn."""
    torch.manual_seed(seed)
    sizes = {
        "channels": 12,
        "grid": 4,
        "classes": 3,
        "depth": 4,
        "width": 32,
        "heads": 2,
        "context": 2,
        "context_start": 1,
    }
    model = RiT(Shape(**sizes | changes))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    return model
