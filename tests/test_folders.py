"""A user's own folders, as they really come."""

import csv
import shutil
import tarfile
import unicodedata
import zipfile
from pathlib import Path

import pytest
from helpers import open_data, picture, write_classes

from lapid_jax.config import load_config
from lapid_jax.data import archives, tree
from lapid_jax.data.images import ImageShape
from lapid_jax.data.lists import read_list
from lapid_jax.errors import UserError
from lapid_jax.training import train

NAMES = ["007", "=sum", "a, b", "café", "猫", "x", "y", "z"]


def contents(path, seed=0):
    data = open_data("folder", str(path), ImageShape(16, 3), seed, ways=2)
    return {name: (split.names, split.digest) for name, split in data.items()}


@pytest.fixture
def clean(tmp_path):
    return write_classes(tmp_path / "clean", NAMES)


def test_seeded_split_covers_all_classes_once(clean):
    splits = contents(clean)
    assert sorted(name for names, _ in splits.values() for name in names) == sorted(NAMES)
    assert splits == contents(clean) != contents(clean, seed=1)


@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
def test_litter_wrapping_subfolders_and_copies_change_nothing(clean, tmp_path, archive):
    messy = shutil.copytree(clean, tmp_path / "messy/photos")
    for litter in [".DS_Store", "x/._5_0.png", "x/Thumbs.db", "../__MACOSX/photos/x/._a.png", "y/notes.txt"]:
        (messy / litter).parent.mkdir(parents=True, exist_ok=True)
        (messy / litter).write_text("litter")
    (messy / "x/2019").mkdir()
    (messy / "x/5_0.png").rename(messy / "x/2019/IMG.JPG")
    shutil.copy(messy / "y/6_0.png", messy / "y/6_0 copy.png")
    (messy / "café").rename(messy / unicodedata.normalize("NFD", "café"))
    source = shutil.make_archive(tmp_path / "packed", archive, messy.parent) if archive else messy.parent
    assert contents(source) == contents(clean)


def filed(clean, folder, wanted):
    for split, names in wanted.items():
        for name in names:
            shutil.copytree(clean / name, folder / split / name)
    return folder


def test_own_splits_are_kept_and_a_class_or_picture_in_two_is_named(clean, tmp_path):
    wanted = {"Training set": NAMES[:4], "Validation": NAMES[4:6], "seg_test": NAMES[6:]}
    own = filed(clean, tmp_path / "own", wanted)
    assert [names for names, _ in contents(own).values()] == list(map(sorted, wanted.values()))
    shutil.copy(clean / "007/0_0.png", own / "seg_test/z/copy.png")
    with pytest.raises(UserError, match=r"two splits: .*007/0_0.png \(007\) is .*z/copy.png \(z\)"):
        contents(own)
    shutil.copytree(clean / "007", own / "seg_test/007")
    with pytest.raises(UserError, match="007 stand in several splits"):
        contents(own)


def test_held_out_splits_that_share_their_classes_are_not_merged_with_training(clean, tmp_path):
    with pytest.raises(UserError, match="y, z stand in several splits"):
        contents(filed(clean, tmp_path / "own", {"train": NAMES[:6], "val": NAMES[6:], "test": NAMES[6:]}))


def test_splits_of_images_merge_and_say_so_on_every_run(clean, tmp_path, caplog):
    own = filed(clean, tmp_path / "own", {"train": NAMES, "test": NAMES[1:]})
    for _ in range(2):
        caplog.clear()
        assert contents(own) == contents(clean)
        assert "are merged" in caplog.text and "21 image(s) repeat" in caplog.text


def test_a_picture_with_two_labels_is_named_and_trains_neither(clean, caplog):
    shutil.move(clean / "x/5_0.png", clean / "5_0.png")
    without = contents(clean)
    for name in "xy":
        shutil.copy(clean / "5_0.png", clean / name / "twice.png")
    assert (
        contents(clean) == without and "x/twice.png (x)" in caplog.text and "y/twice.png (y)" in caplog.text
    )


def test_a_windows_zip_and_a_looping_link_change_nothing(clean, tmp_path):
    with zipfile.ZipFile(tmp_path / "windows.zip", "w") as zipped:
        for path in clean.glob("*/*"):
            zipped.write(path, f"{path.parent.name.replace('é', '#')}/{path.name}")
    raw = (tmp_path / "windows.zip").read_bytes()
    (tmp_path / "windows.zip").write_bytes(raw.replace(b"caf#", "café".encode("cp850")))
    before = contents(clean)
    (clean / "x/loop").symlink_to(clean)
    (clean / "x/itself").symlink_to("itself")
    assert contents(tmp_path / "windows.zip") == contents(clean) == before


