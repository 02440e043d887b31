"""Pictures for people: sheets of images with captions, and one look for every plot."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from support.files import atomic

GAP = 2
MARGIN = 8
CAPTION_WIDTH = 240
STYLE: Any = {"axes.spines.top": False, "axes.spines.right": False, "legend.frameon": False, "font.size": 9}


def save_sheet(path: Path, rows: Sequence[tuple[str, Tensor]]) -> None:
    """One row for each (caption, pixels), with pixels (n, size, size, 3) uint8."""
    font = ImageFont.truetype(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", 13)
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
    from matplotlib.figure import Figure  # slow to import, and sampling never plots

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(panel[0] * columns, panel[1] * rows), dpi=110, layout="constrained")
        yield figure.subplots(rows, columns, squeeze=False).ravel()
        with atomic(path) as scratch:
            figure.savefig(scratch)
