"""One set of photos in every form that people have it, and the layouts that hide their labels."""

import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from helpers import OFFICIAL, call, contents, interrupt, launch, make_photos, picture, write_cache
from timm.data import ImageNetInfo

import decode
import demo
import encode
import fid
import sample
import train
from support.cache import Cache
from support.errors import UserError
from support.images import Images

NAMES = ["NA", "café", "old, grey owl"]
LABELS = [0, 0, 1, 1, 1, 2, 2, 2]


@pytest.fixture(autouse=True)
def own_library_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / ".datasets"))


def jpeg(index):
    picture(index).save(file := io.BytesIO(), "jpeg")
    return file.getvalue()


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data if isinstance(data, bytes) else data.encode())


def parquet(path, rows=range(8), labels=LABELS, names=NAMES, **columns):
    table = {"image": [{"bytes": jpeg(i), "path": None} for i in rows], "label": [labels[i] for i in rows]}
    data = datasets.Dataset.from_dict(table | columns).cast_column("image", datasets.Image())
    put(path, b"")
    with open(path, "wb") as file:
        data.cast_column("label", datasets.ClassLabel(names=names)).to_parquet(file)


def tar(path, members):
    put(path, b"")
    with tarfile.open(path, "w") as archive:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def webdataset(path, rows, labels=LABELS):
    pairs = [{f"{i:03}.jpg": jpeg(i), f"{i:03}.cls": b"%d" % labels[i]} for i in rows]
    tar(path, {name: data for pair in pairs for name, data in pair.items()})


def flat(table, text, folder="set"):
    for index in range(8):
        put(f"{folder}/img{index}.jpg", jpeg(index))
    put(table, text)
    return folder


def rows(template, header="", end="\n"):
    lines = [template.format(i=index, j=7 - index, name=NAMES[y], y=y) for index, y in enumerate(LABELS)]
    return end.join(filter(None, [header, *lines[::-1]])) + end


def as_folder():
    for index, y in enumerate(LABELS):
        put(f"set/{NAMES[y]}/{index}.jpg", jpeg(index))
    return "set"


def as_parquet():
    parquet("set [1]/data/train-00000-of-00002.parquet", range(5))
    parquet("set [1]/data/train-00001-of-00002.parquet", range(5, 8))
    parquet("set [1]/data/test-00000-of-00001.parquet", range(2))
    return "set [1],split=train"


def as_repository():
    parquet("set/small/train-00000-of-00001.parquet", range(3))
    parquet("set/full/train-00000-of-00001.parquet")
    picture(0).save("set/banner.png")
    parts = [f"- config_name: {name}\n  data_files: {name}/train-*\n" for name in ("small", "full")]
    put("set/README.md", f"---\nconfigs:\n{''.join(parts)}---\n")
    return "set,config=full"


def as_plain_parquet():
    table = pyarrow.table({"photo": list(map(jpeg, range(8))), "kind": [NAMES[y] for y in LABELS]})
    pyarrow.parquet.write_table(table, "set[1].parquet")
    return "set[1].parquet,label=kind"


def as_tars():
    webdataset("set/000.tar", range(3))
    webdataset("set/001.tar", range(3, 8))
    put("set/_info.json", "{}")
    pyarrow.parquet.write_table(pyarrow.table({"url": ["nowhere"]}), "set/000.parquet")  # as img2dataset does
    return "set"


def as_tar_with_json(split=("all", "all")):
    members = {}
    for index, y in enumerate(LABELS):
        record = {"label": NAMES[y], "note": None if index < 6 else "late", "split": split[index % 2]}
        members |= {f"{index}.jpg": jpeg(index), f"{index}.json": json.dumps(record).encode()}
    tar("set.tar", members)
    return "set.tar"


def as_edm():
    pairs = [[f"{index // 3:05}/img{index}.jpg", y] for index, y in enumerate(LABELS)]
    for index, (name, _) in enumerate(pairs):
        put(f"set/{name}", jpeg(index))
    put("set/dataset.json", json.dumps({"labels": pairs}))
    return "set"


def numbered(table, text, folder="set"):
    for index in range(8):
        put(f"{folder}/{index:04}.jpg", jpeg(index))
    put(table, text)
    return folder


