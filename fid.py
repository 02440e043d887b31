"""Score generated images against real ones: FID, sFID, KID, Inception score, precision and recall.

python fid.py out/samples/001 photos --features dinov2-b
python fid.py photos --save photos-moments.npz
"""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import scipy
import torch
import tyro
from torch import Tensor

from encode import ENCODERS, Encoder
from support import cli, devices, pretrained
from support.batches import spread
from support.decoders import PATCH
from support.devices import RANK, WORLD, gather, total
from support.errors import require, require_at_least
from support.images import Images
from support.pretrained import Extractor
from support.references import Side, Summary, common_size, compare_classes, network_name, read_alike

KEPT_GENERATED = 50_000  # ADM's set sizes for precision and recall, which depend on them
KEPT_REAL = 10_000
NEIGHBOUR = 3
SPLITS = 10
KID_SUBSET = 1000
CHUNK = 1024


@dataclass
class Config:
    generated: Annotated[str, tyro.conf.Positional]
    """Images in any form that encode.py takes, or saved moments."""
    reference: Annotated[str | None, tyro.conf.Positional] = None
    """The same, or imagenet256 (the official RiT's moments) or imagenet256-adm (ADM's batch)."""
    features: str = "inception"
    """inception, fd-dinov2, dinov2-s, dinov2-b, or a timm model such as resnet50.a1_in1k."""
    weights: Path | None = None
    """That network's weights, instead of a download."""
    size: int | None = None
    """Both sides get the training crop at this size. Default: the generated images' if square, else 256."""
    raw_pixels: bool = False
    """Ignore rotation, colour profiles and transparency, as the official loader does."""
    save: Path | None = None
    """Save the first argument's moments as this .npz."""
    batch: int = 32


class Moments:
    """A streaming mean and covariance, in float64 on the CPU."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self.sum = torch.zeros(width, dtype=torch.float64)
        self.products = torch.zeros(width, width, dtype=torch.float64)

    def add(self, features: Tensor) -> None:
        features = features.cpu().double()
        self.count += len(features)
        self.sum += features.sum(dim=0)
        self.products.addmm_(features.T, features)

    def result(self) -> tuple[Tensor, Tensor]:
        """Over all processes."""
        count = total(torch.tensor(self.count)).item()
        mean = total(self.sum.clone()) / count
        products = total(self.products.clone())
        return mean, (products - count * torch.outer(mean, mean)) / (count - 1)


def frechet(mean1: Tensor, covariance1: Tensor, mean2: Tensor, covariance2: Tensor) -> float:
    """The squared distance between two Gaussians. Real and finite even if a covariance is singular."""

    def root(covariance: Tensor) -> Tensor:
        values, vectors = scipy.linalg.eigh(covariance.double().numpy())  # torch's fails on dead features
        return torch.from_numpy(vectors * np.sqrt(values.clip(0)))

    # These singular values are the square roots of the eigenvalues of covariance1 @ covariance2.
    overlap = torch.linalg.svdvals(root(covariance1).T @ root(covariance2)).sum()
    offset = (mean1.double() - mean2).square().sum()
    return max((offset + covariance1.trace() + covariance2.trace() - 2 * overlap).item(), 0.0)


def inception_score(logits: Tensor) -> float:
    """exp of the mean KL(p(class | image) || p(class)), averaged over shuffled splits."""
    from torch_fidelity.metric_isc import isc_features_to_metric

    require(len(logits) >= SPLITS, f"the Inception score needs at least {SPLITS} images, not {len(logits)}")
    return isc_features_to_metric(logits, SPLITS)["inception_score_mean"]


def kernel_distance(generated: Tensor, real: Tensor) -> float:
    """KID: the squared MMD with a cubic kernel. Unbiased, so it can be negative, and any counts compare."""
    from torch_fidelity.metric_kid import kid_features_to_metric

    size = min(len(generated), len(real), KID_SUBSET)
    subsets = 1 if len(generated) == len(real) == size else 100  # all would be the same
    result = kid_features_to_metric(generated, real, kid_subset_size=size, kid_subsets=subsets, verbose=False)
    return result["kernel_inception_distance_mean"]


def coverage(points: Tensor, centres: Tensor) -> float:
    """The share of the points that lie in some centre's ball, which reaches to its third neighbour."""
    lengths = centres.square().sum(dim=1)
    buffer = centres.new_empty(CHUNK, len(centres))  # a new one for each chunk would fragment the heap

    def squared_distances(chunk: Tensor) -> Tensor:
        distances = torch.addmm(lengths, chunk, centres.T, alpha=-2, out=buffer[: len(chunk)])
        return distances.add_(chunk.square().sum(dim=1, keepdim=True))

    def radii(chunk: Tensor) -> Tensor:  # a centre's nearest point is itself
        return squared_distances(chunk).topk(NEIGHBOUR + 1, largest=False).values[:, -1]

    slack = 1e-6 * lengths  # keeps exact ties inside, as they are without rounding
    reach = torch.cat([radii(chunk) for chunk in centres.split(CHUNK)]) + slack
    inside = [squared_distances(chunk).sub_(reach).amin(dim=1) <= 0 for chunk in points.split(CHUNK)]
    return torch.cat(inside).sum().item() / len(points)


def precision_recall(generated: Tensor, real: Tensor) -> tuple[float, float]:
    fewest = min(len(generated), len(real))
    require(fewest > NEIGHBOUR, f"precision and recall need at least {NEIGHBOUR + 1} a side, not {fewest}")
    centre = real.mean(dim=0)  # distances come from dot products, which lose digits far from the origin
    generated, real = generated - centre, real - centre
    return coverage(generated, real), coverage(real, generated)


