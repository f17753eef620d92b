"""Any layout of the same labelled pictures gives the same classes or a refusal, never other classes."""

import collections
import csv
import shutil
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st

from lapid_jax.errors import UserError
from lapid_jax.predict.support import examples_of

LABELS = ["cat", "Cat", "dog", "0", "1", "café", "a, b", "=sum", "train", "test tube", "2019"]
SEEDED = settings(max_examples=250, derandomize=True, deadline=None, database=None)


def write(root, places):
    """Each file holds its own number, since only its name is looked at."""
    for number, place in enumerate(places):
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        (root / place).write_text(str(number))
    return root


def classes(*sources, class_depth=0):
    found = collections.defaultdict(set)
    with examples_of(sources, class_depth) as examples:
        for example in examples:
            found[example.label].add(int(example.picture.read_bytes()))
    return found


def assert_same_or_refused(source, labels):
    try:
        found = classes(source)
    except UserError:
        event("refused")
    else:
        assert found == {label: {n for n, x in enumerate(labels) if x == label} for label in labels}


def packed(root, kind):
    return shutil.make_archive(root.with_name("packed"), kind, root) if kind else root


labellings = st.lists(st.sampled_from(LABELS), min_size=2, max_size=4, unique=True).map(
    lambda names: names * 4
)
groupings = st.sampled_from(
    [
        [""],
        ["train", "test"],
        ["Training", "Testing"],
        ["train_set", "val_set", "test_set"],
        ["batch1", "batch2"],
        ["mine", "yours", ""],
    ]
)
archives = st.sampled_from([None, None, "zip", "tar", "gztar"])


