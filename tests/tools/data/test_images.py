"""Folders of images, as cameras and editors save them."""

import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import opgraph as og
from opgraph.nn.training.batches import Batches
from opgraph.tools.data import images
from opgraph.tools.feeding.options import IMAGENET, Reading
from opgraph.tools.feeds import Feeder

GREY = np.uint8([[0, 51, 102], [153, 204, 255]])
COLOUR = np.stack([GREY, GREY[::-1], 255 - GREY], -1)


def save(name, image=None, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(COLOUR)).save(name, **options)


def program_for(shape, dtype="float32"):
    with og.program_guard(og.Program()) as program:
        og.data("x", ["batch", *shape], dtype)
    return program


def fed(shape, dtype="float32", **reading):
    return Feeder(program_for(shape, dtype), Reading(**reading)).read(["x=f"], False).feed["x"][:]


def test_the_input_gives_the_layout():
    save("f/a.png")
    assert fed([2, 3, 3], "uint8").shape == (1, 2, 3, 3)
    np.testing.assert_array_equal(fed([2, 3, 3], "uint8")[0], COLOUR)
    np.testing.assert_allclose(fed([3, 2, 3])[0], COLOUR.transpose(2, 0, 1) / 255, 1e-6)
    np.testing.assert_array_equal(fed([3, "h", "w"]), fed([3, 2, 3]))
    assert fed([1, 5, 7]).shape == (1, 1, 5, 7)
    np.testing.assert_array_equal(fed([36]), fed([6, 6]).reshape(1, 36))
    with pytest.raises(og.FeedError, match=r"images do not fit the input x float32\[batch, 7\]"):
        fed([7])


def test_the_scaling():
    save("f/a.png")
    expected = (COLOUR / 255 - IMAGENET[:3]) / IMAGENET[3:]
    np.testing.assert_allclose(fed([2, 3, 3], normalize=IMAGENET)[0], expected, 0, 1e-6)
    planar = fed([3, 2, 3], normalize=IMAGENET)[0]
    np.testing.assert_allclose(planar, expected.transpose(2, 0, 1), 0, 1e-6)
    np.testing.assert_allclose(fed([2, 3, 3], normalize=(1, 2))[0], COLOUR / 510 - 0.5, 0, 1e-6)
    with pytest.raises(og.ArgumentError, match=r"numbers for 2 channels, but x .* has 3"):
        fed([2, 3, 3], normalize=(0, 0, 1, 1))


KINDS = {
    "grey.png": lambda: Image.fromarray(GREY),
    "grey.pgm": lambda: Image.fromarray(GREY),
    "colour.BMP": lambda: Image.fromarray(GREY).convert("RGB"),
    "palette.gif": lambda: Image.fromarray(GREY).convert("P"),
    "palette.png": lambda: Image.fromarray(GREY).convert("RGB").quantize(6),
    "deep.png": lambda: Image.fromarray(GREY.astype("uint16") * 257),
    "deep.tif": lambda: Image.fromarray((GREY.astype("uint16") * 257).astype(">u2")),
    "inks.tif": lambda: Image.fromarray(GREY).convert("CMYK"),
    "ink on nothing.png": lambda: Image.fromarray(np.stack([0 * GREY, 255 - GREY], -1)),
    "alpha.png": lambda: Image.fromarray(np.stack([*[0 * GREY] * 3, 255 - GREY], -1)),
}


@pytest.mark.parametrize("name", KINDS)
def test_each_kind_of_file_gives_the_same_pixels(name):
    save(f"f/{name}", KINDS[name]())
    np.testing.assert_allclose(fed([3, 2, 3])[0], [GREY / 255] * 3, 1e-6)
    np.testing.assert_allclose(fed([2, 3])[0], GREY / 255, 1e-6)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, -1)])
def test_a_turned_photo_is_set_upright(suffix, orientation, turns):
    upright, exif = np.kron(GREY, np.ones((16, 16), "uint8")), Image.Exif()
    exif[274] = orientation
    save(f"f/a.{suffix}", Image.fromarray(np.rot90(upright, turns)), exif=exif, lossless=True)
    np.testing.assert_allclose(fed([1, "h", "w"], "uint8")[0, 0], upright, 0, 1)


def test_strays_are_skipped_with_a_note(capsys):
    save("f/b/1.png"), save("f/a/deep/2.jpg"), save("f/.thumbnails/3.png")
    Path("f/a/no ending").write_bytes(Path("f/b/1.png").read_bytes())
    for name in ("Thumbs.db", "empty.jpg", "._1.png"):
        Path("f/b", name).write_bytes(b"")
    Path("f/b/back").symlink_to("..")
    assert images.Folder.at(Path("f")).files == ["a/deep/2.jpg", "a/no ending", "b/1.png"]
    assert "skipped 2 files of no image: b/Thumbs.db, b/empty.jpg" in capsys.readouterr().err


def test_a_damaged_image_is_named():
    noise = np.random.default_rng(0).integers(256, size=(64, 64), dtype="uint8")
    save("f/a.jpg", Image.fromarray(noise))
    Path("f/a.jpg").write_bytes(Path("f/a.jpg").read_bytes()[:-900])
    with pytest.raises(og.FileError, match=r"cannot read f/a\.jpg: .*truncated"):
        fed([8, 8])


def test_only_a_few_batches_are_decoded_ahead_and_on_other_threads(monkeypatch):
    for number in range(40):
        save(f"f/{number:02}.png", Image.new("L", (2, 2), number))
    pixels, threads = images.pixels, []
    monkeypatch.setattr(
        images, "pixels", lambda *x: threads.append(threading.current_thread()) or pixels(*x)
    )
    program = program_for([2, 2], "uint8")
    epoch = Batches(program, Feeder(program, Reading()).read(["x=f"], False).feed, 4).epoch()
    assert next(epoch)["x"][:, 0, 0].tolist() == [0, 1, 2, 3]
    epoch.close()
    assert len(threads) <= 12 and threading.current_thread() not in threads