def test_a_list_trains_as_its_folders_do_and_the_cache_watches_its_files(clean, tmp_path, monkeypatch):
    with (tmp_path / "any name.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [("path", "label"), *((path, path.parent.name) for path in clean.glob("*/*"))]
        )
    assert contents(tmp_path / "any name.csv") == contents(clean)
    picture(99).save(clean / "x/5_0.png")
    assert contents(tmp_path / "any name.csv") == contents(clean)
    rows = [(path.relative_to(clean), path.parent.name) for path in clean.glob("*/*")]
    with (tmp_path / "relative.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    for folder in (clean, write_classes(tmp_path / "other", NAMES, seed=1)):
        monkeypatch.chdir(folder)
        assert contents(tmp_path / "relative.csv") == contents(folder)


@pytest.mark.parametrize("damage", [b"", b"{}", b"[]", b'{"version": '])
def test_a_damaged_cache_is_rebuilt(damage, clean, tmp_path, monkeypatch):
    monkeypatch.setenv("LAPID_CACHE", str(tmp_path / "cache"))
    before = contents(clean)
    (index,) = tmp_path.glob("cache/stores/*/index.json")
    index.write_bytes(damage)
    assert contents(clean) == before


def test_a_built_cache_is_only_read(clean, tmp_path, monkeypatch):
    monkeypatch.setenv("LAPID_CACHE", str(tmp_path / "cache"))
    before = contents(clean)
    for lock in tmp_path.glob("cache/stores/*/lock"):
        lock.unlink()
    stamps = {path: tree.stamp(path) for path in tmp_path.glob("cache/**/*")}
    assert contents(clean) == before and stamps == {
        path: tree.stamp(path) for path in tmp_path.glob("cache/**/*")
    }


def test_the_archive_that_the_folders_came_from_is_no_class(clean, tmp_path):
    before = contents(clean)
    shutil.move(shutil.make_archive(tmp_path / "download", "zip", clean), clean)
    assert contents(clean) == before


def test_the_cache_notices_a_change(clean):
    before = contents(clean)
    picture(99).save(clean / "x/5_0.png")
    assert contents(clean) != before


def test_faults_are_named(clean, tmp_path):
    (clean / "hollow").mkdir()
    with pytest.raises(UserError, match="no images: hollow"):
        contents(clean)
    (clean / "hollow/a.jpg").write_text("not an image")
    with pytest.raises(UserError, match=r"set\.zip/hollow/a\.jpg"):
        contents(shutil.make_archive(tmp_path / "set", "zip", clean))
    with pytest.raises(UserError, match="no class folders"):
        contents(clean / "x")
    with pytest.raises(UserError, match=r"too few.*lapid predict"):
        train(load_config("folder", {"data.path": write_classes(tmp_path / "few", "abc")}), tmp_path / "run")


def test_bad_archives_are_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "escape.zip", "w") as zipped:
        zipped.writestr("../outside.png", bytes(2000))
    with pytest.raises(UserError, match="outside the archive"):
        contents(tmp_path / "escape.zip")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "escape.zip").read_bytes()[:99])
    with pytest.raises(UserError, match="cannot unpack"):
        contents(tmp_path / "cut.zip")
    whole = Path(shutil.make_archive(tmp_path / "whole", "tar", write_classes(tmp_path / "clean", NAMES)))
    with tarfile.open(whole) as tarred:
        (tmp_path / "cut.tar").write_bytes(whole.read_bytes()[: tarred.getmembers()[-1].offset])
    with pytest.raises(UserError, match="cut short"):
        contents(tmp_path / "cut.tar")
    monkeypatch.setattr(archives, "MAX_UNPACKED_BYTES", 1000)
    for kind in ("zip", "gztar"):
        with pytest.raises(UserError, match="the limit"):
            contents(shutil.make_archive(tmp_path / "large", kind, tmp_path / "clean"))


@pytest.mark.parametrize(
    "saved",
    [
        'filename,label\na.png,007\nb.png,"é, x"\n',
        'filename,label\r\na.png,007\r\nb.png,"é, x"\r\n,\r\n',
        "sep=;\nMy split;\n\n File Name ;Label\na.png; 007\n;\nb.png;é, x",
        ',Label,filename,note\r0,007,a.png,\r1,"é, x",b.png,blurry\r',
        "filename\tlabel\na.png\t007\nb.png\té, x\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_spreadsheets_csv_reads_like_the_clean_one(saved, encoding, tmp_path):
    (tmp_path / "train.csv").write_bytes(saved.encode(encoding))
    assert [row[1:3] for row in read_list(tmp_path / "train.csv").rows] == [
        ("a.png", "007"),
        ("b.png", "é, x"),
    ]


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        (b"5_0.png,x\n", "header"),
        (b"filename,label\n,x\n", "line 2"),
        (b'filename,label\n5_0.png,x\n5_1.png,"x\n5_2.png,x\n', "line 3: a quote"),
        (b'filename,label,note\n5_0.png,x,"dark\n5_1.png,x,\n', "line 2: a quote"),
        (b"filename,label,label\n5_0.png,x,y\n", "two columns"),
        (b"filename,label,split\n5_0.png,x,fold3\n", "line 2: the split"),
        (b"filename,label\ngone.png,x\n", "line 2: gone.png is missing"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_its_cause(saved, reason, clean):
    (clean / "train.csv").write_bytes(saved)
    with pytest.raises(UserError, match=reason):
        contents(clean)
