"""Image files as people have them. Expected pixels follow from the formats' specifications."""

import base64
import io
import random
import re
import struct
import zlib
from urllib.parse import quote_from_bytes

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageFile

from pyllama.core.vision import images
from pyllama.core.vision.images import image_from_file, image_from_url, open_image
from pyllama.errors import ArgumentError

KINDS = ("PNG", "JPEG", "WebP", "GIF", "BMP")
COLOURS = np.uint8([[[200, 0, 0], [0, 200, 0], [0, 0, 200]], [[200, 200, 0], [20, 20, 20], [0, 200, 200]]])
BLOCKS = COLOURS.repeat(16, 0).repeat(16, 1)
WHITE = [255] * 3
every_kind = pytest.mark.parametrize("kind", KINDS)


def saved(image, kind, **options):
    image = Image.fromarray(np.ascontiguousarray(image)) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **{"lossless": True, "quality": 100, "subsampling": 0} | options)
    return file.getvalue()


def pixels(data):
    image = open_image(data, "it")
    assert (image.mode, image.info) == ("RGB", {})
    return np.asarray(image).astype(int)


def assert_shows(data, expected, tolerance=0):
    found, expected = pixels(data), np.asarray(expected)
    assert found.shape == expected.shape
    assert np.abs(found - expected).max() <= tolerance


def rounding(kind):
    return 2 * (kind == "JPEG")


