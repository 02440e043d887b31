"""The whole pipeline: encode, fit a decoder, train, sample.

python demo.py                    # 5,000 bundled Fashion-MNIST images
python demo.py --images photos    # one subfolder for each class
"""

import math
import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import decode
import encode
import sample
import train
from support import checkpoint, cli, decoders, devices, official
from support.batches import spread
from support.cache import FORMAT, Cache
from support.decoder_fit import FIT_STATE, Pairs
from support.errors import require, require_at_least
from support.files import read_json, read_metadata
from support.images import Images

IMAGES = Path(__file__).parent / "assets/fashion-train.npz"
SMALL = 64  # images no larger than this are icons or digits, which must not be mirrored
MANY = 2500  # fewer images get shorter fits, or they would be learnt by heart


@dataclass
class Config:
    out: Path = Path("out/demo")
    """A folder that already holds a demo keeps its size and recipe."""
    images: Path = IMAGES
    """A folder, or any source in docs/your-data.md."""
    size: int | None = None
    """Side of the pictures, which also chooses the recipe. Default: 64 for small grey images, else 256 with
    CUDA, else 128 for small colour images and 96 for larger ones."""
    steps: int | None = None
    """For the decoder, and for the model. Default: what suits the images."""
    bf16: bool = True
    """Use bfloat16 where the GPU or CPU has it."""


@dataclass
class Recipe:
    training: str
    model_steps: int
    decoder_steps: int
    decoding: str = ""
    # The class is settled before t = 0.1, where the paper's guidance begins.
    guidance: str = "--guidance 1.3 --interval 0 1"


# The shift is RiT-XL's. The formula's 1.2 would spend few steps on the noisy times where the class matters.
NANO = "--model nano --decay --shift 4.9"
TINY = Recipe(f"{NANO} --batch 32 --lr 3e-3", model_steps=1500, decoder_steps=600, guidance="--guidance 4")
MEDIUM = Recipe(
    # [CLS] counts about as much as one of the 36 patches. At the paper's 0.2 it would count as seven.
    f"{NANO} --batch 64 --lr 4e-3 --optimizer muon --cls-weight 0.04",
    model_steps=3200,
    decoder_steps=2350,
)
LARGE = Recipe(
    "--model xs --decay --batch 128 --lr 2e-3 --optimizer muon --eval-every 1000",
    model_steps=5000,
    decoder_steps=5000,
    decoding="--batch 32 --width 384 --depth 4",
)


def choose_crop(images: Images, asked: int | None) -> tuple[int, bool]:
    """The pictures' side, and whether to mirror them."""
    some = spread(len(images), 16)
    small = all(min(size) <= SMALL for size in filter(None, map(images.native_size, some)))
    pixels = images.read(some, SMALL)[1]
    if small and (pixels == pixels[..., :1]).all():  # grey
        size = SMALL
    elif devices.best().type == "cuda":
        size = 256
    else:  # an icon has fine lines, which need tokens more than a photo's textures do
        size = 128 if small else 96
    return size if asked is None else asked, not small


def choose_recipe(size: int, images: int) -> Recipe:
    if size <= SMALL:
        return TINY
    recipe = MEDIUM if size <= 128 else LARGE
    share = min(math.sqrt(images / MANY), 1)
    return replace(
        recipe,
        model_steps=round(share * recipe.model_steps),
        decoder_steps=round(share * recipe.decoder_steps),
    )


def require_no_trial(cache: Path, run: Path, recipe: Recipe, share: float) -> None:
    """The demo keeps what it finds, so a quick trial with --steps must not pass for the real thing."""
    advice = "Choose another --out"
    for decoder in filter(None, map(decoders.first_in, (cache, run))):
        steps = read_metadata(decoder).get("steps") or recipe.decoder_steps
        cause = f"{decoder} has {steps} steps, not {recipe.decoder_steps}"
        require(steps >= share * recipe.decoder_steps, f"{cause}. {advice}")
    if (run / "run.json").exists():
        steps = checkpoint.read_run(run)[1].get("steps", 0)
        cause = f"{run} has {steps} steps, not {recipe.model_steps}"
        require(steps >= share * recipe.model_steps, f"{cause}. {advice}")


def stage(script: ModuleType, *flags: object) -> dict[str, Any]:
    """Print a command, then do exactly what it does."""
    arguments = [str(flag) for flag in flags]
    cli.say(f"\n$ {cli.command(script.__name__)} {shlex.join(arguments)}")
    return script.main(cli.parse(script.Config, args=arguments))


def show_limit(folder: Path) -> tuple[Path, float]:
    """The sheet of what the decoder keeps of real images, and its PSNR on some that it was not fitted on."""
    cache = Cache(folder)
    decoder = decoders.read(decoders.first_in(folder), cache.encoder, cache.size).to(devices.best())
    features, pixels = Pairs(cache, None, batch=1).held_out()
    return folder / "reconstructions.png", decode.psnr(decode.reconstruct(decoder, features), pixels)


def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "steps")
    cache = config.out / "cache"
    run = config.out / "run"
    images = Images(config.images, quiet=True)
    size, flip = choose_crop(images, config.size)
    encode.require_size(size)
    if (cache / "cache.json").exists():
        info = read_json(cache / "cache.json", "a cache", FORMAT)
        size = info["size"]
        flip = info["flip"]
        cause = f"{config.out} holds a demo of size {size}"
        require(config.size in (None, size), f"{cause}. Choose another --out")
    recipe = choose_recipe(size, len(images))
    if config.steps:
        recipe = replace(recipe, decoder_steps=config.steps, model_steps=config.steps)
    least = 1 if config.steps else 0.5  # of the steps, so that a demo of another release still counts
    require_no_trial(cache, run, recipe, least)
    cli.say(f"{len(images)} images at {size} pixels on {devices.best().type}. --size chooses another")

    precision = [] if config.bf16 else ["--no-bf16"]
    source = os.path.relpath(IMAGES) if config.images == IMAGES else config.images
    stage(encode, "--images", source, "--out", cache, "--size", size, *([] if flip else ["--no-flip"]))
    if not decoders.first_in(cache) and not official.has_decoder(encode.Config.encoder, size):
        decoding = f"--steps {recipe.decoder_steps} {recipe.decoding}"
        if (cache / FIT_STATE).exists() and not config.steps:  # a fit that was begun keeps its flags
            decoding = read_metadata(cache / FIT_STATE)["settings"]
        stage(decode, "--cache", cache, *decoding.split(), *precision)
        require_no_trial(cache, run, recipe, least)
    training = f"{recipe.training} {recipe.guidance} --steps {recipe.model_steps}".split()
    if (run / checkpoint.STATE).exists():  # which has its own flags
        training = ["--steps", str(config.steps)] if config.steps else []
    trained = stage(train, "--cache", cache, "--out", run, *training, *precision)
    out = next(path for n in range(1, 10**6) if not (path := config.out / f"samples-{n}").exists())
    stage(sample, "--ckpt", run, "--out", out, *precision)

    sheet, psnr = show_limit(cache)
    cli.say(f"\nThe decoder's limit: {sheet}, real images encoded and decoded. Held-out PSNR: {psnr:.1f} dB")
    cli.say(f"The model's limit: {out / 'grid.png'}, new pictures. They can be no sharper than those")
    return {"run": run, "loss": trained.get("loss"), "grid": out / "grid.png", "sheet": sheet, "psnr": psnr}


if __name__ == "__main__":
    cli.run(main, Config)