def extractor(name: str, size: int, weights: Path | None, device: torch.device) -> Extractor:
    if name == "inception":
        return pretrained.inception(weights, device)
    if name == "fd-dinov2":
        return pretrained.fd_dinov2(weights, device)
    if name in ENCODERS:
        encoder = Encoder(name, max(round(size / PATCH), 1) * PATCH, weights).to(device)  # which resizes
        return lambda pixels: {"pool": encoder(pixels)[:, 0]}
    return pretrained.pooled(name, weights, device)


@torch.no_grad()
def measure(images: Images, extract: Extractor, size: int, batch: int, keep: int) -> Summary:
    """Each process takes a consecutive share. Memory is bounded by `keep`, whatever the number of images."""
    mine = np.array_split(np.arange(len(images)), WORLD)[RANK].tolist()
    wanted = torch.zeros(len(images), dtype=torch.bool)
    wanted[spread(len(images), keep)] = True
    probe = extract(torch.zeros(1, size, size, 3, dtype=torch.uint8))  # a process may get no image at all
    sums = {key: Moments(probe[key].shape[1]) for key in probe if key != "logits"}
    kept = {
        key: torch.empty(int(wanted[mine].sum()), probe[key].shape[1]) for key in probe if key != "spatial"
    }
    filled = 0
    with cli.progress(images.path.name, len(mine)) as bar:
        for indices, pixels in images.batches(mine, size, batch):
            features = {key: value.cpu() for key, value in extract(pixels).items()}
            chosen = wanted[indices]
            for key, moments in sums.items():
                moments.add(features[key])
            for key, rows in kept.items():
                rows[filled : filled + chosen.sum()] = features[key][chosen]
            filled += int(chosen.sum())
            bar.update(len(indices))
    kept = {key: torch.cat(gather(rows[:filled])) for key, rows in kept.items()}
    images.skipped = set().union(*gather(images.skipped))
    images.require_few_lost(images.skipped, len(images))
    count = len(images) - len(images.skipped)
    return Summary({key: moments.result() for key, moments in sums.items()}, kept, count)


def score(generated: Summary, real: Summary, is_inception: bool, device: torch.device) -> dict[str, Any]:
    ours, theirs = (len(side.moments["pool"][0]) for side in (generated, real))
    require(ours == theirs, f"the two sides have features of different widths: {ours} and {theirs}")
    result: dict[str, Any] = {"frechet": frechet(*generated.moments["pool"], *real.moments["pool"])}
    if is_inception:
        result["fid"] = result["frechet"]
    if "spatial" in generated.moments and "spatial" in real.moments:
        result["sfid"] = frechet(*generated.moments["spatial"], *real.moments["spatial"])
    if "logits" in generated.kept:
        result["inception_score"] = inception_score(generated.kept["logits"])
    if "pool" in generated.kept and "pool" in real.kept:
        fake = generated.kept["pool"]
        true = real.kept["pool"][spread(len(real.kept["pool"]), KEPT_REAL)]
        result["precision"], result["recall"] = precision_recall(fake.to(device), true.to(device))
        result["precision_recall_counts"] = [len(fake), len(true)]
        result["kid"] = kernel_distance(fake, true)
    if min(generated.count or KEPT_REAL, real.count or KEPT_REAL) < KEPT_REAL:
        cli.say("note: few samples bias the Frechet distance upwards. Compare only equal counts, or use kid")
    return result


def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "batch", "size")
    require(config.reference or config.save, "name a reference to score against, or --save the moments")
    require(not (config.save and config.save.exists()), f"{config.save} exists. Choose another --save")
    device = devices.setup()
    own = ["inception", "fd-dinov2", *ENCODERS]
    features = config.features if config.features in own else pretrained.full_name(config.features)
    advice = f"Use {', '.join(own)} or a pretrained timm model"
    require(features, f"unknown features '{config.features}'. {advice}")
    network = network_name(features, config.weights)
    sides = [Side(config.generated, network, generated=bool(config.reference))]
    if config.reference:
        sides.append(Side(config.reference, network))
    read_alike(sides, config.raw_pixels)
    size = common_size(sides, config.size)
    least = SPLITS if features == "inception" else NEIGHBOUR + 1
    for side in sides:
        enough = not side.images or len(side.images) >= least
        require(enough, f"the scores need at least {least} images, and {side.name} has fewer")
    require(not (config.save and sides[0].stored), f"{config.generated} already holds moments")

    load = partial(extractor, features, size, config.weights, device)
    extract = cache(lambda: devices.first_then_all(load))  # saved moments need none
    summaries = []
    for side, keep in zip(sides, (KEPT_GENERATED, KEPT_REAL), strict=False):
        measured = measure(side.images, extract(), size, config.batch, keep) if side.images else None
        summaries.append(side.summary(measured))
    if RANK > 0:
        return {}
    generated = summaries[0]
    result = {"features": network, "size": size, "generated": config.generated}
    result["generated_count"] = generated.count
    result["skipped"] = [name for side in sides for name in side.skipped()]
    if config.save:
        sides[0].save(config.save, generated, network, size)
    if config.reference:
        result |= {"reference": config.reference, "reference_count": summaries[1].count}
        result |= score(generated, summaries[1], features == "inception", device)
        result |= compare_classes(*sides)
    return result


if __name__ == "__main__":
    cli.run(main, Config)