def as_nested():
    put("set/sample_submission.csv", rows("{i},0", "id,label"))
    return (
        numbered("set/train.csv", rows('{i},"{name}"', "id,label"), "set/train/train")
        + ",table=set/train.csv,file=id"
    )


CLEAN = rows('img{i}.jpg,"{name}"', "file_name,label")
EXCEL = rows(".\\img{i}.jpg;{name} ;", "File_Name;Label;", "\r\n") + ";;\r\n"
FORMS = {
    "folder": as_folder,
    "parquet": as_parquet,
    "repository": as_repository,
    "plain parquet": as_plain_parquet,
    "tar with json": as_tar_with_json,
    "csv": lambda: flat("set/metadata.csv", CLEAN),
    "Excel, UTF-8": lambda: flat("set/metadata.csv", EXCEL.encode("utf-8-sig")),
    "Excel, Windows": lambda: flat("set/metadata.csv", ("sep=;\r\n" + EXCEL).encode("cp1252")),
    "Excel, UTF-16": lambda: flat("set/metadata.csv", EXCEL.replace(";", "\t").encode("utf-16")),
    "jsonl": lambda: flat("set/metadata.jsonl", rows('{{"file_name": "img{i}.jpg", "label": "{name}"}}')),
    "title and empty rows": lambda: flat(
        "set/Metadata.CSV", "Birds, 2024\n\n" + CLEAN.replace("\n", "\n,\n")
    ),
    "commas in a heading": lambda: flat(
        "set/metadata.csv", rows("img{i}.jpg;{name}", "File name;Label;w, h")
    ),
    "a title like a heading": lambda: flat(
        "set/metadata.csv", "Label,split\n" + CLEAN.replace("label", "label,m|f")
    ),
    "other suffixes": lambda: flat("set/metadata.csv", CLEAN.replace(".jpg", ".PNG")),
    "no-break spaces": lambda: flat("set/metadata.csv", CLEAN.replace("y o", "y\xa0o", 1)),
    "another machine's paths": lambda: flat("set/metadata.csv", CLEAN.replace("img", "C:\\photos\\set\\img")),
    "Kaggle": lambda: (
        flat("set/train.csv", rows('img{i},"{name}"', "id,breed"), "set/train")
        + ",table=set/train.csv,file=id,label=breed"
    ),
    "named, elsewhere": lambda: flat("a, b/c.tsv", CLEAN) + ",table=set/../a, b/c.tsv",
    "with a row number": lambda: numbered(
        "set/metadata.csv", rows('{j},{i:04}.jpg,"{name}"', "id,file_name,label")
    ),
    "zeros dropped": lambda: numbered("set/metadata.csv", rows('{i},"{name}"', "id,label")) + ",file=id",
    "train/train": as_nested,
    "no header": lambda: flat("a.csv", rows("{name};img{i}")) + ",table=a.csv,file=2,label=1",
    "tars, numbered": as_tars,
    "EDM2, numbered": as_edm,
    "floats, numbered": lambda: flat("set/metadata.csv", rows("img{i}.jpg,{y}.0", "file_name,label")),
    "list, numbered": lambda: flat("a.txt", rows("img{i}.jpg  {y}")) + ",table=a.txt,file=1,label=2",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_the_same_pixels_and_classes(form):
    images = Images(Path(FORMS[form]()))
    assert images.classes == (["0", "1", "2"] if "numbered" in form else NAMES)
    assert images.labels.tolist() == LABELS
    expected = Images(Path(flat("notes", "", "plain") + ",label=none")).read(range(8), 32)[1]
    assert np.array_equal(images.read(range(8), 32)[1], expected)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["parquet", "tars, numbered", "Excel, UTF-8", "EDM2, numbered"])
