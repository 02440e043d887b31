"""A second job starts in the middle of a first one."""

import shutil
from pathlib import Path

import pytest
from helpers import OFFICIAL, call, clustered_cache, contents, make_photos

import decode
import encode
import geometry
import sample
import train
from support import checkpoint
from support.errors import UserError

NANO = "--model", "nano", "--batch", 4, "--steps", 1


@pytest.fixture
def meanwhile(at_call):
    """Run `second` when the first job first calls that function. Returns a list that gets its outcome."""

    def arrange(owner, name, second):
        outcomes = []

        def attempt():
            try:
                outcomes.append(second())
            except UserError as error:
                outcomes.append(str(error))

        at_call(owner, name, 1, attempt)
        return outcomes

    return arrange


def test_a_second_training_job_is_refused_before_the_first_has_saved(cache, meanwhile):
    clustered_cache(Path("other"), classes=["x", "y", "z"], seed=1)
    second = meanwhile(train, "update", lambda: call(train, *NANO, "--cache", "other"))
    call(train, *NANO)
    assert "another job is writing" in second[0]
    assert checkpoint.load("out/run").spec.classes == ["ash", "birch", "cedar"]
    assert not Path("out/run/.lock").exists()


def test_a_job_whose_folder_is_replaced_stops_and_leaves_the_new_one_alone(cache, meanwhile):
    def replace_it():
        shutil.rmtree("out/run")
        call(train, *NANO, "--seed", 1)
        Path("out/run/.lock").touch()  # as while the new job is still running
        return contents(Path("out/run"))

    second = meanwhile(train, "update", replace_it)
    with pytest.raises(UserError, match="out/run was removed or replaced"):
        call(train, *NANO)
    assert contents(Path("out/run")) == second[0]


def test_the_other_scripts_stop_too_when_their_folder_is_removed(pipeline, meanwhile):
    photos = "--images", pipeline / "photos", "--size", 16, "--out", "gone"
    jobs = [
        (decode, ("--cache", "gone", "--steps", 1, "--width", 32, "--overwrite"), decode.Fit, "update"),
        (encode, photos, encode.Encoder, "forward"),
        (geometry, (*photos, "--components", 2, "--spaces", "pixel"), geometry, "measure"),
        (sample, (*OFFICIAL, "--steps", 1, "--latents", "--out", "gone"), sample, "draw"),
    ]
    shutil.copytree(pipeline / "cache", "gone")
    for script, flags, *where in jobs:
        meanwhile(*where, lambda: shutil.rmtree("gone"))
        with pytest.raises(UserError, match="removed or replaced"):
            call(script, *flags)
        assert not Path("gone").exists()


def test_encoding_fitting_and_measuring_hold_their_folders(pipeline, meanwhile):
    flags = "--images", make_photos(Path("photos"), {"a": 6}), "--size", 16
    jobs = [
        (encode, flags, encode.Encoder, "forward"),
        (decode, ("--steps", 1, "--width", 32), decode.Fit, "update"),
        (geometry, (*flags, "--components", 2, "--spaces", "pixel"), geometry, "measure"),
    ]
    for script, flags, *where in jobs:
        second = meanwhile(*where, lambda: call(script, *flags))  # noqa: B023
        call(script, *flags)
        assert "another job is writing" in second[0]


def test_two_sample_jobs_get_a_folder_each_and_never_share_one(meanwhile):
    flags = *OFFICIAL, "--steps", 1, "--num", 2
    second = meanwhile(sample, "draw", lambda: call(sample, *flags))
    assert (call(sample, *flags)["out"].name, second[0]["out"].name) == ("001", "002")
    second = meanwhile(sample, "draw", lambda: call(sample, *flags, "--out", "same"))
    call(sample, *flags, "--out", "same")
    assert "another job is writing" in second[0]


@pytest.mark.parametrize(
    "name, script, flags",
    [
        ("run.json", train, NANO),
        ("samples.json", sample, OFFICIAL),
        ("geometry.json", geometry, ("--images", "photos")),
    ],
)
def test_another_tools_record_is_not_overwritten(cache, name, script, flags):
    Path("theirs").mkdir()
    Path("theirs", name).write_text('{"format": 1, "experiment": "mine"}')
    before = contents(Path("theirs"))
    with pytest.raises(UserError, match="holds"):
        call(script, *flags, "--out", "theirs")
    assert contents(Path("theirs")) == before
