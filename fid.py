"""Score generated images against real ones: FID, sFID, Inception score, precision and recall, by ADM's protocol.

python fid.py out/samples/001 photos --features dinov2-b
python fid.py photos --save photos-moments.npz
"""

import hashlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor

import download
import released
import runtime
from encode import ENCODERS, Encoder, pretrained
from images import Images, spread
from metrics import Moments, frechet, inception_score, precision_recall
from runtime import RANK, WORLD, atomic, progress, reading, require, require_at_least, say

Extractor = Callable[[Tensor], dict[str, Tensor]]  # 8-bit images to "pool", and for Inception "spatial" and "logits"
INCEPTION_URL = (
    "https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/weights-inception-2015-12-05-6726825d.pth"
)
INCEPTION_SHA256 = "6726825d"
ADM = "https://openaipublic.blob.core.windows.net/diffusion/jul-2021/ref_batches/imagenet/256"
NAMED = {  # url, size, checksum
    "imagenet256": (
        f"{released.GITHUB}/fid_stats/imagenet256_stats.npz",
        "about 34 MB",
        "git:3c94ea961be94d06efa9e5bf4da71eff52deaebb",
    ),
    "imagenet256-adm": (f"{ADM}/VIRTUAL_imagenet256_labeled.npz", "about 1.5 GB", ""),
}
KEPT_GENERATED, KEPT_REAL = 50_000, 10_000  # ADM's set sizes for precision and recall, which depend on them


@dataclass
class Config:
    generated: Annotated[str, tyro.conf.Positional]
    """A folder of images, an .npz of images, or saved moments."""
    reference: Annotated[str | None, tyro.conf.Positional] = None
    """The same, or imagenet256 (the official RiT's moments) or imagenet256-adm (ADM's batch)."""
    features: str = "inception"
    """inception, dinov2-s, dinov2-b, or a timm model such as resnet50.a1_in1k."""
    weights: Path | None = None
    """That network's weights, instead of a download."""
    size: int | None = None
    """Both sides get the training crop at this size. Default: that of the generated images if square, else 256."""
    save: Path | None = None
    """Save the first argument's moments as this .npz."""
    batch: int = 32


@dataclass
class Side:
    moments: dict[str, tuple[Tensor, Tensor]]  # mean and covariance of "pool" and "spatial"
    kept: dict[str, Tensor]  # "pool" and "logits" of individual images, up to a limit
    count: int | None


def inception(weights: Path, device: torch.device) -> Extractor:
    from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3

    with reading(weights, "Inception weights"):
        # torch-fidelity would run any code in the file, so it gets a copy of just the tensors.
        torch.save(released.unpickle(weights, mmap=False), clean := io.BytesIO())
        clean.seek(0)
        net = FeatureExtractorInceptionV3("inception-v3-compat", ["2048", "logits_unbiased"], clean).to(device)
    spatial: list[Tensor] = []
    net.Mixed_6d.branch1x1.register_forward_hook(lambda _, __, output: spatial.append(output))  # TF's mixed_6/conv

    def extract(pixels: Tensor) -> dict[str, Tensor]:
        pool, logits = net(pixels.to(device).permute(0, 3, 1, 2))
        return {"pool": pool, "logits": logits, "spatial": spatial.pop()[:, :7].permute(0, 2, 3, 1).flatten(1)}

    return extract


def extractor(name: str, size: int, weights: Path | None, device: torch.device) -> Extractor:
    if name == "inception":
        advice = "Get the file elsewhere and pass --weights PATH, or score with --features dinov2-b"
        return inception(weights or download.from_url(INCEPTION_URL, "96 MB", advice, INCEPTION_SHA256), device)
    if name in ENCODERS:
        encoder = Encoder(name, size, weights).to(device)
        return lambda pixels: {"pool": encoder(pixels)[:, 0]}
    net = pretrained(name, "a timm model", weights).to(device)
    settings = net.pretrained_cfg
    mean, std = torch.tensor([settings["mean"], settings["std"]], device=device)[..., None, None]

    def extract(pixels: Tensor) -> dict[str, Tensor]:
        image = pixels.to(device).permute(0, 3, 1, 2) / 255
        image = F.interpolate(image, settings["input_size"][1:], mode="bicubic", antialias=True)
        return {"pool": net((image - mean) / std)}

    return extract


