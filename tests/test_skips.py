"""Images that cannot be read are reported and tried again, and too many of them stop the job."""

import json
import os
from pathlib import Path

import pillow_heif
import pytest
from helpers import call, contents, launch, make_photos, picture
from PIL import Image

import decode
import encode
import fid
import geometry
from support.errors import UserError
from support.images import Images

pytestmark = pytest.mark.slow
ENCODE = "--images", "photos", "--size", 16


def damage(*paths):
    """In place, so that the folder looks unchanged. Returns a function that undoes it."""
    originals = {path: (path.read_bytes(), path.stat()) for path in map(Path, paths)}

    def write(whole):
        for path, (data, status) in originals.items():
            path.write_bytes(data if whole else bytes(len(data)))
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))

    write(False)
    return lambda: write(True)


def features(folder):
    return {name: data for name, data in contents(Path(folder)).items() if name != "cache.json"}


def test_a_folder_of_heic_stops_without_the_extra_and_is_whole_with_it(monkeypatch):
    make_photos(Path("photos"), {"a": 2})
    for index in range(6):
        pillow_heif.from_pillow(picture(index)).save(f"photos/a/{index}.heic")
    call(encode, *ENCODE, "--out", "clean")
    with monkeypatch.context() as patch:
        patch.setattr("importlib.util.find_spec", lambda name: None)
        patch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
        with pytest.raises(UserError, match="6 of 8 images.*pip install pillow-heif"):
            call(encode, *ENCODE)
    assert call(encode, *ENCODE)["skipped"] == [] and features("cache") == features("clean")


def test_a_lost_class_stops_every_script_until_the_folder_is_mended():
    make_photos(Path("photos"), {"a": 70, "rare": 1})
    damage("photos/rare/000.png")
    jobs = {
        encode: ENCODE,
        fid: ("photos", "--save", "moments.npz", "--features", "dinov2-s", "--size", 16),
        geometry: (*ENCODE, "--components", 2, "--spaces", "pixel"),
    }
    for script, flags in jobs.items():
        with pytest.raises(UserError, match="no readable image of the class rare"):
            call(script, *flags)
    for path in sorted(Path("photos").glob("*/*.png"))[5:]:
        path.unlink()
    call(encode, *ENCODE)
    call(encode, *ENCODE, "--out", "clean")
    assert contents(Path("cache")) == contents(Path("clean"))


def test_a_finished_cache_stays_as_it_is_when_a_photo_is_repaired():
    make_photos(Path("photos"), {"a": 5, "b": 4})
    repair = damage("photos/a/003.png")
    call(encode, *ENCODE)
    before = contents(Path("cache"))
    assert call(encode, *ENCODE)["skipped"] == ["photos/a/003.png"]
    repair()
    with pytest.raises(UserError, match="1 image.* can be read now.*another --out"):
        call(encode, *ENCODE)
    assert contents(Path("cache")) == before
    assert call(encode, *ENCODE, "--out", "more")["images"] == 9


def test_running_out_of_memory_is_not_a_damaged_file(monkeypatch):
    images = Images(make_photos(Path("photos"), {"a": 1}))

    def too_large(*_):
        raise MemoryError

    monkeypatch.setattr(Image.Image, "resize", too_large)
    with pytest.raises(MemoryError):
        images.read([0], 16)


def test_every_processs_skips_are_named_and_listed():
    make_photos(Path("photos"), {"a": 8})
    broken = ["photos/a/001.png", "photos/a/006.png"]
    damage(*broken)
    flags = "photos", "--save", "moments.npz", "--features", "dinov2-s", "--size", 16
    done = launch("fid.py", *flags, processes=2, check=False)
    result = json.loads(done.stdout.splitlines()[-1])
    assert (result["skipped"], result["generated_count"]) == (broken, 6)
    assert all(f"skipping {name}" in done.stderr for name in broken)


def test_a_decoder_is_not_fitted_on_the_few_images_that_still_match():
    make_photos(Path("photos"), {"a": 20})
    call(encode, *ENCODE)
    for index in range(4, 20):
        picture(100 + index).save(f"photos/a/{index:03}.png")
    with pytest.raises(UserError, match="only 4 of the cache's 20"):
        call(decode, "--steps", 1)
