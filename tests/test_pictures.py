"""Colour profiles, deep greys and flawed metadata."""

import io
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import call, contents, picture
from PIL import Image, PngImagePlugin
from torchvision.datasets.folder import pil_loader

import decode
import encode
import fid
from support.cache import Cache, pixel_hashes
from support.errors import UserError
from support.pixels import RAW, prepare

# Published matrices from linear RGB to XYZ under D50, which ICC profiles use.
SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
ADOBE = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
D50 = ADOBE.sum(axis=1)
SCENE = picture(3, 32, 32)
GREY = np.asarray(SCENE.convert("L"))


def xyz(values):
    return b"XYZ \0\0\0\0" + struct.pack(">3i", *np.rint(65536 * values).astype(int))


def gamma(value):
    return b"curv\0\0\0\0" + struct.pack(">IH2x", 1, round(256 * value))


def profile(space, tags, kind=b"mntr"):
    """ICC version 2, from the specification."""
    tags = tags | {b"wtpt": xyz(D50)}
    table, body = struct.pack(">I", len(tags)), b""
    for name, data in tags.items():
        table += name + struct.pack(">II", 132 + 12 * len(tags) + len(body), len(data))
        body += data
    header = struct.pack(">I4xI", 128 + len(table) + len(body), 0x02100000) + kind + space + b"XYZ "
    return (header + bytes(12) + b"acsp" + bytes(28) + xyz(D50)[8:]).ljust(128, b"\0") + table + body