def test_the_scripts_take_every_form(form, capsys):
    os.rename(as_folder(), "folder")
    address = FORMS[form]()
    call(encode, "--images", "folder", "--size", 16, "--out", "expected")
    assert "8 images in 3 class(es): NA (2), café (3), old, grey owl (3)" in capsys.readouterr().err
    call(encode, "--images", address, "--size", 16)
    ours, expected = contents(Path("cache")), contents(Path("expected"))
    assert all(ours[name] == expected[name] for name in ("features-000.bin", "index.safetensors"))
    assert call(decode, "--steps", 1, "--width", 32)["held_out"] == 1
    scores = call(fid, address, "folder", "--features", "dinov2-s", "--size", 16)
    assert scores["frechet"] == pytest.approx(0, abs=1e-2) and scores["recall"] == 1


@pytest.mark.slow
def test_a_killed_job_resumes_on_a_copy_of_its_shards_in_two_processes():
    labels = [index % 3 for index in range(150)]
    parquet("set/train-0.parquet", range(150), labels)
    call(encode, "--images", "set", "--size", 16, "--out", "whole")
    assert interrupt("encode.py", "--images", "set", "--size", 16, at=("os.rename", ".bin", 2)) == -9
    first = Path("cache/features-000.bin").stat().st_mtime_ns
    shutil.copytree("set", "copy", copy_function=shutil.copy)
    assert launch("encode.py", "--images", "copy", "--size", 16, processes=2)["images"] == 150
    assert Path("cache/features-000.bin").stat().st_mtime_ns == first
    assert Cache(Path("cache")).info["id"] == Cache(Path("whole")).info["id"]


def test_a_hub_name_asks_the_library_for_that_split_alone(monkeypatch):
    as_parquet()
    os.renames("set [1]", "owner/name")  # the library takes a local folder of that name for the Hub's
    images = Images(Path("hf:owner/name,split=test"))
    assert (len(images), images.classes, images.address) == (2, ["NA"], "hf:owner/name,split=test")
    assert not list(Path(".datasets").rglob("*train*.arrow"))


@pytest.mark.parametrize("cached_by", ["nanoRiT", "the user"])
def test_a_cached_hub_set_loads_offline(monkeypatch, cached_by):
    as_parquet()
    os.renames("set [1]", "owner/name")
    address = Path("hf:owner/name,split=test")
    online = Images(address)
    if cached_by == "the user":
        shutil.rmtree(".datasets")
        datasets.load_dataset("owner/name")
        os.rename(".datasets/name", ".datasets/owner___name")  # as a set from the real Hub is filed
    shutil.rmtree("owner")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    offline = Images(address)
    assert (len(offline), offline.classes, offline.stored(1)) == (2, ["NA"], online.stored(1))
    assert cached_by == "the user" or offline.fingerprint() == online.fingerprint()


def test_the_hubs_imagenet_keeps_the_released_models_labels():
    imagenet = ImageNetInfo()
    names = imagenet.label_descriptions(detailed=False)
    names[517] = "crane2"
    parquet("set.parquet", labels=[999, 517, 134, 1, 1, 1, 1, 0], names=names)
    assert Images(Path("set.parquet")).classes == [
        "n01440764",
        "n01443537",
        "n02012849",
        "n03126707",
        "n15075141",
    ]
    webdataset("set.tar", range(3), labels=[10, 2, 100])
    assert Images(Path("set.tar")).labels.tolist() == [1, 0, 2]


def several_splits():
    return as_parquet().removesuffix(",split=train")


def unlabelled_split():
    parquet("set.parquet", labels=[-1] * 8)
    return "set.parquet"


def plain_tar(name="set.tar"):
    tar(name, {f"{kind}/{index}.jpg": jpeg(index) for kind in ("cats", "dogs") for index in range(3)})
    return Path(name).parts[0]


def wrapped():
    make_photos(Path("set/pets"), {"cats": 1, "dogs": 1})
    return "set"


def other_names():
    parquet("set/a.parquet")
    parquet("set/b.parquet", names=NAMES[::-1])
    return "set"


def with_splits():
    text = "".join(f'img{i}.jpg,"{NAMES[y]}",{("train", "Test")[i % 2]}\n' for i, y in enumerate(LABELS))
    return flat("set/metadata.csv", "file_name,label,split\n" + text)


def storage_folders(table="set/metadata.csv"):
    for index in range(8):
        put(f"set/part{index // 4}/img{index}.jpg", jpeg(index))
    put(table, rows('{j},img{i},"{name}"', "lesion,image,dx"))
    return "set"


