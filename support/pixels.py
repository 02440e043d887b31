"""One picture, as people save them, to the square 8-bit RGB crop that the encoder gets."""

import importlib.util
import io
import re
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from support.errors import reading, require

Stored = str | Path | bytes | np.ndarray | Image.Image
MAX_PIXELS = 500_000_000  # above any camera's; Pillow's own limit refuses a 200-megapixel phone
HEIC_ADVICE = "HEIC needs `pip install pillow-heif`"
# The ways to read pixels. A cache records its own.
SRGB = "srgb"  # as a viewer shows them
RAW = "raw"  # as the official loader has them: no rotation, no profile, and no transparency
UPRIGHT = "upright"  # of caches that record none: no profile, and deep greys taken as 16 bits


def opened(picture: Stored) -> AbstractContextManager[Image.Image]:
    if isinstance(picture, Image.Image):
        return nullcontext(picture)
    if isinstance(picture, np.ndarray):
        return Image.fromarray(picture)
    return Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture)


def upright(image: Image.Image) -> Image.Image:
    """Only the orientation is read. Pillow's own way rewrites every tag, and fails on a flawed one."""
    image.load()  # which turns a TIFF by itself
    orientation = 1
    with suppress(Exception):
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    if orientation == 1:
        return image
    bare = image.copy()
    bare.info = {key: value for key, value in image.info.items() if key == "transparency"}
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(bare)


def shallow(image: Image.Image, tags: dict[int, Any], careful: bool) -> Image.Image:
    """Deep greyscale as 8 bits, which Pillow's `convert` would clip to white. `tags` are a TIFF's."""
    values = np.asarray(image)
    white = 1.0 if image.mode == "F" else 65535.0
    if careful and tags.get(ExifTags.Base.BitsPerSample) == (12,):
        white = 4095.0
    require(values.min() >= 0 and values.max() <= white, f"the picture's values are outside 0 to {white:g}")
    if careful:
        cause = (
            f"its 16-bit values reach only {values.max()}, so it may hold 8 to 12 bits, or be nearly black"
        )
        require(
            not 0 < values.max() < white / 16 or image.mode == "F", f"{cause}. Scale it to the full range"
        )
        if tags.get(ExifTags.Base.PhotometricInterpretation) == 0:  # zero is white
            values = white - values
        if "transparency" in image.info:
            values = np.where(values == image.info["transparency"], white, values)
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


@lru_cache(maxsize=32)
def to_srgb(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is damaged, or is not for this kind of picture."""
    with suppress(ImageCms.PyCMSError, OSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        intent = ImageCms.Intent.RELATIVE_COLORIMETRIC
        flags = ImageCms.Flags.BLACKPOINTCOMPENSATION
        return ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", intent, flags=flags
        )
    return None


def as_shown(image: Image.Image, size: int, careful: bool) -> Image.Image:
    """Upright, 8 bits a colour, transparency laid over white, cropped, and in sRGB."""
    profile = image.info.get("icc_profile")
    tags = getattr(image, "tag_v2", {})
    grey = image.mode[0] in "1IF" or image.mode in ("L", "LA")
    colour = "CMYK" if image.mode == "CMYK" else "RGB"
    mode = "L" if grey else colour
    transform = to_srgb(profile, mode) if careful and isinstance(profile, bytes) else None
    image = upright(image)
    if image.mode[0] in "IF":
        image = shallow(image, tags, careful)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if transform:  # after the crop, which has a hundredth of a photo's pixels
        return transform.apply(crop(image.convert(mode), size))
    return crop(image.convert("RGB"), size)


def crop(image: Image.Image, size: int) -> Image.Image:
    """ADM's centre crop, which the released model was trained on."""
    require(max(image.size) / min(image.size) * size**2 <= MAX_PIXELS, "it is too long and thin to resize")
    while min(image.size) >= 2 * size:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    scale = size / min(image.size)
    image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    left = (image.width - size) // 2
    top = (image.height - size) // 2
    return image.crop((left, top, left + size, top + size))


def prepare(picture: Stored, size: int, pixels: str = SRGB) -> np.ndarray:
    """Any picture as the encoder gets it: (size, size, 3) uint8."""
    try:
        with opened(picture) as image:
            require(image.width * image.height <= MAX_PIXELS, f"it has over {MAX_PIXELS:,} pixels")
            shown = (
                crop(image.convert("RGB"), size) if pixels == RAW else as_shown(image, size, pixels == SRGB)
            )
            return np.asarray(shown)
    except (OSError, ValueError, SyntaxError) as error:
        require(not lacks_heic(picture), HEIC_ADVICE)
        data = start_of(picture, 8)
        if data == b"\x89PNG\r\n\x1a\n" and (mended := without_flawed_chunks(start_of(picture, -1))):
            return prepare(mended, size, pixels)
        if isinstance(error, UnidentifiedImageError):  # whose message would show an address in memory
            raise ValueError("it is not an image in a known format") from error
        raise


def start_of(picture: Stored, length: int) -> bytes:
    """The file's first bytes, or all with -1. Empty if there is no such file."""
    if isinstance(picture, str | Path | bytes):
        with (
            suppress(OSError),
            io.BytesIO(picture) if isinstance(picture, bytes) else open(picture, "rb") as file,
        ):
            return file.read(length)
    return b""


def without_flawed_chunks(png: bytes) -> bytes | None:
    """Leave out the metadata chunks that Pillow refuses. None if there are none."""
    kept = [png[:8]]
    start = 8
    while start + 12 <= len(png):
        length = int.from_bytes(png[start : start + 4])
        chunk = png[start : start + 12 + length]
        start += len(chunk)
        if chunk[4:5].islower() and chunk[4:8] != b"tRNS":  # the picture can do without it
            try:
                Image.open(io.BytesIO(png[:33] + chunk + b"\0\0\0\0IDAT"))  # after the header alone
            except (OSError, ValueError, SyntaxError):
                continue
        kept.append(chunk)
    return b"".join(kept) if sum(map(len, kept)) < start else None


def lacks_heic(picture: Stored) -> bool:
    """By content, since phones and mail programs often call such a file .jpg."""
    is_heic = re.match(rb"(?s)....ftyp(he[iv][cxms]|mif1|msf1)", start_of(picture, 12))
    return bool(is_heic) and importlib.util.find_spec("pillow_heif") is None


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


def masked_patches(mask: Any, picture: str | Path | Image.Image, grid: int) -> torch.Tensor:
    """Which patches of the picture's crop a mask of the whole picture touches, (N,). White is true."""
    if isinstance(mask, Image.Image):
        grey_and_alpha = np.asarray(upright(mask).convert("LA"), np.float32)
        mask = grey_and_alpha.prod(axis=2) / 255**2  # transparent is false
    require(isinstance(mask, np.ndarray | torch.Tensor), "a mask must be an array, a tensor or a PIL image")
    values = torch.as_tensor(mask.copy() if isinstance(mask, np.ndarray) else mask).cpu().float()
    with opened(picture if isinstance(picture, Image.Image) else Path(picture).expanduser()) as image:
        width, height = upright(image).size
    needed = f"the mask must have the picture's shape, {(height, width)}"
    require(values.shape == (height, width), f"{needed}, not {tuple(values.shape)}")
    side = min(height, width)
    centre = values[(height - side) // 2 :, (width - side) // 2 :][:side, :side]
    patches = F.adaptive_max_pool2d(centre[None], grid).flatten() > 0.5
    require(patches.any(), "the mask is true, or white, nowhere in the picture's centre square")
    return patches


def open_heic() -> None:
    """Let Pillow read HEIC, if the extra is installed."""
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