def png(width, depth, colour_type, row, height=1, **chunks):
    """Pillow writes few of PNG's depths."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"\0" + bytes(row)), "IEND": b""}
    bodies = (name.encode() + bytes(body) for name, body in chunks.items())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        (len(one) - 4).to_bytes(4) + one + zlib.crc32(one).to_bytes(4) for one in bodies
    )


def wide(*samples):
    return np.array(samples, ">u2").tobytes()


def greys(*values):
    return [[[value] * 3 for value in values]]


def exif(orientation):
    return b"Exif\0\0MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x112, 3, 1, orientation, 0, 0)


@every_kind
def test_the_bytes_decide_the_format_and_not_the_name(kind, tmp_path):
    (path := tmp_path / "wrong.tiff").write_bytes(data := saved(BLOCKS, kind))
    assert_shows(data, BLOCKS, rounding(kind))
    np.testing.assert_array_equal(image_from_file(path), pixels(data))


# EXIF says on which side of the scene the stored first row and first column lie.
STORED = {
    1: BLOCKS,  # top, left
    2: BLOCKS[:, ::-1],  # top, right
    3: BLOCKS[::-1, ::-1],  # bottom, right
    4: BLOCKS[::-1],  # bottom, left
    5: BLOCKS.swapaxes(0, 1),  # left, top
    6: BLOCKS[:, ::-1].swapaxes(0, 1),  # right, top
    7: BLOCKS[::-1, ::-1].swapaxes(0, 1),  # right, bottom
    8: BLOCKS[::-1].swapaxes(0, 1),  # left, bottom
}


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WebP"])
def test_each_exif_orientation_comes_out_upright_and_a_bad_one_is_ignored(kind):
    for orientation, stored in (STORED | {0: BLOCKS, 9: BLOCKS}).items():
        assert_shows(saved(stored, kind, exif=exif(orientation)), BLOCKS, rounding(kind))
    for broken in (exif(6)[:18], b"Exif\0\0nonsense"):
        assert_shows(saved(BLOCKS, kind, exif=broken), BLOCKS, rounding(kind))


def test_a_turn_is_kept_through_every_conversion():
    stored, rotation = Image.fromarray(np.ascontiguousarray(STORED[6])), exif(6)
    assert_shows(saved(stored.convert("RGBA"), "PNG", exif=rotation), BLOCKS)
    assert_shows(saved(stored.convert("CMYK"), "JPEG", exif=rotation), BLOCKS, 2)
    assert_shows(saved(STORED[6][..., 0].astype(np.uint16) * 257, "PNG", exif=rotation), BLOCKS[..., [0, 0, 0]])


PNGS = {
    "1-bit grey": (png(2, 1, 0, [0b0100_0000]), greys(0, 255)),
    "2-bit grey": (png(4, 2, 0, [0b0001_1011]), greys(0, 85, 170, 255)),
    "8-bit grey": (png(2, 8, 0, [7, 200]), greys(7, 200)),
    "16-bit grey": (png(3, 16, 0, wide(0x0101, 0x8080, 0xFFFF)), greys(1, 128, 255)),
    "16-bit RGB": (png(1, 16, 2, wide(0x0101, 0x8080, 0xFFFF)), [[[1, 128, 255]]]),
    "RGBA": (png(3, 8, 6, [9, 8, 7, 0, 9, 8, 7, 255, 0, 255, 100, 51]), [[WHITE, [9, 8, 7], [204, 255, 224]]]),
    "16-bit RGBA": (png(2, 16, 6, wide(0, 0, 0, 0, 0, 0xFFFF, 0, 0x3333)), [[WHITE, [204, 255, 204]]]),
    "LA": (png(3, 8, 4, [9, 0, 9, 255, 0, 51]), greys(255, 9, 204)),
    "16-bit LA": (png(3, 16, 4, wide(0, 0, 0x0909, 0xFFFF, 0, 0x3333)), greys(255, 9, 204)),
    "palette": (png(2, 4, 3, [0x10], PLTE=[1, 2, 3, 4, 5, 6]), [[[4, 5, 6], [1, 2, 3]]]),
    "palette, one clear": (png(2, 8, 3, [0, 1], PLTE=[9] * 6, tRNS=[0]), greys(255, 9)),
    "palette with alphas": (png(3, 8, 3, [0, 1, 2], PLTE=[0] * 9, tRNS=[0, 51]), greys(255, 204, 0)),
    "1-bit grey, tRNS": (png(2, 1, 0, [0b0100_0000], tRNS=wide(0)), greys(255, 255)),
    "2-bit grey, tRNS": (png(4, 2, 0, [0b0001_1011], tRNS=wide(1)), greys(0, 255, 170, 255)),
    "4-bit grey, tRNS": (png(2, 4, 0, [0x12], tRNS=wide(2)), greys(17, 255)),
    "8-bit grey, tRNS": (png(2, 8, 0, [0, 1], tRNS=wide(0)), greys(255, 1)),
    "16-bit grey, tRNS": (png(2, 16, 0, wide(0x0909, 0x090A), tRNS=wide(0x0909)), greys(255, 9)),
    "RGB, tRNS": (png(2, 8, 2, [1, 2, 3, 1, 2, 4], tRNS=wide(1, 2, 3)), [[WHITE, [1, 2, 4]]]),
    "16-bit RGB, tRNS": (png(2, 16, 2, wide(*[0x0909] * 3, *[0x0A0A] * 3), tRNS=wide(*[0x0909] * 3)), greys(255, 10)),
    "RGB, tRNS with unused bits": (png(1, 8, 2, [1, 2, 3], tRNS=wide(0xFF01, 2, 3)), [[WHITE]]),
}


@pytest.mark.parametrize("name", PNGS)
def test_each_png_colour_type_and_depth_has_white_behind_it(name):
    assert_shows(*PNGS[name])


@pytest.mark.parametrize("kind", ["WebP", "GIF"])
def test_other_formats_have_white_behind_them_too(kind):
    alpha = np.uint8(255 * (BLOCKS[..., :1] > 0))
    assert_shows(saved(np.dstack([BLOCKS, alpha]), kind), np.where(alpha, BLOCKS, 255))


def test_jpegs_in_grey_in_cmyk_progressive_and_with_data_after_them():
    assert_shows(saved(BLOCKS[..., 0], "JPEG"), BLOCKS[..., [0, 0, 0]], 1)
    inks = Image.frombytes("CMYK", (48, 32), np.dstack([255 - BLOCKS, np.full((32, 48), 51, np.uint8)]).tobytes())
    assert_shows(saved(inks, "JPEG"), BLOCKS * 0.8, 2)
    assert_shows(saved(inks, "JPEG", icc_profile=b"no profile"), BLOCKS * 0.8, 2)
    assert_shows(saved(BLOCKS, "JPEG", progressive=True) + b"....ftypmp42" + bytes(99), BLOCKS, 2)


def test_a_cmyk_profile_is_followed():
    """The profile says that any black ink at all is darker than Pillow's plain formula has it."""
    ramp = bytes(range(256))
    corners = b"".join(bytes([0 if black else 255, 128, 128]) for _ in range(8) for black in (0, 1))
    matrix = struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + matrix + ramp * 3 + b"\0" + b"\xff" * 255 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s88x", 144 + len(table), 0x0210_0000, b"prtrCMYKLab ", b"acsp")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    assert pixels(saved(Image.new("CMYK", (8, 8), (0, 0, 0, 51)), "JPEG", icc_profile=profile)).max() < 20