def full_name(features: str) -> str:
    """resnet50 and resnet50.a1_in1k are one network, and their moments must be seen to match."""
    if features == "inception" or features in ENCODERS:
        return features
    architecture, _, tag = features.partition(".")
    names = [name for name in timm.list_pretrained(architecture + ".*") if tag in ("", name.partition(".")[2])]
    require(names, f"unknown features '{features}'. Use inception, {', '.join(ENCODERS)} or a pretrained timm model")
    return features if tag else f"{architecture}.{timm.get_pretrained_cfg(architecture).tag}"  # type: ignore[union-attr]


@torch.no_grad()
def measure(images: Images, extract: Extractor, size: int, batch: int, keep: int) -> Side:
    """Each process takes a consecutive share. Memory is bounded by `keep`, whatever the number of images."""
    mine, wanted = np.array_split(np.arange(len(images)), WORLD)[RANK], np.zeros(len(images), bool)
    wanted[spread(len(images), keep)] = True
    probe = extract(torch.zeros(1, size, size, 3, dtype=torch.uint8))  # a process may get no image at all
    sums = {key: Moments(probe[key].shape[1]) for key in probe if key != "logits"}
    kept = {key: torch.empty(int(wanted[mine].sum()), probe[key].shape[1]) for key in probe if key != "spatial"}
    filled = 0
    with progress(images.path.name, len(mine)) as bar:
        for indices, pixels in images.batches(mine, size, batch):
            features, chosen = {key: value.cpu() for key, value in extract(pixels).items()}, wanted[indices]
            for key, moments in sums.items():
                moments.add(features[key])
            for key, rows in kept.items():
                rows[filled : filled + chosen.sum()] = features[key][torch.from_numpy(chosen)]
            filled += chosen.sum()
            bar.update(len(indices))
    kept = {key: torch.cat(runtime.gather(rows[:filled])) for key, rows in kept.items()}
    count = sum(runtime.gather(sums["pool"].count))
    require(count >= 2, f"a covariance needs at least 2 readable images, and {images.path} has {count}")
    return Side({key: moments.result() for key, moments in sums.items()}, kept, count)


def open_side(name: str, network: str) -> tuple[dict[str, np.ndarray], Images | None]:
    """Stored moments, images, or, for ADM's reference batch, both."""
    path = Path(name)
    if name in NAMED:
        require(network.startswith("inception") or "adm" in name, f"{name} holds inception moments, not {network}")
        url, size, checksum = NAMED[name]
        path = download.from_url(url, size, "Get the file elsewhere and pass its path", checksum)
    if not path.is_file():
        return {}, Images(path)
    with reading(path, "an .npz of images or moments"), np.load(path) as file:
        stored = {key: file[key] for key in file.files if key not in ("images", "arr_0")}
        has_images = len(stored) < len(file.files)
    made_by = str(stored.get("features", "inception"))  # other tools store only Inception's
    if "mu" not in stored or (has_images and made_by != network):
        return {}, Images(path)
    require(made_by == network, f"{name} holds moments of {made_by} features, not {network}")
    for mu, sigma in (("mu", "sigma"), ("mu_s", "sigma_s")):
        valid = mu not in stored or (sigma in stored and stored[sigma].shape == stored[mu].shape * 2)
        require(valid, f"{name} has {mu} but no {sigma} to match it")
    return stored, Images(path) if has_images else None


def from_stored(stored: dict[str, Any], measured: Side | None) -> Side:
    """ADM's batch carries the moments of all ImageNet; its own images serve only for precision and recall."""
    arrays = {key: torch.from_numpy(value) for key, value in stored.items() if value.dtype.kind == "f"}
    names = {"pool": ("mu", "sigma"), "spatial": ("mu_s", "sigma_s")}
    moments = {key: (arrays[mu], arrays[sigma]) for key, (mu, sigma) in names.items() if mu in arrays}
    kept = measured.kept if measured else {key: rows for key, rows in arrays.items() if key in ("pool", "logits")}
    return Side(moments, kept, int(stored["count"]) if "count" in stored else None)


