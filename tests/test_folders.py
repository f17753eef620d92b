"""A user's own folders, as they really come."""

import shutil
import unicodedata
import zipfile

import pytest
from helpers import open_data, picture, write_classes

from lapid_jax.config import load_config
from lapid_jax.data import tree
from lapid_jax.data.images import ImageShape
from lapid_jax.data.split_csv import read_split_csv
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


def test_own_splits_are_kept_unless_they_share_classes(clean, tmp_path):
    wanted = {"train": NAMES[:4], "Validation": NAMES[4:6], "test": NAMES[6:]}
    for split, names in wanted.items():
        for name in names:
            shutil.copytree(clean / name, tmp_path / "own" / split / name)
    assert [names for names, _ in contents(tmp_path / "own").values()] == list(map(sorted, wanted.values()))
    shutil.copytree(clean / "007", tmp_path / "own/test/007")
    assert contents(tmp_path / "own") == contents(clean)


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
    (clean / "x/loop").symlink_to(clean)
    with pytest.raises(UserError, match="links back"):
        contents(clean)


def test_bad_archives_are_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "escape.zip", "w") as zipped:
        zipped.writestr("../outside.png", bytes(2000))
    with pytest.raises(UserError, match="outside the archive"):
        contents(tmp_path / "escape.zip")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "escape.zip").read_bytes()[:99])
    with pytest.raises(UserError, match="cannot unpack"):
        contents(tmp_path / "cut.zip")
    monkeypatch.setattr(tree, "MAX_ARCHIVE_BYTES", 1000)
    with pytest.raises(UserError, match="the limit"):
        contents(tmp_path / "escape.zip")


@pytest.mark.parametrize(
    "saved",
    [
        'filename,label\na.png,007\nb.png,"é, x"\n',
        '\ufefffilename,label\r\na.png,007\r\nb.png,"é, x"\r\n,\r\n',
        "sep=;\nMy split;\n\n File Name ;Label\na.png; 007\n;\nb.png;é, x",
        ',Label,filename,note\r0,007,a.png,\r1,"é, x",b.png,blurry\r',
        "filename\tlabel\na.png\t007\nb.png\té, x\n",
    ],
)
def test_a_spreadsheets_csv_reads_like_the_clean_one(saved, tmp_path):
    (tmp_path / "train.csv").write_bytes(saved.encode())
    assert [row[1:] for row in read_split_csv(tmp_path / "train.csv")] == [
        ("a.png", "007"),
        ("b.png", "é, x"),
    ]


@pytest.mark.parametrize(
    ("saved", "reason"),
    [
        (b"5_0.png,x\n", "header"),
        (b"filename,label\n5_0.png,\n", "line 2"),
        (b"filename,label\n5_0.png,caf\xe9\n", "UTF-8"),
        (b"filename,label\ngone.png,x\n", "line 2: gone.png is missing"),
    ],
)
def test_an_ambiguous_csv_is_refused_with_its_cause(saved, reason, clean):
    (clean / "train.csv").write_bytes(saved)
    with pytest.raises(UserError, match=reason):
        contents(clean)