def linear_profile(space):
    """An ICC profile with sRGB's primaries and no gamma."""
    primaries = {b"r": (0.4361, 0.2225, 0.0139), b"g": (0.3851, 0.7169, 0.0971), b"b": (0.1431, 0.0606, 0.7141)}
    tags = {name + b"TRC": b"curv" + bytes(8) for name in (primaries if space == b"RGB " else [b"k"])}
    tags |= {
        n + b"XYZ": struct.pack(">4s4x3i", b"XYZ ", *(round(x * 65536) for x in xyz)) for n, xyz in primaries.items()
    }
    table, data, start = b"", b"", 132 + 12 * len(tags)
    for name, body in tags.items():
        table, data = table + struct.pack(">4sII", name, start + len(data), len(body)), data + body
    header = struct.pack(">I4xI12s12x4s88x", start + len(data), 0x0210_0000, b"mntr" + space + b"XYZ ", b"acsp")
    return header + len(tags).to_bytes(4) + table + data


@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "RGB"), ("JPEG", "L"), ("WebP", "RGBA"), ("PNG", "P"), ("PNG", "LA")]
)
def test_other_colour_profiles_are_followed_too(kind, mode):
    linear = BLOCKS[..., [0, 0, 0]] if "L" in mode else BLOCKS
    image = Image.fromarray(np.ascontiguousarray(linear)).convert(mode, palette=Image.Palette.ADAPTIVE)
    expected = np.where(linear, 255 * (1.055 * (linear / 255) ** (1 / 2.4) - 0.055), 0)  # sRGB's curve
    if "A" in mode:
        image.putalpha(Image.fromarray(np.uint8(255 * (BLOCKS[..., 1] > 0))))
        expected[BLOCKS[..., 1] == 0] = 255
    profile = linear_profile(b"GRAY" if "L" in mode else b"RGB ")
    assert_shows(saved(image, kind, icc_profile=profile), expected, 2)


def test_a_profile_that_is_srgb_or_cannot_be_used_changes_no_pixel():
    noise = np.random.RandomState(0).randint(0, 256, (40, 40, 3), np.uint8)
    for profile in (
        ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes(),
        linear_profile(b"GRAY"),
        b"none",
    ):
        assert_shows(saved(noise, "PNG", icc_profile=profile), noise)
    rng, whole = random.Random(0), linear_profile(b"RGB ")
    for _ in range(100):
        damaged = bytearray(whole)
        damaged[rng.randrange(len(whole))] = rng.randrange(256)
        assert pixels(saved(noise, "PNG", icc_profile=bytes(damaged))).shape == noise.shape


@pytest.mark.parametrize("kind", ["PNG", "WebP", "GIF", "MPO"])
def test_an_animation_gives_its_first_frame(kind):
    data = saved(BLOCKS, kind, save_all=True, append_images=[Image.fromarray(255 - BLOCKS)])
    assert_shows(data, BLOCKS, 2 * (kind == "MPO"))


