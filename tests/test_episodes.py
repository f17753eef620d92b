import os

import jax
import numpy as np
import pytest
from helpers import open_data

from lapid_jax.data import augmentation, episodes, glyphs
from lapid_jax.data.images import ImageShape
from lapid_jax.data.store import Split
from lapid_jax.errors import UserError

COUNTS = np.arange(5, 25)
SPLIT = Split(None, [f"c{i}" for i in range(20)], np.cumsum(COUNTS) - COUNTS, COUNTS, "", None)
CLASS_OF_ROW = np.repeat(np.arange(20), COUNTS)


def draw(**options):
    keys = jax.random.split(jax.random.key(0), 4000)
    return jax.device_get(
        jax.jit(jax.vmap(lambda key: episodes.draw_episode(key, SPLIT, 5, 2, 3, **options)))(keys)
    )


def test_classes_are_distinct_shuffled_and_images_disjoint():
    drawn = draw()
    rows = np.hstack([drawn.support, drawn.query])
    labels = np.hstack([drawn.support_labels, drawn.query_labels])
    classes = CLASS_OF_ROW[drawn.support[:, ::2]]
    assert all(len(set(episode)) == 25 for episode in rows)
    assert all(len(set(episode)) == 5 for episode in classes)
    np.testing.assert_array_equal(CLASS_OF_ROW[rows], np.take_along_axis(classes, labels, 1))
    for position in range(5):
        assert np.abs(np.bincount(classes[:, position]) - 200).max() < 60
    assert set(drawn.support.ravel()) == set(range(COUNTS.sum()))


def test_released_protocol_repeats_classes_under_one_label():
    drawn = draw(replace=True)
    classes, labels = CLASS_OF_ROW[drawn.support], drawn.support_labels
    np.testing.assert_array_equal(
        classes[:, :, None] == classes[:, None], labels[:, :, None] == labels[:, None]
    )
    short = np.mean([len(set(episode)) < 5 for episode in labels])
    assert short == pytest.approx(1 - 19 * 18 * 17 * 16 / 20**4, abs=0.03)


def test_rotated_classes_are_distinct_pairs():
    drawn = draw(rotations=True)
    pairs = 4 * CLASS_OF_ROW[drawn.support[:, ::2]] + drawn.turns
    assert all(len(set(episode)) == 5 for episode in pairs) and set(pairs.ravel()) == set(range(80))
    images = np.arange(8).reshape(2, 2, 2, 1)
    np.testing.assert_array_equal(
        augmentation.rotate(images, np.array([0, 3])), [images[0], np.rot90(images[1], 3)]
    )


def test_augmentation_shifts_and_mirrors():
    image = np.arange(64).reshape(8, 8, 1)
    padded = np.pad(image, [(1, 1), (1, 1), (0, 0)], "reflect")
    crops = [padded[i : i + 8, j : j + 8][:, ::flip] for i in range(3) for j in range(3) for flip in (1, -1)]
    varied = np.asarray(augmentation.mirror_and_shift(jax.random.key(0), jax.numpy.stack([image] * 300)))
    assert {x.astype(int).tobytes() for x in varied} == {x.tobytes() for x in crops}


def test_views_are_the_image_then_its_mirror_then_shifts():
    images = np.arange(2 * 16 * 16).reshape(2, 16, 16, 1)
    shifted = np.pad(images, [(0, 0), (0, 1), (0, 1), (0, 0)], "reflect")[:, 1:, 1:]
    mirrored = np.concatenate([images, images[:, :, ::-1], shifted, shifted[:, :, ::-1]])
    np.testing.assert_array_equal(augmentation.views(images, 4, mirror=True), mirrored)
    np.testing.assert_array_equal(
        augmentation.views(images, 2, mirror=False), np.concatenate([images, shifted])
    )
    assert len({view.tobytes() for view in np.asarray(augmentation.views(images, 9, mirror=False))}) == 18


def test_warping_is_an_affine_map_that_never_mirrors():
    # An image of its own coordinates shows where each pixel came from.
    places = np.stack(np.indices((33, 33)), -1)
    warped = np.asarray(augmentation.warp(jax.random.key(0), np.stack([places] * 200), 0.5))
    np.testing.assert_allclose(np.diff(warped[:, 12:21, 12:21], 2, 1), 0, atol=1e-4)
    matrices = np.stack([warped[:, 17, 16], warped[:, 16, 17]], -1) - warped[:, 16, 16, :, None]
    assert np.abs(matrices - np.eye(2)).max() == pytest.approx(0.2, abs=0.01)
    assert np.abs(warped[:, 16, 16] - 16).max() == pytest.approx(3.3, abs=0.1)


def test_small_classes_and_splits_are_named():
    with pytest.raises(UserError, match=r"c0 \(5\), c1 \(6\)"):
        episodes.check_split(SPLIT, "val", 5, 7)
    with pytest.raises(UserError, match="val split has 20 classes"):
        episodes.check_split(SPLIT, "val", 21, 2)


def test_look_alike_glyphs_are_one_class():
    characters = set(glyphs.distinct_characters())
    assert len(characters) > 200 and {"A", "E", "Ж", "Ω"} <= characters
    for twins in [
        "AΑА",
        "BΒВ",
        "oOοΟоО0",
        "pρр",
        "HΗН",
        "ΓГ",
        "ΠП",
        "ΦФ",
        "3З",
        "Il|ӀǀІ",
        "cCсС",
        "xXхХ",
        "ΛɅ",
    ]:
        assert len(characters & set(twins)) <= 1, twins


@pytest.mark.skipif(
    "LAPID_OMNIGLOT" not in os.environ, reason="LAPID_OMNIGLOT names no folder of Omniglot's zips"
)
def test_real_omniglot():
    data = open_data("omniglot", os.environ["LAPID_OMNIGLOT"], ImageShape(28, 1))
    assert [len(split.names) for split in data.values()] == [1028, 172, 423]
    assert all((split.counts == 20).all() for split in data.values())
    assert 0.9 < data["test"].images.mean() / 255 < 0.94