def twice_named():
    make_photos(Path("set"), {"a": 1, "b": 1})
    put("set/metadata.csv", "file_name,label\n000.png,ash\n")
    return "set"


def saved_to_disk():
    datasets.Dataset.from_dict({"image": [jpeg(0)]}).save_to_disk("set")
    return "set"


def mostly_loose():
    make_photos(Path("set"), {"thumbnails": 1})
    return flat("notes", "")


ATTRIBUTES = rows("img{i}.jpg 1 {y}", "8\nHat Smiling ")  # CelebA's has no heading over the names
REFUSED = {
    "b.parquet numbers its classes unlike": other_names,
    "over 2 cells for img7.jpg": lambda: flat("set/metadata.csv", CLEAN.replace('"', "")),
    "over 2 cells.*number the columns": lambda: flat("a.txt", ATTRIBUTES) + ",table=a.txt,file=1,label=Hat",
    "column 'file_name'. It has lesion, image, dx. Add ,file=": storage_folders,
    "has no metadata.csv.*add ,table=": lambda: flat("set/export.csv", CLEAN) + ",label=label",
    "has '/up/a1-img0.jpg', and a file is 'img7.jpg'": lambda: flat(
        "set/metadata.csv", CLEAN.replace("img", "/up/a1-img")
    ),
    "'000.png' in .* could be a/000.png or b/000.png": twice_named,
    "metadata.csv and metadata.jsonl": lambda: (
        put("set/metadata.jsonl", "{}") or flat("set/metadata.csv", CLEAN)
    ),
    "only in case.*: Café, café": lambda: flat("set/metadata.csv", CLEAN.replace("café", "Café", 1)),
    "spreadsheet's errors: #N/A": lambda: flat("set/metadata.csv", CLEAN.replace("NA", "#N/A")),
    "set has the splits test, train. Add ,split=NAME": with_splits,
    "a split is never the label": lambda: with_splits() + ",label=split",
    "a.xlsx holds no text": lambda: flat("a.xlsx", b"PK\3\4" + bytes(range(256))) + ",table=a.xlsx",
    "a.csv does not exist": lambda: flat("set/a.csv", CLEAN) + ",table=a.csv",
    "a.txt has over 2 cells": lambda: (
        flat("a.txt", rows("img{i}.jpg {name}")) + ",table=a.txt,file=1,label=2"
    ),
    "has 'test/img0.jpg', and a file": lambda: (
        flat("a.csv", CLEAN.replace("img", "test/img")) + ",table=a.csv"
    ),
    "has the splits none, test": lambda: (
        flat("set/metadata.csv", "file_name,split\nimg0.jpg,test") + ",label=folders"
    ),
    "has the splits test, train. Add ,split=NAME to the path, or": lambda: as_tar_with_json(
        split=["train", "test"]
    ),
    "8 image.* beside the class folders": mostly_loose,
    "save_to_disk.*to_parquet": saved_to_disk,
    "Git LFS pointer": lambda: put("set/a.parquet", "version https://git-lfs.github.com/spec/v1") or "set",
    "no column 'label'. It has kind": lambda: as_plain_parquet().removesuffix(",label=kind"),
    "has the splits train, test. Add ,split=NAME": several_splits,
    "Config name is missing": lambda: as_repository().removesuffix(",config=full"),
    "every label must index": unlabelled_split,
    "set.tar holds no labels.*unpack it first": plain_tar,
    "set holds no labels.*unpack it first": lambda: plain_tar("set/n01440764.tar"),
    "set.zip is an archive: unpack it first": lambda: shutil.make_archive("set", "zip", as_folder()),
    "pets.tar.gz: unpack it first": lambda: put("set/pets.tar.gz", "") or "set",
    "cannot load set.parquet": lambda: put("set.parquet", "nonsense") or "set.parquet",
    "If those are the classes, pass set/pets": wrapped,
    "It has file_name, text": lambda: flat(
        "set/metadata.csv", rows("img{i}.jpg,photo {i}", "file_name,text")
    ),
    "no label for 1 image.*'img7.jpg', and its 'gone.jpg'": lambda: flat(
        "set/metadata.csv", CLEAN.replace("img7", "gone")
    ),
    "img0.jpg two values": lambda: flat("set/metadata.csv", CLEAN + "img0.jpg,other"),
    "column 'sort'. It has file_name, label": lambda: flat("set/metadata.csv", CLEAN) + ",label=sort",
    "has no split train to choose": lambda: as_folder() + ",split=train",
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_ambiguous_is_refused_with_what_to_pass(message):
    with pytest.raises(UserError, match=message):
        Images(Path(REFUSED[message]()))


def test_the_advice_works():
    assert Images(Path(wrapped(), "pets")).classes == ["cats", "dogs"]
    assert Images(Path("set,label=folders")).classes == ["pets"]
    assert Images(Path(plain_tar("other.tar") + ",label=none")).classes == ["other"]
    assert Images(make_photos(Path("odd,label=none"), {"a": 1, "b": 1})).classes == ["a", "b"]


@pytest.mark.parametrize(
    "make, words, counts",
    [
        (storage_folders, ",file=image,label=dx", [2, 3, 3]),
        (storage_folders, ",label=folders", [4, 4]),
        (lambda: storage_folders("set/scans.csv"), ",table=set/scans.csv,file=image,label=dx", [2, 3, 3]),
        (lambda: flat("a.txt", ATTRIBUTES), ",table=a.txt,file=1,label=3", [2, 3, 3]),
        (with_splits, ",split=test", [1, 1, 2]),
        (with_splits, ",split=train,label=none", [4]),
        (with_splits, ",split=all", [2, 3, 3]),
        (lambda: flat("set/metadata.jsonl", "{damaged"), ",label=folders", [8]),
        (mostly_loose, ",label=folders", [1]),
        (mostly_loose, ",label=none", [9]),
    ],
)
def test_the_words_that_a_refusal_gives_work(make, words, counts):
    assert np.bincount(Images(Path(make() + words)).labels).tolist() == counts


def test_shards_need_the_extra(monkeypatch):
    monkeypatch.setattr("support.hf_datasets.find_spec", lambda name: None)
    with pytest.raises(UserError, match="pip install datasets"):
        Images(Path(as_plain_parquet()))


def announced(address, capsys):
    capsys.readouterr()
    Images(Path(address)).announce()
    return capsys.readouterr().err.splitlines()


def test_no_other_file_is_opened_in_the_folder_or_beside_it(monkeypatch, capsys):
    for name in ("orders.csv", "labels.csv", "metadata.csv", "metadata.json", "labels.npy", "md5sums.txt"):
        put(name, CLEAN)
    for name in ("train.csv", "captions.tsv", "LICENSE.txt", "metadata.json", "img0.jpg.txt"):
        flat(f"cats/{name}", CLEAN, "cats")
    with monkeypatch.context() as patch:
        for opener in ("builtins.open", "io.open"):
            patch.setattr(opener, lambda path, *_, **__: pytest.fail(f"opened {path}"))
        [line] = announced("cats", capsys)
    assert "8 images in 1 class(es): cats (8)" in line and "add ,table=PATH" in line


def test_one_line_says_where_the_labels_came_from(capsys):
    put("set/LICENSE.txt", "credits")
    [line] = announced(as_folder(), capsys)
    assert line.endswith("The labels are the subfolders' names")
    put("set/metadata.csv", rows('"{name}/{i}.jpg",photo {i}', "file_name,text"))
    [line] = announced("set", capsys)
    assert (
        "café (3)" in line
        and "metadata.csv has file_name, text: to take them from one, add ,label=COLUMN" in line
    )
    flat("hot/_classes.csv", rows("img{i}.jpg, {y}, 0", "filename, ash, birch"), "hot")
    [line] = announced("hot,table=hot/_classes.csv,file=filename,label=ash", capsys)
    assert line.endswith("2 (3). The labels are the column 'ash' of hot/_classes.csv")


def test_doubtful_names_are_pointed_out(capsys):
    flat("set/metadata.csv", CLEAN.replace("café", "кот").encode("cp1251"))
    [line] = announced("set", capsys)
    assert "save it as UTF-8" in line and "not as missing labels: NA" in line
    flat("set/metadata.csv", CLEAN.replace("café", "猫"))
    [line] = announced("set", capsys)
    assert "猫 (3)" in line and "UTF-8" not in line


def test_a_table_labels_only_the_folder_that_its_paths_lead_to():
    for split in ("train", "test"):
        numbered(
            "a.csv", rows("/data/train/{i:04}.jpg,{y}\n/data/test/{i:04}.jpg,other", "file_name,label"), split
        )
    classes = [Images(Path(f"{split},table=a.csv")).classes for split in ("train", "test")]
    assert classes == [["0", "1", "2"], ["other"]]


def test_a_data_sets_split_column_is_never_its_label_and_is_never_mixed():
    columns = {"image": list(map(jpeg, range(8))), "label": [NAMES[y] for y in LABELS], "split": [0, 1] * 4}
    data = datasets.Dataset.from_dict(columns).cast_column(
        "split", datasets.ClassLabel(names=["train", "test"])
    )
    for name in ("set.parquet", "train-0.parquet"):
        data.to_parquet(name)
    np.savez("set.npz", images=np.zeros((8, 8, 8), np.uint8), labels=LABELS, split=["train", "test"] * 4)
    for name in ("set.parquet", "set.npz"):
        with pytest.raises(UserError, match="has the splits test, train"):
            Images(Path(name), need_labels=False)
        assert Images(Path(f"{name},split=test")).labels.tolist() == LABELS[1::2]
    images = Images(Path("train-0.parquet"))  # whose name states the split
    assert (images.classes, images.rows.tolist()) == (NAMES, [0, 2, 4, 6])


@pytest.mark.slow
def test_a_cache_is_of_one_split_and_its_decoder_finds_the_images():
    for index in range(8):
        put(f"set/{index}.jpg", jpeg(index))
    put("a.csv", "file_name,label,split\n" + "".join(f"{i}.jpg,ash,{'ab'[i % 2]}\n" for i in range(8)))
    call(encode, "--images", "set,table=a.csv,split=a", "--size", 16)
    with pytest.raises(UserError, match="made from other images"):
        call(encode, "--images", "set,table=a.csv,split=b", "--size", 16)
    os.chdir("cache")
    assert call(decode, "--cache", ".", "--steps", 1, "--width", 32)["held_out"] == 1


@pytest.mark.slow
def test_a_cache_from_a_table_that_was_once_discovered_still_works():
    named = flat("train.csv", CLEAN) + ",table=train.csv"
    call(encode, "--images", named, "--size", 16)
    info = json.loads(Path("cache/cache.json").read_text())
    Path("cache/cache.json").write_text(json.dumps(info | {"source": "set"}))  # as b539d5b recorded it
    assert call(decode, "--steps", 1, "--width", 32)["held_out"] == 1
    assert list(call(encode, "--images", named, "--size", 16)["classes"]) == NAMES


@pytest.mark.slow
def test_numbered_classes_have_a_mix_too():
    make_photos(Path("generated"), {"0": 4, "1": 4})
    flat("set/metadata.csv", "file_name,label\n" + "".join(f"img{i}.jpg,{i // 7}\n" for i in range(8)))
    flags = "--features", "dinov2-s", "--size", 16
    assert call(fid, "generated", "set", *flags)["class_mix_difference"] == 3 / 8
    assert "class_mix_difference" not in call(fid, make_photos(Path("named"), {"a": 4}), "set", *flags)


@pytest.mark.slow
def test_the_demo_says_each_thing_once(capsys):
    make_photos(Path("photos"), {"a": 4, "b": 4})
    put("photos/cover.jpg", jpeg(0))
    put("photos/a/raw.cr2", "")
    put("photos/a/000.png", "damaged")
    call(demo, "--images", "photos", "--steps", 1, "--size", 32)
    said = capsys.readouterr().err
    assert [said.count(words) for words in ("cover.jpg", "raw.cr2", "000.png", "The labels are")] == [1] * 4


def test_a_cell_names_a_file_whatever_spaces_its_name_has():
    put("set/at 1.02\u202fPM  copy.jpg", jpeg(0))
    put("set/metadata.csv", "file_name,label\nat 1.02\u202fPM  copy.jpg,ash")
    assert Images(Path("set")).classes == ["ash"]


def test_a_table_that_cannot_be_read_stops_only_what_needs_its_labels():
    flat("set/metadata.jsonl", "{damaged")
    assert len(Images(Path("set"), need_labels=False)) == len(Images(Path("set,label=none"))) == 8


def test_edm2s_layout_without_labels_is_one_class():
    put(as_edm() + "/dataset.json", '{"labels": null}')
    put("address labels.xlsx", "")
    assert Images(Path("set")).classes == ["set"]
    put("set/dataset.json", '{"name": "another tool\'s"}')
    assert len(Images(Path("set")).classes) == 3
    assert Images(Path(flat("notes", "", "flat"))).classes == ["flat"]


def test_folder_names_that_are_not_utf8_stay_apart():
    make_photos(Path("set"), {os.fsdecode(name.encode("gbk")): 1 for name in "猫狗"})
    assert Images(Path("set")).labels.tolist() == [0, 1]


@pytest.mark.parametrize("key", ["label", "y", "cls"])
def test_an_npz_keeps_labels_under_other_names(key):
    np.savez(
        "set.npz", images=np.zeros((8, 8, 8), np.uint8), classes=[b"cat", b"dog", b"owl"], **{key: LABELS}
    )
    images = Images(Path("set.npz"))
    assert (images.classes, images.labels.tolist()) == (["cat", "dog", "owl"], LABELS)


def test_samples_keep_their_class_names_even_if_those_are_numbers_or_splits():
    classes = sorted(map(str, range(12))) + ["test", "train"]
    write_cache(Path("cache"), torch.ones(14, 1, 17, 24), torch.arange(14), classes)
    call(train, "--model", "nano", "--batch", 2, "--steps", 1)
    call(
        sample,
        *OFFICIAL[4:],
        "--steps",
        1,
        "--classes",
        2,
        "test",
        "train",
        "--num",
        3,
        "--npz",
        "--out",
        "a",
    )
    for form in ("a", "a/images", "a/samples.npz"):
        assert Images(Path(form)).classes == ["2", "test", "train"]


@pytest.mark.slow
def test_a_copy_is_the_same_set_and_new_photos_take_two_commands(capsys):
    flags = "--images", flat("set/metadata.csv", CLEAN), "--size", 16
    call(encode, *flags)
    call(train, "--model", "nano", "--batch", 2, "--steps", 1)
    written = Path("cache/features-000.bin").stat().st_mtime_ns
    shutil.copytree("set", "copy", copy_function=shutil.copy)
    for _ in range(2):
        call(encode, "--images", "copy", "--size", 16)
    assert capsys.readouterr().err.count("comparing their pixels") == 1
    assert Path("cache/features-000.bin").stat().st_mtime_ns == written
    put("copy/metadata.csv", CLEAN.replace("NA", "newt"))
    put("set/img8.jpg", jpeg(8))
    put("set/metadata.csv", CLEAN + "img8.jpg,newt")
    for changed in ("copy", "set"):
        with pytest.raises(UserError, match="have changed.*--init-from"):
            call(encode, "--images", changed, "--size", 16)
    call(encode, *flags, "--out", "more")
    assert call(train, "--cache", "more", "--init-from", "out/run", "--out", "b", "--batch", 2, "--steps", 1)[
        "step"
    ]


@pytest.mark.slow
def test_any_size_is_scored_and_other_files_are_explained():
    np.savez("small.npz", np.array([picture(index, 28, 28) for index in range(6)]))
    scores = call(fid, "small.npz", "small.npz", "--features", "dinov2-s")
    assert scores["size"] == 28 and scores["frechet"] == pytest.approx(0, abs=1e-2)
    np.save("array.npy", np.zeros(3))
    put("photo.jpg", jpeg(0))
    for name in ("array.npy", "photo.jpg"):
        with pytest.raises(UserError, match=f"{name} is not a folder of images"):
            call(fid, name, "small.npz")
