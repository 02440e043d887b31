"""One picture, as people save them, to the square 8-bit RGB crop that the encoder gets."""

import importlib.util
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from support.errors import reading, require

MAX_PIXELS = 500_000_000  # above any camera's; Pillow's own limit refuses a 200-megapixel phone


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, 8 bits a colour, and transparency laid over white."""
    image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":  # deep greyscale, which Pillow's `convert` would clip to white
        values = np.asarray(image)
        white = 1.0 if image.mode == "F" else 65535.0
        within = values.min() >= 0 and values.max() <= white
        require(within, f"the picture's values are outside 0 to {white:g}")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def crop(image: Image.Image, size: int) -> np.ndarray:
    """ADM's centre crop, which the released model was trained on. Returns (size, size, 3) uint8."""
    require(max(image.size) / min(image.size) * size**2 <= MAX_PIXELS, "it is too long and thin to resize")
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    left = (image.width - size) // 2
    top = (image.height - size) // 2
    return np.asarray(image.crop((left, top, left + size, top + size)))


def prepare(source: str | Path | Image.Image, size: int) -> np.ndarray:
    """Any picture as the encoder gets it."""
    with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as image:
        require(image.width * image.height <= MAX_PIXELS, f"it has over {MAX_PIXELS:,} pixels")
        return crop(to_rgb(image), size)


def load_one(picture: str | Path | Image.Image, size: int) -> torch.Tensor:
    """For a picture that was asked for by itself: it is refused, where a folder's would be skipped."""
    if isinstance(picture, Image.Image):
        return torch.tensor(prepare(picture, size))
    kind = type(picture).__name__
    require(isinstance(picture, str | Path), f"a picture must be a PIL image or a path, not a {kind}")
    path = Path(picture).expanduser()
    open_heic()
    with reading(path, "an image"):
        return torch.tensor(prepare(path, size))


def open_heic() -> bool:
    """Let Pillow read HEIC, if the extra is installed."""
    if installed := importlib.util.find_spec("pillow_heif") is not None:
        importlib.import_module("pillow_heif").register_heif_opener()
    return installed
