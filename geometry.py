"""Why DINOv2 features suit flow matching: the measurements of the paper's Section 2 and Appendix C.

python geometry.py --images photos --spaces pixel dinov2-s
"""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

import download
import released
import runtime
from decoders import Decoder
from encode import ENCODERS, Encoder, require_size
from figures import plot, save_sheet
from images import Images
from runtime import progress, require, require_at_least, say, write_json

TWONN_POINTS, TWONN_ROUNDS, FRAMES = 5000, 10, 11  # Appendix C
COLUMNS = {
    "twonn": "TwoNN",
    "twonn_std": "its std",
    "effective_rank": "effective rank",
    "condition": "condition at 0.9",
    "mean_abs_kurtosis": "mean abs. kurtosis",
    "median_abs_kurtosis": "median",
    "percent_below_half": "% below 0.5",
    "percent_below_one": "% below 1",
}
PAPER = {  # on 10,000 ImageNet images, in the order of COLUMNS
    "pixel": (33.6, 1.3, 45, 2000, 0.923, 0.958, 0.0, 70.6),
    "sd-vae": (None, None, 98, None, 0.467, 0.228, 74.2, 86.7),
    "dinov2-b": (32.6, 0.8, 327, 56, 0.114, 0.083, 98.7, 99.7),
}


@dataclass
class Config:
    images: Path
    spaces: tuple[Literal["pixel", "sd-vae", "dinov2-s", "dinov2-b"], ...] = ("pixel", "dinov2-s")
    """sd-vae needs `pip install diffusers`."""
    out: Path = Path("out/geometry")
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
    """One pass over x, (n, dim): the centred Gram matrix, and each varying coordinate's excess kurtosis (Eq. 7).

    The n-by-n Gram matrix holds all distances and the whole PCA spectrum. The covariance would take 300 GB.
    """
    gram, kurtosis = np.zeros((len(x), len(x))), []
    for start in range(0, x.shape[1], 4096):
        block = x[:, start : start + 4096].astype(np.float64)
        block -= block.mean(axis=0)
        gram += block @ block.T
        variance = np.square(block, out=block).mean(axis=0)
        varying = variance > 1e-20
        kurtosis.append(np.square(block, out=block).mean(axis=0)[varying] / variance[varying] ** 2 - 3)
    return gram, np.concatenate(kurtosis)


def squared_distances(gram: np.ndarray, points: np.ndarray, others: np.ndarray) -> np.ndarray:
    return gram.diagonal()[points, None] + gram.diagonal()[others] - 2 * gram[np.ix_(points, others)]