@every_kind
@pytest.mark.parametrize("shape", [(1, 1), (1, 9000), (9000, 1)])
def test_tiny_and_thin_images(kind, shape):
    assert_shows(saved(grey := np.full((*shape, 3), 90, np.uint8), kind), grey, rounding(kind))


def claiming(kind, width, height):
    """A small file whose header has this size."""
    data = bytearray(saved(BLOCKS, kind, lossless=False))
    if kind == "PNG":
        return png(width, 8, 0, [0], height)
    if kind == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    else:
        layout, at = {"WebP": ("<HH", 26), "GIF": ("<HH", 6), "BMP": ("<II", 18)}[kind]
        struct.pack_into(layout, data, at, width, height)
    return bytes(data)


@pytest.fixture
def no_decoding(monkeypatch):
    for kind in (ImageFile.ImageFile, *images._DECODERS.values()):
        monkeypatch.setattr(kind, "load", lambda self: pytest.fail("it was decoded"))


@every_kind
@pytest.mark.parametrize("size", [(8193, 8192), (16383, 16383)])
def test_an_image_past_the_limit_is_refused_by_its_header(kind, size, request):
    data = claiming(kind, *size)
    request.getfixturevalue("no_decoding")
    with pytest.raises(ArgumentError, match=r"^big\.x is too large: .*67,108,864 pixels"):
        open_image(data, "big.x")


def test_the_limits_are_inclusive(monkeypatch, tmp_path):
    assert open_image(png(65535, 8, 0, bytes(65535)), "it").size == (65535, 1)
    with pytest.raises(ArgumentError, match=r"it is 65536 x 1, and the limits are .* 65,535 a side"):
        open_image(png(65536, 8, 0, bytes(65536)), "it")
    (path := tmp_path / "a.bmp").write_bytes(saved(BLOCKS, "BMP"))
    monkeypatch.setattr(images, "MAX_PIXELS", 48 * 32)
    monkeypatch.setattr(images, "MAX_FILE_BYTES", path.stat().st_size)
    assert image_from_file(path).size == (48, 32)
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(ArgumentError, match=r"a\.bmp is too large: an image file can have"):
        image_from_file(path)


NOISE = np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8)


@pytest.mark.parametrize(
    ("kind", "is_lenient"), [(kind, False) for kind in KINDS] + [(kind, True) for kind in KINDS[:3]]
)
def test_a_file_that_is_cut_anywhere_is_refused(kind, is_lenient, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", is_lenient)  # other libraries set it
    whole = saved(NOISE, kind)
    for length in range(18, len(whole) - 4):
        with pytest.raises(ArgumentError, match=f"^cut.x is a broken {kind} file"):
            open_image(whole[:length], "cut.x")


def test_a_thumbnails_end_does_not_hide_a_cut():
    data = saved(NOISE, "JPEG", exif=exif(1) + saved(NOISE[:2], "JPEG"))
    with pytest.raises(ArgumentError, match="cut short"):
        open_image(data[:-30], "it")


def test_a_png_with_a_changed_byte_is_refused():
    whole = saved(NOISE, "PNG", compress_level=0)
    for at in range(8, len(whole) - 12):
        with pytest.raises(ArgumentError, match=r"^it is a broken PNG file"):
            open_image(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :], "it")


@pytest.mark.parametrize("name", [b"tEXt", b"tIME", b"prVt"])
def test_a_wrong_checksum_in_an_ancillary_chunk_after_the_pixels_is_ignored(name):
    whole = saved(NOISE, "PNG")
    assert_shows(whole[:-12] + (7).to_bytes(4) + name + b"Title\0a" + bytes(4) + whole[-12:], NOISE)