@SEEDED
@given(
    labellings,
    st.sampled_from(["", "photos", "data/images"]),
    groupings,
    st.sampled_from([[""], ["images"], ["", "2021"], ["2021", "2022"], ["front", "side"], ["train", "test"]]),
    st.sampled_from(["", " "]),
    st.sampled_from([None, None, "notes.txt", "loose.png", "unsorted/a.png", "test/a.png"]),
    archives,
)
def test_folders(labels, wrapper, above, inside, stray_space, extra, archive):
    count = len(set(labels))
    places = [
        Path(
            wrapper,
            above[n // count % len(above)],
            label + stray_space * (n % 2),
            inside[n // count % len(inside)],
            f"{n}.png",
        )
        for n, label in enumerate(labels)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        root = write(Path(scratch, "root"), [*places, *([Path(wrapper, extra)] if extra else [])])
        assert_same_or_refused(packed(root, archive), labels)


@SEEDED
@given(
    labellings,
    groupings,
    st.sampled_from(["labels.csv", "train.csv", "My List.TSV"]),
    st.sampled_from([("filename", "label"), ("Path", "Class"), ("photo", "animal"), None]),
    st.sampled_from(["relative", "absolute", "bare", "windows"]),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["list", "folder", "zip"]),
)
def test_lists(labels, above, name, header, paths, delimiter, encoding, given_as):
    places = [Path(above[n % len(above)], f"{n}.png") for n in range(len(labels))]
    with tempfile.TemporaryDirectory() as scratch:
        root = write(Path(scratch, "root"), places)
        spellings = [
            {
                "relative": place,
                "absolute": root / place,
                "bare": place.name,
                "windows": "\\".join(place.parts),
            }[paths]
            for place in places
        ]
        with (root / name).open("w", encoding=encoding, newline="") as file:
            rows = zip(spellings, labels, strict=True)
            csv.writer(file, delimiter=delimiter).writerows([*([header] if header else []), *rows])
        assert_same_or_refused(
            {"list": root / name, "folder": root, "zip": packed(root, "zip")}[given_as], labels
        )


@pytest.mark.parametrize(
    "places",
    [
        "cat/a dog/b",
        "train/cat/a test/dog/b",
        "training/cat/a testing/dog/b",
        "train/cat/a train/dog/b test/c",
        "train/cat/a train/dog/b test/unknown/c unlabelled/d",
        "seg_train/seg_train/cat/a seg_test/seg_test/dog/b",
        "photos/cat/2019/a photos/dog/images/b",
        "cat/train/a dog/test/b",
        "cat/a dog/holiday/b",
    ],
)
def test_ordinary_layouts_are_read(places, tmp_path):
    assert classes(write(tmp_path, [f"{place}.png" for place in places.split()])) == {"cat": {0}, "dog": {1}}


@pytest.mark.parametrize(
    ("places", "depth", "expected"),
    [
        ("monday/cat/a monday/dog/b friday/cat/c", 2, {"cat": {0, 2}, "dog": {1}}),
        ("dog/poodle/a dog/pug/b cat/c", 1, {"dog": {0, 1}, "cat": {2}}),
        ("exam/a test/b", 1, {"exam": {0}, "test": {1}}),
    ],
)
def test_an_ambiguous_layout_names_the_choice_that_settles_it(places, depth, expected, tmp_path):
    write(tmp_path, [f"{place}.png" for place in places.split()])
    with pytest.raises(UserError, match=f"--class-depth.* {depth}"):
        classes(tmp_path)
    assert classes(tmp_path, class_depth=depth) == expected


def test_a_class_in_an_archive_beside_the_folders_is_not_lost(tmp_path):
    write(tmp_path, ["set/cat/a.png", "set/dog/b.png", "bird/c.png"])
    shutil.make_archive(tmp_path / "set/bird", "zip", tmp_path / "bird")
    assert classes(tmp_path / "set") == {"cat": {0}, "dog": {1}, "bird": {2}}


def test_stray_spaces_go_and_near_names_are_pointed_out(tmp_path, caplog):
    write(tmp_path, ["A/Cat/a.png", "A/dog/b.png", "B/cat/c.png", "B/dog /d.png"])
    assert classes(tmp_path / "A", tmp_path / "B") == {"Cat": {0}, "dog": {1, 3}, "cat": {2}}
    assert "Cat and cat" in caplog.text


def test_a_list_decides_where_folders_say_nothing_and_is_refused_where_they_differ(tmp_path, caplog):
    write(tmp_path, ["batch1/a.png", "batch2/b.png", "batch2/c.png"])
    (tmp_path / "labels.csv").write_text(
        "filename,label\nbatch1/a.png,cat\nbatch2/b.png,dog\nbatch2/c.png,\n"
    )
    assert classes(tmp_path) == {"cat": {0}, "dog": {1}} and "left out 1 row(s)" in caplog.text
    (tmp_path / "labels.csv").write_text("filename,label\nbatch1/a.png,batch2\nbatch2/b.png,batch1\n")
    with pytest.raises(UserError, match="disagree about batch1/a"):
        classes(tmp_path)
    shutil.copy(tmp_path / "labels.csv", tmp_path / "labels old.csv")
    with pytest.raises(UserError, match="several lists"):
        classes(tmp_path)


def test_an_archive_for_each_class_gives_its_name(tmp_path):
    write(tmp_path, ["cat/images/a.png", "dog/dog/b.png", "bird/export/c.png"])
    for name in ("cat", "dog"):
        shutil.make_archive(tmp_path / "set" / name, "zip", tmp_path / name)
    assert classes(tmp_path / "set") == {"cat": {0}, "dog": {1}}
    shutil.make_archive(tmp_path / "set/bird", "zip", tmp_path / "bird")
    assert classes(tmp_path / "set") == {"cat": {0}, "dog": {1}, "bird": {2}}


def test_a_missing_file_is_not_replaced_by_its_namesake(tmp_path):
    write(tmp_path, ["new/0.png", "backup/new/1.png"])
    (tmp_path / "list.csv").write_text("path,label\nnew/0.png,cat\nnew/1.png,dog\n")
    for source in (tmp_path, tmp_path / "list.csv"):
        with pytest.raises(UserError, match=r"line 3: new/1\.png is missing"):
            classes(source)


def test_our_own_output_survives_excel_and_macos(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é.png")
    write(tmp_path, [decomposed, "b.png"])
    untouched = f"path,label,probability\n{tmp_path / decomposed},café,0.9\n".encode()
    (tmp_path / "list.csv").write_bytes(untouched)
    assert classes(tmp_path / "list.csv") == {"café": {0}}
    header, typed = "path,label,probability\nb.png,café,0.9\n".encode(), "b.png,café,0.5\n".encode("cp1252")
    (tmp_path / "list.csv").write_bytes(header + typed)
    assert classes(tmp_path / "list.csv") == {"café": {1}}