def distinct_points(gram: np.ndarray) -> np.ndarray:
    """The first of each group of points that differ only by float32 rounding."""
    index, rounding = np.arange(len(gram)), 1e-10 * gram.diagonal().mean()
    chunks = np.array_split(index, len(gram) // 500 + 1)
    first = np.concatenate([(squared_distances(gram, c, index) <= rounding).argmax(axis=1) for c in chunks])
    return index[first == index]


def twonn(gram: np.ndarray, points: np.ndarray) -> tuple[float, float]:
    """Intrinsic dimension from the ratio of second to first neighbour distances (Eq. 6), and its spread."""

    def log_ratios(points: np.ndarray) -> np.ndarray:
        _, first, second = np.partition(squared_distances(gram, points, points), (0, 1, 2))[:, :3].T
        require((second > first).any(), "TwoNN is undefined: every point's two nearest neighbours are equally far")
        return 0.5 * np.log(second / first)[second > first]

    rng = np.random.default_rng(0)
    if len(points) > TWONN_POINTS:
        rounds = [1 / log_ratios(rng.choice(points, TWONN_POINTS, replace=False)).mean() for _ in range(TWONN_ROUNDS)]
        return float(np.mean(rounds)), float(np.std(rounds, ddof=1))
    ratios = log_ratios(points)  # too few for the paper's subsamples: use all, and resample the ratios
    return float(1 / ratios.mean()), float(np.std(1 / rng.choice(ratios, (200, len(ratios))).mean(axis=1), ddof=1))


def effective_rank(spectrum: np.ndarray) -> float:
    """The exponential of the spectrum's entropy (Eq. 5)."""
    share = spectrum[spectrum > 0] / spectrum.sum()
    return float(np.exp(-(share * np.log(share)).sum()))


def condition(spectrum: Any, t: Any) -> Any:
    """Of the noisy state's covariance, (1 - t)^2 I + t^2 H, over the kept components."""
    return ((1 - t) ** 2 + t**2 * spectrum[0]) / ((1 - t) ** 2 + t**2 * spectrum[-1])


def require_points(count: int, components: int) -> None:
    least = max(components + 1, 4)
    advice = f". Pass --components {count - 1} or fewer" if count >= 4 else ""
    require(count >= least, f"{components} components need at least {least} distinct images, not {count}{advice}")


def measure(x: np.ndarray, components: int = 512) -> dict[str, Any]:
    components = min(components, x.shape[1])
    gram, kurtosis = scan(x)
    points, variance = distinct_points(gram), gram.trace() / (len(x) - 1)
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
    if space in ENCODERS:
        encoder = Encoder(space, size).to(device)
        return lambda pixels: encoder(pixels)[:, 1:]
    require(find_spec("diffusers"), "the sd-vae space needs `pip install diffusers`")
    from diffusers import AutoencoderKL

    download.from_hub("stabilityai/sd-vae-ft-mse", "config.json", "1 kB")
    weights = download.from_hub("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors", "335 MB")
    vae = AutoencoderKL.from_pretrained(weights.parent, low_cpu_mem_usage=False).to(device)
    scale = vae.config.scaling_factor  # as latent diffusion sees it
    return lambda pixels: vae.encode(pixels.to(device).permute(0, 3, 1, 2) / 127.5 - 1).latent_dist.mean * scale


def coordinates(embed: Callable[[Tensor], Tensor], images: Images, chosen: np.ndarray, config: Config) -> np.ndarray:
    x, count = np.empty((0, 0), np.float32), 0
    with progress("embed", len(chosen)) as bar:
        for _, pixels in images.batches(chosen, config.size, config.batch):
            block = embed(pixels).flatten(1).cpu().numpy()
            x = x if count else np.empty((len(chosen), block.shape[1]), np.float32)
            x[count : count + len(block)] = block
            count += len(block)
            bar.update(len(block))
    require_points(count, min(config.components, x.shape[1] or config.components))
    return x[:count]


def blends(ends: Tensor, encoder: Encoder, decoder: Decoder) -> tuple[Tensor, Tensor, Tensor]:
    """Frames between two images: blended as pixels, blended as features and decoded, and those features."""
    weight, (a, b) = torch.linspace(0, 1, FRAMES)[:, None, None], encoder(ends).cpu()
    features = torch.lerp(a, b, weight)
    return (
        torch.lerp(ends[0].float(), ends[1].float(), weight[..., None]).round().byte(),
        decoder.pixels(features),
        features,
    )


def interpolate(images: Images, encoder: Encoder, decoder: Decoder, config: Config) -> dict[str, Any]:
    """Appendix C: the error of encoding and decoding each frame, over same-class pairs. Also draws Figure 3."""
    rng, labels, curves, rows = np.random.default_rng(0), images.labels, [], list[tuple[str, Tensor]]()
    paired = np.flatnonzero(np.bincount(labels)[labels] > 1)
    require(len(paired), "interpolation needs a class with at least 2 images. --pairs 0 leaves it out")
    pairs = [
        rng.choice(np.flatnonzero(labels == y), 2, replace=False) for y in labels[rng.choice(paired, config.pairs)]
    ]
    firsts = rng.choice(len(images), 3)
    crossed = [(i, rng.choice(np.flatnonzero((labels != labels[i]) | (labels.max() == 0)))) for i in firsts]
    pixels = dict(zip(*images.read(np.unique([*pairs, *crossed]), config.size), strict=True))

    def readable(pairs: list[Any]) -> list[Tensor]:
        return [torch.stack([pixels[a], pixels[b]]) for a, b in pairs if a in pixels and b in pixels]

    require(readable(pairs) and readable(crossed), "too few of the chosen pairs can be read. Raise --pairs")
    with progress("interpolate", len(pairs)) as bar:
        for ends in readable(pairs):
            *paths, features = blends(ends, encoder, decoder)
            again = [encoder(frames).cpu() for frames in paths]
            errors = [((decoder.pixels(z).float() - frames) / 255) ** 2 for z, frames in zip(again, paths, strict=True)]
            cosine = torch.cosine_similarity(again[1][:, 1:].flatten(1), features[:, 1:].flatten(1))
            curves.append(torch.stack([*(error.mean(dim=(1, 2, 3)) for error in errors), cosine]))
            bar.update()
    for ends in readable(crossed):
        rows += zip(("pixels", "features"), blends(ends, encoder, decoder)[:2], strict=True)
    save_sheet(config.out / "figure3.png", rows)
    mean = dict(zip(("pixel_mse", "feature_mse", "cosine"), torch.stack(curves).mean(0), strict=True))
    return {key: c.mean().item() for key, c in mean.items()} | {"curves": {key: c.tolist() for key, c in mean.items()}}


def draw(spaces: dict[str, Any], round_trip: dict[str, Any] | None, out: Path) -> None:
    t = np.linspace(0, 0.99, 100)
    with plot(out / "figure1.png", 1, 4 if round_trip else 3, panel=(3.3, 3)) as axes:
        for space, result in spaces.items():
            spectrum = np.array(result["curves"]["spectrum"])
            share, rank = spectrum / result["curves"]["variance"], np.arange(len(spectrum)) + 1
            axes[0].plot(rank, share.cumsum(), label=space)
            axes[1].semilogy(rank, share)
            axes[2].semilogy(t, condition(spectrum, t))
        axes[0].set(xlabel="principal components", ylabel="cumulative share of variance")
        axes[1].set(xlabel="principal component", ylabel="share of variance")
        axes[2].set(xlabel="t", ylabel="condition number")
        axes[0].legend()
        if round_trip:
            for key, style, label in (("pixel_mse", "k--", "pixel blend"), ("feature_mse", "k-", "feature blend")):
                axes[3].plot(np.linspace(0, 1, FRAMES), round_trip["curves"][key], style, label=label)
            axes[3].set(xlabel="position between two images", ylabel="round-trip MSE", ylim=0)
            axes[3].legend()
    with plot(out / "figure2.png") as (axis,):
        for space, result in spaces.items():
            edges, density = result["curves"]["kurtosis"]
            axis.stairs(density, edges, label=space)
        axis.set(xlabel="excess kurtosis (0 is Gaussian)", ylabel="density of coordinates")
        axis.legend()


def table(spaces: dict[str, Any]) -> str:
    rows = [["space", *COLUMNS.values()], ["---"] * (len(COLUMNS) + 1)]
    for space, result in spaces.items():
        rows.append([f"{space}, ours", *(f"{result[key]:.{3 if 'kurtosis' in key else 1}f}" for key in COLUMNS)])
        if space in PAPER:
            rows.append([f"{space}, paper", *("" if value is None else str(value) for value in PAPER[space])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in rows)


@torch.no_grad()
def main(config: Config) -> dict[str, Any]:
    require_at_least(1, config, "num", "components", "batch")
    require_at_least(0, config, "pairs")
    require_size(config.size)
    require(config.spaces, "--spaces needs at least one name")
    require(runtime.is_vacant(config.out) or (config.out / "geometry.json").exists(), f"{config.out} holds other files")
    device, images = runtime.setup(), Images(config.images)
    chosen = np.sort(np.random.default_rng(0).permutation(len(images))[: config.num])
    require_points(len(chosen), config.components)
    embeddings = {space: embedding(space, config.size, device) for space in config.spaces}
    first = next((space for space in config.spaces if space in ENCODERS), "")
    require(first or not config.decoder, "--decoder needs its DINOv2 space in --spaces")
    decoder = None
    if first and config.pairs:
        decoder = released.find_decoder(config.decoder, first, config.size, "interpolation")

    spaces: dict[str, Any] = {}
    for space, embed in embeddings.items():
        say(f"measuring {space}")
        spaces[space] = measure(coordinates(embed, images, chosen, config), config.components)
    write_json(config.out / "geometry.json", spaces)
    (config.out / "figure3.png").unlink(missing_ok=True)  # an earlier measurement's
    results, round_trip = dict(spaces), None
    if decoder:
        encoder = Encoder(first, config.size).to(device)
        results["interpolation"] = round_trip = interpolate(images, encoder, decoder.to(device), config)
        write_json(config.out / "geometry.json", results)
    draw(spaces, round_trip, config.out)
    (config.out / "table.md").write_text(table(spaces))
    print(table(spaces))
    return {name: {key: value for key, value in result.items() if key != "curves"} for name, result in results.items()}


if __name__ == "__main__":
    runtime.run(main, Config)