def linear(image):
    values = np.asarray(image) / 255
    return np.where(values < 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def as_bytes(values):
    return Image.fromarray(np.rint(255 * values).astype(np.uint8))


def in_adobe_rgb(image):
    tags = {name + b"XYZ": xyz(column) for name, column in zip((b"r", b"g", b"b"), ADOBE.T, strict=True)}
    tags |= {name + b"TRC": gamma(2.2) for name in (b"r", b"g", b"b")}
    values = (linear(image) @ SRGB.T @ np.linalg.inv(ADOBE).T).clip(0, 1) ** (1 / 2.2)
    return as_bytes(values), profile(b"RGB ", tags)


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def error(data, expected=SCENE, pixels="srgb"):
    return np.abs(prepare(data, 32, pixels) - np.array(expected.convert("RGB"), float)).mean()


@pytest.mark.parametrize("kind", ["png", "tiff", "webp", "jpeg"])
def test_a_colour_profile_is_converted(kind):
    image, icc = in_adobe_rgb(SCENE)
    options = {"jpeg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}.get(kind, {})
    data = saved(image, kind, icc_profile=icc, **options)
    assert error(data) < 1.5 and error(data, pixels=RAW) > 5


def test_a_grey_profile_is_converted():
    data = saved(
        as_bytes(linear(GREY) ** (1 / 1.5)), "png", icc_profile=profile(b"GRAY", {b"kTRC": gamma(1.5)})
    )
    assert error(data, Image.fromarray(GREY)) < 1


def test_a_press_profile_is_converted():
    """This press prints with black ink alone, and its light falls linearly with the ink."""
    corners = np.rint(np.array([D50, 0 * D50] * 8) * 32768).astype(">u2")  # K varies fastest
    ramp = struct.pack(">2H", 0, 65535)
    table = b"mft2\0\0\0\0\4\3\2\0" + (65536 * np.eye(3)).astype(">i4").tobytes() + struct.pack(">2H", 2, 2)
    icc = profile(b"CMYK", {b"A2B0": table + 4 * ramp + corners.tobytes() + 3 * ramp}, b"prtr")
    inks = Image.merge("CMYK", [*SCENE.split(), as_bytes(1 - linear(GREY))])
    assert error(saved(inks, "tiff", icc_profile=icc), Image.fromarray(GREY)) < 3


def exif(orientation):
    """With the resolution as text, where a fraction belongs."""
    entries = struct.pack(">HHIH2x", 0x0112, 3, 1, orientation) + struct.pack(">HHI4s", 0x011A, 2, 3, b"72")
    return b"Exif\0\0MM\0*\0\0\0\x08\0\2" + entries + bytes(4)


def flawed():
    turned = SCENE.rotate(90)
    long_text = PngImagePlugin.PngInfo()
    long_text.add_itxt("XML:com.adobe.xmp", " " * 3_000_000, zip=True)
    adobe, icc = in_adobe_rgb(turned)
    plain = saved(SCENE, "png")
    return {
        "text for a number": saved(turned, "png", exif=exif(6)),
        "the same in a JPEG": saved(turned, "jpeg", exif=exif(6), quality=100, subsampling=0),
        "no such orientation": saved(SCENE, "png", exif=exif(77)),
        "unreadable EXIF": saved(SCENE, "png", exif=b"Exif\0\0nonsense"),
        "long text": saved(adobe, "png", pnginfo=long_text, exif=exif(6), icc_profile=icc),
        "a wrong checksum": plain[:33] + b"\0\0\0\3tEXta\0b" + bytes(4) + plain[33:],
        "a damaged profile": saved(SCENE, "png", icc_profile=b"nonsense"),
        "a profile for grey": saved(SCENE, "png", icc_profile=profile(b"GRAY", {b"kTRC": gamma(1)})),
    }


@pytest.mark.parametrize("flaw", flawed())
def test_a_flaw_in_metadata_costs_no_photo(flaw):
    assert error(flawed()[flaw]) < 1.5


def test_damaged_pixels_are_still_refused_beside_flawed_metadata():
    with pytest.raises(OSError):
        prepare(flawed()["a wrong checksum"][:-200], 32)


def tiff(data, bits, photometric):
    tags = {256: 32, 257: 32, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 32, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return (
        b"II*\0" + struct.pack("<I", 8 + len(data)) + data + struct.pack("<H", len(tags)) + entries + bytes(4)
    )


def test_deep_greys_load_as_declared():
    twelve = np.rint(GREY * (4095 / 255)).astype(np.uint16)
    packed = int("".join(f"{value:012b}" for value in twelve.ravel()), 2).to_bytes(32 * 48)
    negative = (65535 - GREY.astype(np.uint16) * 257).astype("<u2").tobytes()
    assert error(tiff(packed, 12, 1), Image.fromarray(GREY)) == 0
    assert error(tiff(negative, 16, 0), Image.fromarray(GREY)) == 0
    half = np.where(np.arange(32) < 16, 1, GREY.astype(np.uint16) * 257).astype(np.uint16)
    on_white = np.where(np.arange(32) < 16, 255, GREY).astype(np.uint8)
    assert error(saved(Image.fromarray(half), "png", transparency=1), Image.fromarray(on_white)) == 0
    for undeclared in (saved(Image.fromarray(twelve), "png"), saved(SCENE.convert("I"), "tiff")):
        with pytest.raises(UserError, match="may hold 8 to 12 bits"):
            prepare(undeclared, 32)


def tagged_photos():
    Path("photos").mkdir()
    for index in range(4):
        image, icc = in_adobe_rgb(picture(index, 32, 32))
        image.putalpha(200)
        image.save(f"photos/{index}.png", icc_profile=icc, exif=exif(6))


@pytest.mark.slow
def test_raw_pixels_are_torchvisions_and_the_cache_remembers_it():
    tagged_photos()
    flags = "--images", "photos", "--size", 32
    call(encode, *flags, "--raw-pixels")
    official = np.array([pil_loader(f"photos/{index}.png") for index in range(4)])
    assert Cache(Path("cache")).hashes.tolist() == [
        pixel_hashes(image[None])[0] for image in torch.tensor(official)
    ]
    assert call(decode, "--steps", 1, "--width", 32)["held_out"] == 1
    with pytest.raises(UserError, match="made with --raw-pixels"):
        call(encode, *flags)


@pytest.mark.slow
def test_saved_moments_remember_how_their_pixels_were_read():
    tagged_photos()
    flags = "--features", "dinov2-s", "--size", 32
    call(fid, "photos", "--save", "raw.npz", "--raw-pixels", *flags)
    call(fid, "photos", "--save", "shown.npz", *flags)
    for sides in (("photos", "raw.npz"), ("raw.npz", "photos"), ("photos", "shown.npz")):
        assert call(fid, *sides, *flags)["frechet"] < 1e-2
    for sides in (("raw.npz", "shown.npz"), ("photos", "shown.npz", "--raw-pixels")):
        with pytest.raises(UserError, match="only one side is read with --raw-pixels"):
            call(fid, *sides, *flags)


@pytest.mark.slow
def test_a_cache_that_records_no_way_of_reading_still_finds_its_photos(monkeypatch):
    tagged_photos()
    with monkeypatch.context() as patch:
        patch.setattr("support.pixels.to_srgb", lambda *_: None)
        call(encode, "--images", "photos", "--size", 32)
    info = json.loads(Path("cache/cache.json").read_text())
    del info["pixels"]
    Path("cache/cache.json").write_text(json.dumps(info))
    features = contents(Path("cache"))["features-000.bin"]
    Path("photos/0.png").touch()
    call(encode, "--images", "photos", "--size", 32)
    assert call(decode, "--steps", 1, "--width", 32)["held_out"] == 1
    assert contents(Path("cache"))["features-000.bin"] == features