def with_right_checksums(data):
    """So that damage to a PNG file reaches the decoder."""
    at = 8
    while (end := at + 8 + int.from_bytes(data[at : at + 4])) + 4 <= len(data):
        data[end : end + 4] = zlib.crc32(data[at + 4 : end]).to_bytes(4)
        at = end + 4
    return bytes(data)


@every_kind
@pytest.mark.filterwarnings("error")
def test_a_damaged_file_gives_an_image_or_a_named_refusal_and_prints_nothing(kind, monkeypatch, capfd):
    monkeypatch.setattr(images, "MAX_PIXELS", 1 << 18)  # for speed
    rng, refusals = random.Random(kind), []
    clear = NOISE if kind == "JPEG" else np.dstack([NOISE, NOISE[..., 0]])
    files = saved(NOISE, kind, lossless=False), saved(clear, kind, exif=exif(6))
    if kind == "PNG":  # zlib's own checksum catches damage to pixels, but not to a palette
        files += (png(8, 8, 3, range(8), PLTE=rng.randbytes(768), tRNS=rng.randbytes(256)),) * 2
    for _ in range(400):
        data = bytearray(rng.choice(files))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(rng.choice([64, len(data)]))
            data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.choice([b"\0", b"\xff", b"\xff" * 4, rng.randbytes(1)])
        try:
            assert pixels(with_right_checksums(data) if kind == "PNG" and rng.random() < 0.8 else bytes(data)).size
        except ArgumentError as error:
            refusals.append(str(error))
    assert 20 < len(refusals) < 385
    assert [message for message in refusals if not re.fullmatch(r"it (is|has) .*\S", message)] == []
    assert capfd.readouterr() == ("", "")


OTHERS = {
    "empty": b"",
    "text": b"404: Not Found\n",
    "an HTML page": b"\xef\xbb\xbf\n<!DOCTYPE html><html><body><svg>",
    "an SVG drawing": b'<?xml version="1.0"?>\n<svg xmlns="">',
    "a HEIC file": b"\0\0\0\x18ftypheic\0\0\0\0mif1heic",
    "an AVIF file": b"\0\0\0\x1cftypavif\0\0\0\0avifmif1",
    "a video": b"\0\0\0\x18ftypmp42\0\0\0\0",
    "in the TIFF format": b"II*\0\x08\0\0\0",
    "in the PSD format": b"8BPS\0\x01",
    "a PDF file": b"%PDF-1.7\n",
    "a Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "of no known format": bytes(range(256)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_kind_of_file_is_named_for_what_it_is(name, tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(OTHERS[name])
    with pytest.raises(ArgumentError, match=f"photo.jpg is {name}; an image must be PNG, JPEG, WebP, GIF or BMP"):
        image_from_file(path)


def test_a_path_that_cannot_be_read_is_named(tmp_path):
    for path in (tmp_path, tmp_path / "absent.png", "a\0b"):
        with pytest.raises(ArgumentError, match=re.escape(f"cannot read the image {path}: ")):
            image_from_file(path)


def test_data_urls_as_programs_write_them():
    data = saved(NOISE, "PNG")
    plain = base64.b64encode(data).decode()
    assert {"+", "/"} <= set(plain)
    for url in (
        f"data:image/png;base64,{plain}",
        f" DATA:image/jpeg;name=a.png;BASE64,{base64.encodebytes(data).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
        f"data:application/octet-stream;base64,{quote_from_bytes(plain.encode(), '')}",
        f"data:image/png,{quote_from_bytes(data)}",
    ):
        np.testing.assert_array_equal(image_from_url(url), NOISE)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("data:image/png;base64,iVBOR*w0K", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/png;base64,", "is empty"),
        ("data:text/plain;base64,aGk=", "has the type text/plain"),
        ("iVBORw0KGgo=", "must be a data URL"),
        ("/a/photo.png", "must be a data URL"),
    ],
)
def test_a_bad_data_url_is_refused(url, message):
    with pytest.raises(ArgumentError, match=f"^the image .*{message}"):
        image_from_url(url)
