"""Pictures as people save them, read and written back."""

import io
import struct
import zlib

import cv2
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import ExifTags, Image, ImageCms, JpegImagePlugin, PngImagePlugin

from ccr_runtime import PhotoError, UsageError
from ccr_runtime.photos import TooLargeError, read_rgb
from ccr_runtime.photos.colour import profile_for_primaries
from ccr_runtime.photos.picture import Picture
from ccr_runtime.photos.reading import read_photo
from ccr_runtime.photos.writing import SOURCE_TYPE
from photo_support import PHOTOS, decoded, difference, encoded, head
from support import needs_shared

Tag, Turn = ExifTags.Base, Image.Transpose
STORED_AS = {
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_90,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_270,
}
P3 = profile_for_primaries(12)
WITH_METADATA = ["jpeg", "png", "webp", "avif", "heic", "tiff"]


def rewritten(content, format=None, **options):
    return Picture(read_photo(content)).encode(format, **options)


def exif_of(**tags):
    exif = Image.Exif()
    exif.update({Tag[name]: value for name, value in tags.items()})
    return exif


def deep(channels):
    pixels = np.asarray(head().convert({1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}[channels]), np.uint16) << 8
    return np.atleast_3d(pixels | np.random.default_rng(0).integers(0, 256, pixels.shape, np.uint16))


def in_p3(image):
    return ImageCms.profileToProfile(image, ImageCms.createProfile("sRGB"), io.BytesIO(P3))


def chunk(tag, content):
    return struct.pack(">I", len(content)) + tag + content + struct.pack(">I", zlib.crc32(tag + content))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_every_orientation_reads_and_saves_upright(format, orientation):
    upright = head().resize((64, 48))
    stored = upright.transpose(STORED_AS[orientation])
    options = {} if format == "TIFF" else {"quality": 95}
    content = encoded(stored, format, exif=exif_of(Orientation=orientation), **options)
    assert difference(read_rgb(content), upright).mean() < 4
    saved = decoded(rewritten(content))
    assert saved.getexif().get(Tag.Orientation, 1) == 1
    assert difference(saved, upright).mean() < 5


@pytest.mark.parametrize("orientation", STORED_AS)
def test_deep_and_heic_pictures_are_turned_once(orientation):
    upright = head().resize((64, 48))
    stored = upright.transpose(STORED_AS[orientation])
    pixels, exif = np.asarray(stored, np.uint16) * 257, exif_of(Orientation=orientation).tobytes()
    tiff, heic = io.BytesIO(), io.BytesIO()
    tifffile.imwrite(tiff, pixels, extratags=[(Tag.Orientation, "H", 1, orientation, True)])
    pillow_heif.encode("RGB", stored.size, stored.tobytes(), heic, exif=exif, quality=90)
    png = cv2.imencode(".png", pixels[..., ::-1])[1].tobytes()
    png = png[:33] + chunk(b"eXIf", exif[6:]) + png[33:]
    for content in (tiff.getvalue(), heic.getvalue(), png):
        assert difference(read_rgb(content), upright).mean() < 4
        assert difference(read_rgb(rewritten(content)), upright).mean() < 5


