"""Pictures and tables for people: sheets of images, one look for every plot, and the geometry's report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from support.files import atomic

FONT = "matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf"
GAP = 2
MARGIN = 8
CAPTION_WIDTH = 240
STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False, "font.size": 9}


def save_sheet(path: Path, rows: Sequence[tuple[str, Tensor]]) -> None:
    """One row for each (caption, pixels), with pixels (n, size, size, 3) uint8."""
    font = ImageFont.truetype(str(distribution("matplotlib").locate_file(FONT)), 13)
    captions = [" ".join(caption.split()) for caption, _ in rows]
    left = min(int(max(map(font.getlength, captions))), CAPTION_WIDTH) + 2 * MARGIN
    step = rows[0][1].shape[1] + GAP
    columns = max(len(pixels) for _, pixels in rows)
    sheet = Image.new("RGB", (left + step * columns, step * len(rows)), "white")
    for row, (caption, (_, pixels)) in enumerate(zip(captions, rows, strict=True)):
        while font.getlength(caption) > CAPTION_WIDTH:
            caption = caption[:-2] + "…"
        ImageDraw.Draw(sheet).text((MARGIN, (row + 0.5) * step), caption, "black", font, anchor="lm")
        for column, image in enumerate(pixels):
            sheet.paste(Image.fromarray(np.asarray(image)), (left + column * step, row * step))
    with atomic(path) as scratch:
        sheet.save(scratch)


@contextmanager
def plot(
    path: Path, rows: int = 1, columns: int = 1, panel: tuple[float, float] = (4.2, 3.2)
) -> Iterator[Any]:
    """Yield a flat array of axes, then save the figure."""
    import matplotlib  # slow to import, and sampling never plots
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(panel[0] * columns, panel[1] * rows), dpi=110, layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False).ravel()
        with atomic(path) as scratch:
            figure.savefig(scratch)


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


def geometry_table(spaces: dict[str, Any]) -> str:
    rows = [["space", *COLUMNS.values()], ["---"] * (len(COLUMNS) + 1)]
    for space, result in spaces.items():
        ours = [f"{result[key]:.{3 if 'kurtosis' in key else 1}f}" for key in COLUMNS]
        rows.append([f"{space}, ours", *ours])
        if space in PAPER:
            theirs = ["" if value is None else str(value) for value in PAPER[space]]
            rows.append([f"{space}, paper", *theirs])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in rows)


def geometry_plots(
    spaces: dict[str, Any], round_trip: dict[str, Any] | None, condition: Callable[..., Any], out: Path
) -> None:
    t = np.linspace(0, 0.99, 100)
    with plot(out / "figure1.png", 1, 4 if round_trip else 3, panel=(3.3, 3)) as axes:
        for space, result in spaces.items():
            spectrum = np.array(result["curves"]["spectrum"])
            share = spectrum / result["curves"]["variance"]
            rank = np.arange(len(spectrum)) + 1
            axes[0].plot(rank, share.cumsum(), label=space)
            axes[1].semilogy(rank, share)
            axes[2].semilogy(t, condition(spectrum, t))
        axes[0].set(xlabel="principal components", ylabel="cumulative share of variance")
        axes[1].set(xlabel="principal component", ylabel="share of variance")
        axes[2].set(xlabel="t", ylabel="condition number")
        axes[0].legend()
        if round_trip:
            for kind, style in (("pixel", "k:"), ("decoded_pixel", "k--"), ("feature", "k-")):
                errors = round_trip["curves"][f"{kind}_mse"]
                axes[3].plot(
                    np.linspace(0, 1, len(errors)), errors, style, label=f"{kind.replace('_', ' ')} blend"
                )
            axes[3].set(xlabel="position between two images", ylabel="round-trip MSE", ylim=0)
            axes[3].legend()
    with plot(out / "figure2.png") as (axis,):
        for space, result in spaces.items():
            edges, density = result["curves"]["kurtosis"]
            axis.stairs(density, edges, label=space)
        axis.set(xlabel="excess kurtosis (0 is Gaussian)", ylabel="density of coordinates")
        axis.legend()