def save(path: Path, side: Side, network: str, size: int) -> None:
    arrays: dict[str, Any] = {"features": network, "size": size, "count": side.count, **side.kept}
    for key, (mean, covariance) in side.moments.items():
        suffix = "_s" if key == "spatial" else ""
        arrays |= {f"mu{suffix}": mean, f"sigma{suffix}": covariance}
    with atomic(path) as scratch, open(scratch, "wb") as file:
        np.savez(file, **arrays)


def square_side(images: Images | None) -> int | None:
    """The common side of a set of square images, judged by a few of them."""
    sizes = {images.native_size(index) for index in spread(len(images), 16)} - {None} if images else set()
    width, height = sizes.pop() if len(sizes) == 1 else (0, 1)  # type: ignore[misc]
    return width if width == height and width <= 512 else None


def score(generated: Side, real: Side, is_inception: bool, device: torch.device) -> dict[str, Any]:
    widths = [len(side.moments["pool"][0]) for side in (generated, real)]
    require(widths[0] == widths[1], f"the two sides have features of different widths: {widths[0]} and {widths[1]}")
    result: dict[str, Any] = {"frechet": frechet(*generated.moments["pool"], *real.moments["pool"])}
    if is_inception:
        result["fid"] = result["frechet"]
    if "spatial" in generated.moments and "spatial" in real.moments:
        result["sfid"] = frechet(*generated.moments["spatial"], *real.moments["spatial"])
    if "logits" in generated.kept:
        result["inception_score"] = inception_score(generated.kept["logits"])
    if "pool" in generated.kept and "pool" in real.kept:
        fake, true = generated.kept["pool"], real.kept["pool"][spread(len(real.kept["pool"]), KEPT_REAL).tolist()]
        result["precision"], result["recall"] = precision_recall(fake.to(device), true.to(device))
        result["precision_recall_counts"] = [len(fake), len(true)]
    if min(generated.count or KEPT_REAL, real.count or KEPT_REAL) < KEPT_REAL:
        say("note: few samples bias the distance upwards. Compare only scores with the same two counts")
    return result


def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "batch", "size")
    require(config.reference or config.save, "name a reference to score against, or --save the moments")
    require(not (config.save and config.save.exists()), f"{config.save} exists. Choose another --save")
    device, features = runtime.setup(), full_name(config.features)
    network = features
    if config.weights:  # moments made with other weights must not pass for these
        with reading(config.weights, "weights"), open(config.weights, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:8]
        network = features if digest == INCEPTION_SHA256 else f"{features} with weights {digest}"
    names = [name for name in (config.generated, config.reference) if name]
    opened = [open_side(name, network) for name in names]
    sizes = [int(stored["size"]) for stored, _ in opened if "size" in stored] + [256 for n in names if n in NAMED]
    size = config.size or square_side(opened[0][1]) or [*sizes, 256][0]
    for made_at in sizes:
        require(made_at == size, f"the moments are of {made_at}-pixel crops, not {size}. Pass --size {made_at}")
    least = 10 if features == "inception" else 4
    for name, (_, images) in zip(names, opened, strict=True):
        require(not images or len(images) >= least, f"the scores need at least {least} images, and {name} has fewer")
    require(not config.save or not opened[0][0], f"{config.generated} already holds moments")

    extract = extractor(features, size, config.weights, device) if any(images for _, images in opened) else None
    sides = []
    for (stored, images), keep in zip(opened, (KEPT_GENERATED, KEPT_REAL), strict=False):
        measured = measure(images, extract, size, config.batch, keep) if images and extract else None
        sides.append(measured if measured and not stored else from_stored(stored, measured))
    if RANK > 0:
        return {}
    result = {"features": network, "size": size, "generated": config.generated, "generated_count": sides[0].count}
    if config.save:
        save(config.save, sides[0], network, size)
    if config.reference:
        result |= {"reference": config.reference, "reference_count": sides[1].count}
        result |= score(sides[0], sides[1], features == "inception", device)
    return result


if __name__ == "__main__":
    runtime.run(main, Config)