@pytest.mark.parametrize("format", ["png", "tiff"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bits_survive_exactly(format, channels):
    pixels = deep(channels)
    content = rewritten(pixels, format)
    if format == "tiff":
        assert np.array_equal(np.atleast_3d(tifffile.imread(io.BytesIO(content))), pixels)
    if (format, channels) != ("tiff", 2):  # Pillow cannot open such a TIFF
        assert np.array_equal(Picture(read_photo(content)).array(), pixels)
    assert SOURCE_TYPE.encode() in content


@pytest.mark.parametrize("format", ["heic", "avif"])
def test_10_bits_stay_10_bits(format):
    pixels = deep(3)
    if format == "heic":
        stream = io.BytesIO()
        pillow_heif.encode("RGB;16", head().size, pixels.tobytes(), stream, quality=90, icc_profile=P3)
        content = stream.getvalue()
    else:
        options = [cv2.IMWRITE_AVIF_DEPTH, 10, cv2.IMWRITE_AVIF_QUALITY, 95]
        profile = [cv2.IMAGE_METADATA_ICCP], [np.frombuffer(P3, np.uint8)]
        content = cv2.imencodeWithMetadata(".avif", pixels[..., ::-1] >> 6, *profile, options)[1].tobytes()
    saved = rewritten(content)
    photo = read_photo(saved)
    assert (photo.origin.bits, photo.colours.profile) == (10, P3)
    assert difference(photo.pixels, pixels).mean() < 4 * 257
    assert SOURCE_TYPE.encode() in saved


def test_16_bit_grey_is_not_read_as_white():
    content = encoded(Image.fromarray(deep(1)[..., 0]))
    assert difference(read_rgb(content), head().convert("L").convert("RGB")).max() <= 1


@pytest.mark.parametrize("format", WITH_METADATA)
def test_a_profile_is_honoured_and_kept(format):
    vivid = head()
    vivid.paste((230, 20, 20), (0, 0, 240, 100))
    stored = in_p3(vivid)
    assert difference(stored, vivid).mean() > 5
    saved = rewritten(encoded(stored, icc_profile=P3), format)
    assert read_photo(saved).colours.profile == P3
    assert difference(read_rgb(saved), vivid).mean() < 2.5


def test_a_format_without_profiles_gets_srgb():
    assert difference(decoded(rewritten(encoded(in_p3(head()), icc_profile=P3), "bmp")), head()).mean() < 0.6


def test_a_gamut_named_by_code_is_honoured_and_hdr_is_refused():
    def coded(primaries, transfer):
        content = encoded(in_p3(head()))
        return content[:33] + chunk(b"cICP", bytes([primaries, transfer, 0, 1])) + content[33:]

    assert difference(read_rgb(rewritten(coded(12, 13))), head()).mean() < 0.6
    with pytest.raises(PhotoError, match="HDR"):
        read_photo(coded(9, 16))


def test_a_damaged_profile_or_exif_spoils_nothing():
    content = encoded(head(), "JPEG", quality=95, icc_profile=P3[:200], exif=b"Exif\0\0not a TIFF header")
    assert difference(read_rgb(rewritten(content)), head()).mean() < 3


def test_png_gamma_and_resolution_are_kept():
    info = PngImagePlugin.PngInfo()
    info.add(b"gAMA", struct.pack(">I", 55555))
    saved = decoded(rewritten(encoded(head(), pnginfo=info, dpi=(300, 300))))
    assert saved.info["gamma"] == 0.55555
    assert saved.info["dpi"] == pytest.approx((300, 300), abs=0.01)


@pytest.mark.parametrize("format", ["png", "webp", "tiff", "avif", "heic"])
def test_alpha_is_kept(format):
    image = head()
    image.putalpha(Image.linear_gradient("L").resize(image.size))
    alpha = Picture(read_photo(rewritten(encoded(image), format))).array()[..., 3]
    assert difference(alpha, image.getchannel("A")).max() <= (4 if format in ("avif", "heic") else 0)


def test_palette_transparency_becomes_alpha_and_jpeg_puts_it_on_white():
    image = head().quantize(64)
    image.paste(5, (0, 0, 32, 32))
    content = encoded(image, transparency=5)
    assert np.array_equal(decoded(rewritten(content)), decoded(content).convert("RGBA"))
    assert min(decoded(rewritten(content, "jpg")).getpixel((8, 8))) > 250


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("quality", [60, 99])
def test_a_jpeg_keeps_its_mode_and_quality(mode, quality):
    content = encoded(head().convert(mode), "JPEG", quality=quality, progressive=True)
    source, saved = decoded(content), decoded(rewritten(content))
    assert saved.mode == mode
    assert saved.quantization[0] == source.quantization[0]
    assert JpegImagePlugin.get_sampling(saved) == JpegImagePlugin.get_sampling(source)
    assert difference(saved, source).mean() < 0.6


@pytest.mark.parametrize("format", WITH_METADATA)
def test_location_and_thumbnail_go_and_the_mark_comes(format):
    exif = exif_of(Artist="Zoë".encode(), Make="Maker")
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (48.0, 51.0, 30.0)}
    exif[ExifTags.IFD.Exif] = {Tag.DateTimeOriginal: "2020:01:02 03:04:05", Tag.MakerNote: b"hidden preview"}
    thumbnail = encoded(head().resize((32, 32)), "JPEG")
    content = encoded(
        head(), "JPEG", exif=exif.tobytes() + thumbnail, xmp=b"<city>Paris</city>", comment="Paris"
    )

    saved = rewritten(content, format)
    kept = read_photo(saved).origin.exif
    assert ExifTags.IFD.GPSInfo not in kept
    assert kept[ExifTags.IFD.Exif] == {Tag.DateTimeOriginal: "2020:01:02 03:04:05"}
    assert "Zoë".encode() in saved and SOURCE_TYPE.encode() in saved
    assert not any(secret in saved for secret in (thumbnail[-64:], b"hidden preview", b"Paris"))
    assert (
        read_photo(rewritten(content, format, keep_location=True)).origin.exif[ExifTags.IFD.GPSInfo][1] == "N"
    )


@pytest.mark.parametrize("format", [*WITH_METADATA, "bmp", "gif", "deep png", "deep tiff"])
def test_a_cut_file_is_an_error_and_prints_nothing(format, capfd):
    content = rewritten(deep(3) if "deep" in format else head(), format.split()[-1])
    with pytest.raises(PhotoError, match="cut short"):
        read_photo(content[: len(content) * 2 // 3])
    assert capfd.readouterr().err == ""


def test_what_is_no_still_picture_is_refused(tmp_path):
    frames = {"save_all": True, "append_images": [head().rotate(5)]}
    for source, message in [
        (b"", "not a picture"),
        (b"%PDF-1.7", "not a picture"),
        (tmp_path / "absent.jpg", "No such file"),
        (encoded(head(), "GIF", **frames), "several frames"),
        (encoded(head(), "TIFF", **frames), "several frames"),
        (encoded(head().convert("F"), "TIFF"), "16-bit RGB"),
    ]:
        with pytest.raises(PhotoError, match=message):
            read_photo(source)
    for source in (None, np.zeros((8, 8, 3)), np.zeros((3, 8, 8), np.uint8)):
        with pytest.raises(UsageError):
            read_photo(source)


def test_the_size_limit_is_checked_before_decoding():
    content = encoded(head())
    huge = content[:8] + chunk(b"IHDR", struct.pack(">II", 20000, 10001) + content[24:29]) + content[33:]
    with pytest.raises(TooLargeError, match="200 megapixels"):
        read_photo(huge)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_pillows_own_lower_limit_does_not_apply(format, monkeypatch):
    image = head().resize((2400, 2400))
    content = encoded(image, format, compress_level=0)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2**22)
    assert difference(read_rgb(content)[::9, ::9], np.asarray(image)[::9, ::9]).mean() < 2


@needs_shared
def test_real_files_of_every_kind_come_back_as_they_were():
    paths = [path for path in PHOTOS.glob("formats/*") if "12mp" not in path.name]
    assert len(paths) > 10
    for path in paths:
        source, saved = read_photo(path), read_photo(rewritten(path))
        facts = [(one.size, one.mode, one.origin.bits, one.colours.profile) for one in (source, saved)]
        assert facts[0] == facts[1], path.name
        assert difference(source.srgb(), saved.srgb()).mean() <= (0.5 if source.origin.lossless else 3), (
            path.name
        )
        assert ExifTags.IFD.GPSInfo not in saved.origin.exif


@needs_shared
def test_our_p3_profile_agrees_with_apples():
    stored = Image.open(PHOTOS / "derived/face_p3.jpg")
    assert difference(read_rgb(stored), read_rgb(encoded(stored, icc_profile=P3))).mean() < 0.2
