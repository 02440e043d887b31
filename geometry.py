"""Why DINOv2 features suit flow matching: the measurements of the paper's Section 2 and Appendix C.

python geometry.py --images photos --spaces pixel dinov2-s
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from encode import ENCODERS, Encoder, require_size
from support import cli, decoders, devices, figures, pretrained
from support.decoders import Decoder
from support.errors import UserError, require, require_at_least
from support.files import exclusive, is_vacant, write_json
from support.images import Images

TWONN_POINTS = 5000  # these three are Appendix C's
TWONN_ROUNDS = 10
FRAMES = 11


@dataclass
class Config:
    images: Path
    spaces: tuple[str, ...] = ("pixel", "dinov2-s")
    """pixel, dinov2-s, dinov2-b, or sd-vae, which needs `pip install diffusers`."""
    out: Path = Path("out/geometry")
    """A new or empty folder."""
    size: int = 256
    num: int = 10_000
    """Use at most this many images, drawn at random."""
    components: int = 512
    """Principal components for the effective rank and the condition number."""
    pairs: int = 100
    """Pairs of images to interpolate, in the first DINOv2 space. 0 leaves the experiment out."""
    decoder: Path | None = None
    """That space's decoder, instead of the released one."""
    batch: int = 4


def scan(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One pass over x, (n, dim): the centred Gram matrix, and the coordinates' excess kurtosis (Eq. 7).

    The n-by-n Gram matrix holds all distances and the whole PCA spectrum. The covariance would take 300 GB.
    """
    gram = np.zeros((len(x), len(x)))
    kurtosis = []
    for start in range(0, x.shape[1], 4096):
        block = x[:, start : start + 4096].astype(np.float64)
        block -= block.mean(axis=0)
        gram += block @ block.T
        variance = np.square(block, out=block).mean(axis=0)
        varying = variance > 1e-20
        fourth = np.square(block, out=block).mean(axis=0)
        kurtosis.append(fourth[varying] / variance[varying] ** 2 - 3)
    return gram, np.concatenate(kurtosis)


def squared_distances(gram: np.ndarray, points: np.ndarray, others: np.ndarray) -> np.ndarray:
    return gram.diagonal()[points, None] + gram.diagonal()[others] - 2 * gram[np.ix_(points, others)]


def distinct_points(gram: np.ndarray) -> np.ndarray:
    """The first of each group of points that differ only by float32 rounding."""
    index = np.arange(len(gram))
    rounding = 1e-10 * gram.diagonal().mean()
    chunks = np.array_split(index, len(gram) // 500 + 1)
    first = np.concatenate([(squared_distances(gram, c, index) <= rounding).argmax(axis=1) for c in chunks])
    return index[first == index]


def twonn(gram: np.ndarray, points: np.ndarray) -> tuple[float, float]:
    """Intrinsic dimension from the ratio of second to first neighbour distances (Eq. 6), and its spread."""

    def log_ratios(points: np.ndarray) -> np.ndarray:
        _, first, second = np.partition(squared_distances(gram, points, points), (0, 1, 2))[:, :3].T
        apart = second > first
        require(apart.any(), "TwoNN is undefined: every point's two nearest neighbours are equally far")
        return 0.5 * np.log(second / first)[apart]

    rng = np.random.default_rng(0)
    if len(points) > TWONN_POINTS:
        subsamples = [rng.choice(points, TWONN_POINTS, replace=False) for _ in range(TWONN_ROUNDS)]
        rounds = [1 / log_ratios(subsample).mean() for subsample in subsamples]
        return float(np.mean(rounds)), float(np.std(rounds, ddof=1))
    ratios = log_ratios(points)  # too few for the paper's subsamples: use all, and resample the ratios
    resampled = 1 / rng.choice(ratios, (200, len(ratios))).mean(axis=1)
    return float(1 / ratios.mean()), float(np.std(resampled, ddof=1))


def effective_rank(spectrum: np.ndarray) -> float:
    """The exponential of the spectrum's entropy (Eq. 5)."""
    return float(np.exp(scipy.stats.entropy(spectrum)))


def condition(spectrum: Any, t: Any) -> Any:
    """Of the noisy state's covariance, (1 - t)^2 I + t^2 H, over the kept components."""
    return ((1 - t) ** 2 + t**2 * spectrum[0]) / ((1 - t) ** 2 + t**2 * spectrum[-1])


def require_points(count: int, components: int) -> None:
    least = max(components + 1, 4)
    advice = f". Pass --components {count - 1} or fewer" if count >= 4 else ""
    needed = f"{components} components need at least {least} distinct images"
    require(count >= least, f"{needed}, not {count}{advice}")


def require_memory(count: int, dimensions: int) -> None:
    """Ask the system for it now, and not after all the images are embedded."""
    needed = 4 * count * dimensions + 3 * 8 * count**2  # the coordinates, and the Gram matrix with its copies
    try:
        np.empty(needed, np.uint8)
    except MemoryError:
        raise UserError(
            f"{count} images need {needed / 1e9:.1f} GB of memory. Lower --num or --size"
        ) from None


def measure(x: np.ndarray, components: int = 512) -> dict[str, Any]:
    components = min(components, x.shape[1] or components)
    require_points(len(x), components)
    gram, kurtosis = scan(x)
    points = distinct_points(gram)
    variance = gram.trace() / (len(x) - 1)
    require_points(len(points), components)
    dimension, deviation = twonn(gram, points)
    spectrum = scipy.linalg.eigvalsh(gram.T, overwrite_a=True)[::-1][:components].clip(0) / (len(x) - 1)
    density, edges = np.histogram(kurtosis, np.linspace(-2, 3, 101))
    size = np.abs(kurtosis)
    return {
        "twonn": dimension,
        "twonn_std": deviation,
        "effective_rank": effective_rank(spectrum),
        "condition": float(condition(spectrum, 0.9)),
        "mean_abs_kurtosis": float(size.mean()),
        "median_abs_kurtosis": float(np.median(size)),
        "percent_below_half": 100 * float((size < 0.5).mean()),
        "percent_below_one": 100 * float((size < 1).mean()),
        "images": len(x),
        "duplicates": len(x) - len(points),
        "constant_coordinates": x.shape[1] - len(kurtosis),
        "curves": {
            "spectrum": spectrum.tolist(),
            "variance": variance,
            "kurtosis": [edges.tolist(), (density / len(kurtosis) / np.diff(edges)).tolist()],
        },
    }


def embedding(space: str, size: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A function from 8-bit images to their coordinates in this space."""
    if space == "pixel":
        return lambda pixels: pixels / 127.5 - 1
    if space == "sd-vae":
        return pretrained.sd_vae(device)
    encoder = Encoder(space, size).to(device)
    return lambda pixels: encoder(pixels)[:, 1:]


def coordinates(
    embed: Callable[[Tensor], Tensor], batches: Iterable[tuple[Any, Tensor]], most: int
) -> np.ndarray:
    """(n, dim), filled in place: at the paper's size there is no room for a second copy."""
    x = np.empty((0, 0), np.float32)
    count = 0
    with cli.progress("embed", most) as bar:
        for _, pixels in batches:
            block = embed(pixels).flatten(1).cpu().numpy()
            if count == 0:
                x = np.empty((most, block.shape[1]), np.float32)
            x[count : count + len(block)] = block
            count += len(block)
            bar.update(len(block))
    return x[:count]


def blend(ends: Tensor) -> Tensor:
    """FRAMES steps from the first of two images, or sets of features, to the second."""
    weight = torch.linspace(0, 1, FRAMES).view(-1, *[1] * ends[0].ndim)
    frames = torch.lerp(ends[0].float(), ends[1].float(), weight)
    return frames if ends.is_floating_point() else frames.round().byte()


def round_trip(ends: Tensor, encoder: Encoder, decoder: Decoder) -> dict[str, Tensor]:
    """For each frame between two images, what it loses when it is encoded and decoded."""

    def error(frames: Tensor, again: Tensor) -> Tensor:
        return ((decoder.pixels(again).float() - frames) / 255).square().mean(dim=(1, 2, 3))

    features = blend(encoder(ends).cpu())
    feature_blend = decoder.pixels(features)
    again = encoder(feature_blend).cpu()
    pixel_blend = blend(ends)
    # Not in the paper. A decoded picture loses less on a second trip, so a fair rival has the same two ends.
    fair_blend = blend(feature_blend[[0, -1]])
    return {
        "pixel_mse": error(pixel_blend, encoder(pixel_blend)),
        "decoded_pixel_mse": error(fair_blend, encoder(fair_blend)),
        "feature_mse": error(feature_blend, again),
        "cosine": torch.cosine_similarity(again[:, 1:].flatten(1), features[:, 1:].flatten(1)),
    }


def choose_pairs(images: Images, count: int, size: int) -> tuple[list[Tensor], list[Tensor]]:
    """The pixels of `count` pairs within a class, and of three across classes."""
    rng = np.random.default_rng(0)
    labels = images.labels
    paired = np.flatnonzero(np.bincount(labels)[labels] > 1)
    require(len(paired), "interpolation needs a class with at least 2 images. --pairs 0 leaves it out")
    classes = labels[rng.choice(paired, count)]
    within = [rng.choice(np.flatnonzero(labels == y), 2, replace=False) for y in classes]
    across = []
    for first in rng.choice(len(images), 3):
        # With a single class, any other image will do.
        others = np.flatnonzero(labels != labels[first]) if labels.any() else len(images)
        across.append((first, rng.choice(others)))
    pixels = dict(zip(*images.read(np.unique([*within, *across]), size), strict=True))

    def readable(pairs: list[Any]) -> list[Tensor]:
        found = [torch.stack([pixels[a], pixels[b]]) for a, b in pairs if a in pixels and b in pixels]
        require(found, "too few of the chosen pairs can be read. Raise --pairs")
        return found

    return readable(within), readable(across)


def interpolate(
    within: list[Tensor], across: list[Tensor], encoder: Encoder, decoder: Decoder, figure: Path
) -> dict[str, Any]:
    """Appendix C's round trip on pairs of one class, and Figure 3 on pairs of two."""
    trips = []
    with cli.progress("interpolate", len(within)) as bar:
        for ends in within:
            trips.append(round_trip(ends, encoder, decoder))
            bar.update()
    rows = []
    for ends in across:
        rows += [("pixels", blend(ends)), ("features", decoder.pixels(blend(encoder(ends).cpu())))]
    figures.save_sheet(figure, rows)
    curves = {key: torch.stack([trip[key] for trip in trips]).mean(dim=0) for key in trips[0]}
    means = {key: curve.mean().item() for key, curve in curves.items()}
    return means | {"curves": {key: curve.tolist() for key, curve in curves.items()}}


@exclusive("out")
@torch.no_grad()
def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "num", "components", "batch")
    require_at_least(0, config, "pairs")
    require_size(config.size)
    known = ["pixel", "sd-vae", *ENCODERS]
    require(config.spaces and set(config.spaces) <= set(known), f"--spaces takes some of {', '.join(known)}")
    require(devices.WORLD == 1, "geometry.py runs in one process: start it without torchrun")
    require(is_vacant(config.out), f"{config.out} already holds files. Choose another --out")
    device = devices.setup()
    images = Images(config.images)
    chosen = np.sort(np.random.default_rng(0).permutation(len(images))[: config.num])
    require_points(len(chosen), config.components)
    embeddings = {space: embedding(space, config.size, device) for space in config.spaces}
    blank = torch.zeros(1, config.size, config.size, 3, dtype=torch.uint8)
    require_memory(len(chosen), max(embed(blank).numel() for embed in embeddings.values()))
    first = next((space for space in config.spaces if space in ENCODERS), "")
    require(first or not config.decoder, "--decoder needs its DINOv2 space in --spaces")
    decoder = None
    if first and config.pairs:
        decoder = decoders.read_optional(config.decoder, first, config.size, "interpolation")
    pairs = choose_pairs(images, config.pairs, config.size) if decoder else None  # refused now, if at all

    spaces: dict[str, Any] = {}
    for space, embed in embeddings.items():
        cli.say(f"measuring {space}")
        batches = images.batches(chosen, config.size, config.batch)
        x = coordinates(embed, batches, len(chosen))
        images.require_few_lost(images.skipped, len(chosen))
        spaces[space] = measure(x, config.components) | {"skipped": sorted(map(images.name, images.skipped))}
        del x  # before the next space needs the room
    path = config.out / "geometry.json"
    write_json(path, spaces)
    results = dict(spaces)
    if decoder and pairs:
        figure = config.out / "figure3.png"
        encoder = Encoder(first, config.size).to(device)
        results["interpolation"] = interpolate(*pairs, encoder, decoder.to(device), figure)
        write_json(path, results)
    figures.geometry_plots(spaces, results.get("interpolation"), condition, config.out)
    table = figures.geometry_table(spaces)
    (config.out / "table.md").write_text(table)
    print(table)
    for result in results.values():
        del result["curves"]  # too long to print
    return results


if __name__ == "__main__":
    cli.run(main, Config)
