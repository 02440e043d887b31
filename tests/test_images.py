"""Photo folders as people really have them."""

import os
import shutil
import struct
import unicodedata
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from helpers import call, make_photos, picture
from PIL import Image

import geometry
import sample
from support.errors import UserError
from support.images import Images


def loaded(image, name, **options):
    folder = Path(name + ".folder")
    folder.mkdir()
    image.save(folder / name, **options)
    return Images(folder).read([0], 32)[1][0].numpy().astype(int)


def names(found):
    return ["/".join(parts) for parts in (found.source.names[row] for row in found.rows)]


STORED = {  # how a camera stores an upright array under each EXIF orientation
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_loads_upright(orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    turned = Image.fromarray(STORED[orientation](np.asarray(picture(0))))
    quality = {} if suffix == "tif" else {"quality": 98}
    assert (
        np.abs(loaded(turned, f"a.{suffix}", exif=exif, **quality) - loaded(picture(0), "b.png")).mean() < 5
    )


def twins():
    colour = picture(1)
    grey, palette = colour.convert("L"), colour.quantize(64)
    deep = np.asarray(grey).astype(np.uint16) * 257
    alpha = np.where(np.arange(48) < 20, 0, 255).astype(np.uint8) * np.ones((40, 1), np.uint8)
    on_white = Image.fromarray(np.where(alpha[..., None], colour, 255).astype(np.uint8))
    return {
        "16-bit.png": (Image.fromarray(deep), grey),
        "16-bit.tif": (Image.fromarray(deep.astype(">u2")), grey),
        "float.tif": (Image.fromarray(np.asarray(grey, np.float32) / 255), grey),
        "grey.png": (grey, grey),
        "grey.pgm": (grey, grey),
        "colour.ppm": (colour, colour),
        "palette.png": (palette, palette),
        "cmyk.tif": (colour.convert("CMYK"), colour),
        "alpha.png": (Image.fromarray(np.dstack([colour, alpha])), on_white),
    }


@pytest.mark.parametrize("name", twins())
def test_unusual_modes_load_like_their_rgb_twin(name):
    image, twin = twins()[name]
    assert np.array_equal(loaded(image, name), loaded(twin.convert("RGB"), "twin.png"))


def test_files_are_found_once_in_a_portable_order(tmp_path):
    root, decomposed = tmp_path / "photos", unicodedata.normalize("NFD", "été")
    files = [
        "B/1.JPG",
        "B/deep/er/2.jpeg",
        "a b/3.webp",
        "a b/4.tif",
        f"{decomposed}/5.bmp",
        "../outside/6.png",
    ]
    for name in [*files, "__MACOSX/B/7.png", ".ipynb_checkpoints/8.png", "B/._1.jpg"]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture(0).save(root / name)
    (root / "notes").mkdir()
    for name in (".DS_Store", "notes/todo.txt", "B/Thumbs.db"):
        (root / name).write_text("x")
    for link, target in {
        "linked": "../outside",
        "A": "B",
        "B/loop": "..",
        "a b/again.JPG": "../B/1.JPG",
    }.items():
        (root / link).symlink_to(target)
    found = Images(root)
    assert names(found) == [*files[:4], "linked/6.png", "été/5.bmp"]
    assert found.classes == ["B", "a b", "linked", "été"]
    assert found.labels.tolist() == [0, 0, 1, 1, 2, 3]
    assert found.read(range(6), 16)[0] == list(range(6))


def test_a_flat_folder_is_one_class_and_a_loose_image_is_left_out(tmp_path, capsys):
    root = make_photos(tmp_path / "all", {"cats": 2})
    assert Images(root / "cats").classes == ["cats"]
    picture(0).save(root / "stray.png")
    assert Images(root).classes == ["cats"]
    assert "leaving out 1 image(s) beside the class folders of" in capsys.readouterr().err


@pytest.mark.parametrize(
    "splits",
    [
        ("train", "val"),
        ("Train", "test", "extra"),
        ("train",),
        ("train2017", "val2017"),
        ("seg_train", "seg_test", "seg_pred"),
        ("training_set", "test_set"),
        ("trainSet", "testSet"),
        ("trainset", "valset"),
        ("Training Data", "Test"),
        ("train_images", "test_imgs"),
    ],
)
def test_splits_are_not_classes(tmp_path, splits):
    with pytest.raises(UserError, match="data splits"):
        Images(make_photos(tmp_path / "set", {f"{split}/cats": 1 for split in splits}))


@pytest.mark.parametrize(
    "classes", [["bus", "train"], ["bullet_train", "freight train", "test_tube"], ["devil", "valley"]]
)
def test_a_class_may_be_called_train(tmp_path, classes):
    assert Images(make_photos(tmp_path / "set", dict.fromkeys(classes, 1))).classes == classes


def test_damaged_and_absurd_images_are_named_and_skipped(tmp_path, capsys):
    root = make_photos(tmp_path / "photos", {"a": 5})
    whole = (root / "a/000.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + whole[24:29]
    (root / "a/001.png").write_bytes(whole[: len(whole) // 2])
    (root / "a/002.png").write_bytes(b"")
    (root / "a/003.png").write_bytes(whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:])
    (root / "a/dangling.png").symlink_to("gone.png")
    Image.new("L", (1, 600_000)).save(root / "a/thin.png")
    found = Images(root)
    assert found.read(range(7), 32)[0] == [0, 4]
    assert sorted(Path(found.name(i)).stem for i in found.skipped) == [
        "001",
        "002",
        "003",
        "dangling",
        "thin",
    ]
    assert "003.png: it has over 500,000,000 pixels" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["IMG.HEIC", "renamed.jpg"])
def test_heic_is_read_with_the_extra_and_counted_without(tmp_path, monkeypatch, capsys, name):
    pillow_heif.from_pillow(picture(0)).save(tmp_path / name, quality=95)
    phone = Images(tmp_path).read([0], 32)[1][0].numpy()
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    found = Images(tmp_path)
    assert found.read([0], 32)[0] == [] and len(found.skipped) == 1
    assert "pip install pillow-heif" in capsys.readouterr().err
    assert np.abs(phone - loaded(picture(0), "b.png")).mean() < 6


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("channels", [(), (1,), (3,)])
def test_npz_rows_and_labels(save, channels):
    data = np.random.default_rng(0).integers(0, 256, (5, 16, 16, *channels), dtype=np.uint8)
    save("set.npz", data, np.array([10, 2, 2, 10, 7]))
    found = Images(Path("set.npz"))
    assert [found.classes[y] for y in found.labels] == ["10", "2", "2", "10", "7"]
    expected = np.broadcast_to(data.reshape(5, 16, 16, -1), (5, 16, 16, 3))
    assert np.array_equal(found.read([4, 1], 16)[1], expected[[4, 1]])


@pytest.mark.parametrize(
    "arrays, cause",
    [
        ({"images": np.zeros((2, 8, 8, 3))}, "uint8"),
        ({"images": np.zeros((2, 3, 8, 8), np.uint8)}, "height, width"),
        ({"images": np.zeros((2, 3, 1024), np.uint8)}, r"not uint8 \(2, 3, 1024\)"),
        ({"images": np.zeros((2, 8, 8), np.uint8), "fine": [0, 1], "coarse": [0, 0]}, "has fine, coarse"),
        ({"photos": np.zeros((2, 8, 8), np.uint8)}, "holds photos, but needs an array named images"),
        ({"images": np.zeros((2, 8, 8), np.uint8), "labels": [1]}, "2 images but 1 labels"),
        (
            {"images": np.zeros((2, 8, 8), np.uint8), "labels": [0, 5], "classes": ["a"]},
            "index distinct classes",
        ),
    ],
)
def test_a_wrong_npz_names_the_cause(arrays, cause):
    np.savez("set.npz", **arrays)
    with pytest.raises(UserError, match=cause):
        Images(Path("set.npz"))


def test_an_npz_is_known_by_its_contents(tmp_path):
    pixels = np.zeros((3, 8, 8), np.uint8)
    for name, array in {"first": pixels, "copy": pixels, "edited": pixels + 1}.items():
        np.savez(tmp_path / name, images=array, labels=[0, 0, 1])
    os.utime(tmp_path / "copy.npz", (0, 0))
    first, copy, edited = (
        Images(tmp_path / f"{name}.npz").fingerprint() for name in ("first", "copy", "edited")
    )
    assert first == copy != edited


def test_our_own_outputs_are_never_photos(pipeline, capsys):
    root = shutil.copytree(pipeline / "photos", Path("photos"))
    Path("photos/cats/run.json").write_text("{}")  # another tool's
    picture(0).save("photos/cats/loss.png")
    expected = names(Images(root))
    shutil.copytree(pipeline / "cache", "photos/cache")
    shutil.copytree(pipeline / "run", "photos/out/run")
    call(
        geometry,
        "--images",
        root,
        "--size",
        16,
        "--components",
        2,
        "--pairs",
        0,
        "--out",
        "photos/out/geometry",
    )
    for out in ("photos/out/samples/001", "photos/dogs", "photos"):
        call(sample, "--ckpt", pipeline / "run", "--steps", 1, "--num", 3, "--out", out)
    assert len(expected) == 25 and names(Images(root)) == expected
    assert "leaving out nanoRiT's own pictures in photos, photos/cache" in capsys.readouterr().err
    assert len(Images(root / "out/samples/001")) == 3
