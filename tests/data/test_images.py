import cv2
import numpy as np
import pytest
from builders import build
from PIL import Image, ImageOps

from relation_rcnn.data import load_dataset, read_image, to_8_bit
from relation_rcnn.errors import InputError
from relation_rcnn.outputs.drawing import class_color, draw_boxes

NOISE = np.random.default_rng(0).integers(0, 256, (24, 40, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    "mode, suffix",
    [("RGB", "JPG"), ("CMYK", "jpg"), ("RGBA", "png"), ("P", "png"), ("RGB", "tif")],
)
def test_colour_modes(tmp_path, mode, suffix):
    path = tmp_path / f"猫 é.{suffix}"
    Image.new("RGB", (8, 4), (204, 102, 0)).convert(mode).save(path)
    image = read_image(path)
    assert (image.shape, image.dtype) == ((4, 8, 3), np.uint8)
    assert image[0, 0].tolist() == pytest.approx([0, 102, 204], abs=3)


@pytest.mark.parametrize(
    "pixels, suffix",
    [
        (np.full((4, 8), 100, np.uint8), "jpg"),
        (np.full((4, 8), 100 * 257, np.uint16), "png"),
        (np.full((4, 8), 100 * 257, np.uint16), "tif"),
        (np.full((4, 8, 3), 100 * 257, np.uint16), "png"),
    ],
)
def test_grey_and_16_bits(tmp_path, pixels, suffix):
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), pixels)
    assert np.array_equal(read_image(tmp_path / f"a.{suffix}"), np.full((4, 8, 3), 100))


def scene(channels):
    """A smooth picture that runs from black to white."""
    coarse = np.clip(NOISE[:6, :8, :channels] * 2.0 - 128, 0, 255)
    return cv2.resize(coarse.repeat(2, 0).repeat(2, 1), (96, 64)).round()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "dtype, gain, offset, suffix",
    [
        (np.uint16, 257, 0, "png"),
        (np.uint16, 16, 0, "png"),
        (np.uint16, 16, 0, "tif"),
        (np.uint16, 4, 0, "pnm"),
        (np.uint16, 2, 7400, "tif"),
        (np.int16, 8, -1000, "tif"),
        (np.float32, 1 / 255, 0, "tif"),
        (np.float32, 0.1, -5, "tif"),
        (np.float64, 0.1, 290, "tif"),
    ],
)
def test_a_picture_is_the_same_at_every_depth(tmp_path, channels, dtype, gain, offset, suffix):
    picture, path = scene(channels), tmp_path / f"a.{suffix}"
    cv2.imwrite(str(path), (picture * gain + offset).astype(dtype))
    assert np.abs(read_image(path) - np.atleast_3d(picture)).max() <= 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [0, 16383, 65535, -9999, np.nan, np.inf, -3.4e38])
def test_hot_and_dead_pixels_do_not_set_the_range(bad):
    picture = scene(1)
    good = np.random.default_rng(0).random(picture.shape) > 0.005
    good[:, 50] = False
    assert np.abs(to_8_bit(np.where(good, picture * 2 + 7400, bad)) - picture)[good].max() <= 1


@pytest.mark.parametrize("fill", [0, 65535, -9999, np.nan])
def test_a_border_of_fill_leaves_the_picture_its_contrast(fill):
    picture = scene(1)
    inside = to_8_bit(np.pad(picture + 7400, 10, constant_values=fill))[10:-10, 10:-10]
    assert inside.std() > 0.75 * picture.std()


@pytest.mark.parametrize("side", [1, 4])
def test_a_small_warm_object_stands_out(side):
    pixels = np.full((512, 640), 7450, np.uint16)
    pixels[9 : 9 + side, 9 : 9 + side] = 7600
    assert to_8_bit(pixels)[[0, 9], [0, 9]].tolist() == [0, 255]


def test_8_bits_are_never_stretched():
    assert np.array_equal(to_8_bit(NOISE // 16), NOISE // 16)


def test_avif(tmp_path):
    build(tmp_path, "yolo", {"val": {"a.png": [("cat", 0, 0, 8, 8)]}})
    picture, path = scene(3).astype(np.uint8), tmp_path / "images/val/a.avif"
    path.with_suffix(".png").unlink()
    if cv2.haveImageWriter(str(path)):
        cv2.imwrite(str(path), picture)
    else:
        Image.fromarray(picture[..., ::-1]).save(path)
    assert load_dataset(tmp_path).splits["val"][0]["width"] == 96
    assert np.abs(read_image(path) - scene(3)).mean() < 10
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="a.avif: corrupt image"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(tmp_path, suffix, orientation):
    build(tmp_path, "yolo", {"val": {f"a.{suffix}": [("cat", 0, 0, 8, 8)]}})
    path, exif = tmp_path / f"images/val/a.{suffix}", Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(NOISE).save(path, exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))[..., ::-1]
    assert np.array_equal(read_image(path), expected)
    (record,) = load_dataset(tmp_path).splits["val"]
    assert (record["height"], record["width"]) == expected.shape[:2]


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "webp"])
def test_missing_and_truncated(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    with pytest.raises(InputError, match=f"a.{suffix}: missing image"):
        read_image(path)
    Image.fromarray(NOISE).save(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"a.{suffix}: corrupt image"):
        read_image(path)


def test_bytes_after_a_jpeg_do_no_harm(tmp_path):
    path = tmp_path / "a.jpg"
    Image.fromarray(NOISE).save(path)
    clean = read_image(path)
    path.write_bytes(path.read_bytes() + b"a phone's trailer")
    assert np.array_equal(read_image(path), clean)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_the_pixel_limit_needs_only_the_header(tmp_path, side):
    (tmp_path / "a.pgm").write_text(f"P5 {side} {side} 255\n")
    with pytest.raises(InputError, match="a.pgm: image too large.*150,000,000"):
        read_image(tmp_path / "a.pgm")


def test_draw_boxes():
    image = np.zeros((100, 200, 3), np.uint8)
    drawn = draw_boxes(image, [[50, 40, 150, 90]], ["ёж"], [3])
    assert not image.any() and not drawn[45:85, 55:145].any()
    assert tuple(drawn[90, 100]) == class_color(3)
    assert not np.array_equal(drawn, draw_boxes(image, [[50, 40, 150, 90]], ["жё"], [3]))
    assert not draw_boxes(image, [], [], []).any()
    assert draw_boxes(image[:3, :3], [[-9, -9, 1e9, 5]], ["long name"], [0]).shape == (3, 3, 3)


@pytest.mark.parametrize("spot", [45_000, 60_000, 12_000])
def test_a_very_hot_or_cold_object_does_not_flatten_the_scene(spot):
    pixels = np.tile(np.linspace(29_300, 29_600, 320), (256, 1)).astype(np.uint16)
    pixels[9:21, 9:21] = spot
    levels = to_8_bit(pixels).astype(int)
    assert len(np.unique(levels[100])) > 80 and np.abs(levels[100] - levels[15, 15]).min() > 100


def test_a_photo_at_night_stays_dark():
    picture = np.tile(np.arange(320) // 64, (256, 1))
    picture[9:21, 9:21] = 250
    assert np.array_equal(to_8_bit((picture * 256).astype(np.uint16)), picture)
