"""Reading pictures as people save them."""

import io
import logging
import os
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin

from ccr_runtime.errors import CCRError, PhotoError, UsageError, first_line
from ccr_runtime.photos.colour import Colours, profile_for_primaries, to_image
from ccr_runtime.photos.formats import AVIF, FORMATS, HEIC, JPEG, PNG, TIFF, WEBP, Format, format_of_content
from ccr_runtime.photos.photo import Origin, Photo

MAX_PIXELS = 200_000_000

PhotoSource = str | os.PathLike[str] | bytes | bytearray | memoryview | Image.Image | np.ndarray | Photo

_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_HDR_TRANSFERS = (16, 18)  # PQ and HLG in ITU-T H.273
_HEADER_BYTES = 2**16
_TIFF_EXTENTS = (
    (ExifTags.Base.StripOffsets, ExifTags.Base.TileOffsets),
    (ExifTags.Base.StripByteCounts, ExifTags.Base.TileByteCounts),
)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class TooLargeError(PhotoError):
    """A picture has more pixels than the limit."""


def silence_decoders() -> None:
    """For commands only, since it holds for the whole process: decoders otherwise print about odd tags."""
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    logging.getLogger("PIL").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", module="PIL")


def read_rgb(source: PhotoSource) -> np.ndarray:
    """Any supported picture as upright sRGB uint8 H,W,3, with transparency on white."""
    return np.array(read_photo(source).srgb())


def read_photo(source: PhotoSource, max_pixels: int = MAX_PIXELS) -> Photo:
    """Decode a path, a file's bytes, a PIL image, or a uint8 or uint16 array in grey or RGB order."""
    if isinstance(source, Photo):
        return source
    if isinstance(source, str | os.PathLike):
        with _reading(os.fspath(source)) as name, Path(source).open("rb") as stream:
            return _decode(stream, name, max_pixels)
    with _reading("the picture") as name:
        if isinstance(source, bytes | bytearray | memoryview):
            return _decode(io.BytesIO(source), name, max_pixels)
        if isinstance(source, Image.Image):
            _check_size(source.size, name, max_pixels)
            return _assemble(source.copy(), source, _origin(source, None), name)
        if isinstance(source, np.ndarray):
            return _from_array(source, name, max_pixels)
    raise UsageError(f"a photo must be a path, bytes, a PIL image or an array, not {type(source).__name__}")


@contextmanager
def _reading(name: str) -> Iterator[str]:
    try:
        yield name
    except (CCRError, MemoryError):
        raise
    except Exception as error:  # decoders raise a dozen types on damaged input
        if isinstance(error, OSError) and error.strerror:
            raise PhotoError(f"{name}: {error.strerror}") from error
        raise PhotoError(f"{name} is cut short, damaged or of a rare kind ({first_line(error)})") from error


def _check_size(size: tuple[int, int], name: str, max_pixels: int) -> None:
    if min(size) < 1:
        raise PhotoError(f"{name} is empty")
    if size[0] * size[1] > max_pixels:
        raise TooLargeError(f"{name} is {size[0]}x{size[1]}; the limit is {max_pixels / 1e6:g} megapixels")


def _from_array(array: np.ndarray, name: str, max_pixels: int) -> Photo:
    pixels = array[..., None] if array.ndim == 2 else array
    if pixels.ndim != 3 or pixels.shape[2] not in _MODES or pixels.dtype not in (np.uint8, np.uint16):
        raise UsageError(
            f"a photo array must be uint8 or uint16 H,W or H,W,C, not {array.dtype} {array.shape}"
        )
    _check_size((pixels.shape[1], pixels.shape[0]), name, max_pixels)
    return _assemble(pixels.copy(), Image.Image(), Origin(bits=8 * pixels.itemsize), name)


def _decode(stream: IO[bytes], name: str, max_pixels: int) -> Photo:
    start = stream.read(_HEADER_BYTES)
    stream.seek(0)
    kind = format_of_content(start[:48])
    if kind is None:
        raise PhotoError(f"{name} is not a picture in a known format ({', '.join(k.name for k in FORMATS)})")
    if kind is HEIC:
        return _decode_heic(stream, name, max_pixels)

    # Not `Image.open`: its own size limit is below ours and can only be changed for the whole process.
    plugin = "WebP" if kind is WEBP else kind.name.capitalize()
    image = getattr(import_module(f"PIL.{plugin}ImagePlugin"), f"{plugin}ImageFile")(stream)
    _check_size(image.size, name, max_pixels)
    if _has_more_frames(image):
        raise PhotoError(f"{name} has several frames or pages; save the one to edit as a still picture")
    if kind is AVIF and (coded := re.search(rb"colrnclx\0(.)\0(.)", start, re.DOTALL)):
        _use_coded_colours(image.info, coded[1][0], coded[2][0], name)
    if kind is PNG and (codes := _png_header(start).get(b"cICP")):
        _use_coded_colours(image.info, codes[0], codes[1], name)

    bits = _bits(image, kind, start)
    past_pillow = kind is TIFF and image.width * image.height > (Image.MAX_IMAGE_PIXELS or MAX_PIXELS)
    if bits > 8 or past_pillow:
        origin = _origin(image, kind, start, bits)
        return _assemble(_decode_deep(stream, image, origin, name), image, origin, name)
    image.load()
    return _assemble(image, image, _origin(image, kind, start), name)


def _has_more_frames(image: Any) -> bool:
    if image.format != "TIFF" or not image.is_animated:
        return bool(getattr(image, "is_animated", False))
    image.seek(1)
    is_thumbnail = image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & 1
    image.seek(0)
    return not is_thumbnail


def _bits(image: Any, kind: Format, start: bytes) -> int:
    """Pillow opens deep colour as 8-bit without saying so."""
    if kind is PNG:
        return max(8, start[24])
    if kind is TIFF:
        return max(8, *image.tag_v2.get(ExifTags.Base.BitsPerSample, (8,)))
    if kind is AVIF and (codec := re.search(rb"av1C..(.)", start, re.DOTALL)):
        return {0x40: 10, 0x60: 12}.get(codec[1][0] & 0x60, 8)
    return 8


def _png_header(start: bytes) -> dict[bytes, bytes]:
    """The chunks before the pixels."""
    chunks, offset = {}, 8
    while (tag := start[offset + 4 : offset + 8]) not in (b"IDAT", b""):
        end = offset + 8 + int.from_bytes(start[offset : offset + 4])
        chunks[tag], offset = start[offset + 8 : end], end + 4
    return chunks


def _use_coded_colours(info: dict[Any, Any], primaries: int, transfer: int, name: str) -> None:
    if transfer in _HDR_TRANSFERS:
        raise PhotoError(f"{name} is an HDR picture (PQ or HLG); export it in standard range first")
    info["icc_profile"] = info.get("icc_profile") or profile_for_primaries(primaries)


def _decode_deep(stream: IO[bytes], image: Any, origin: Origin, name: str) -> np.ndarray:
    if image.mode in ("CMYK", "LAB", "F", "I"):
        raise PhotoError(f"{name} has {origin.bits}-bit {image.mode} pixels; save it as 8- or 16-bit RGB")
    stream.seek(0)
    content = stream.read()
    # Checked first, because OpenCV reports damage by printing.
    if origin.format is PNG:
        type(image)(io.BytesIO(content)).verify()
    elif origin.format is TIFF:
        offsets, lengths = (
            image.tag_v2.get(strips) or image.tag_v2[tiles] for strips, tiles in _TIFF_EXTENTS
        )
        if max(map(sum, zip(offsets, lengths, strict=True))) > len(content):
            raise ValueError("its pixels end early")
    decoded = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if decoded is None or decoded.dtype not in (np.uint8, np.uint16):
        raise ValueError("its pixels cannot be decoded")
    if decoded.ndim == 2:
        decoded = decoded[..., None]
    elif origin.format is PNG and content[25] == 4:  # grey with alpha, which OpenCV widens
        decoded = decoded[..., [0, 3]]
    else:
        decoded = swap_red_and_blue(decoded)
    if origin.format is TIFF:
        origin.exif.pop(ExifTags.Base.Orientation, None)  # OpenCV has turned it already
    elif origin.format is AVIF and decoded.dtype == np.uint16:
        decoded = _widen(decoded, origin.bits)
    return decoded


def swap_red_and_blue(pixels: np.ndarray) -> np.ndarray:
    """Between our channel order and OpenCV's."""
    if pixels.shape[2] < 3:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if pixels.shape[2] == 3 else cv2.COLOR_BGRA2RGBA)


def _widen(pixels: np.ndarray, bits: int) -> np.ndarray:
    """To the full 16-bit range, in a way that a right shift undoes."""
    widened: np.ndarray = pixels << (16 - bits) | pixels >> (2 * bits - 16)
    return widened


def _decode_heic(stream: IO[bytes], name: str, max_pixels: int) -> Photo:
    import pillow_heif

    file = pillow_heif.open_heif(stream, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    _check_size(file.size, name, max_pixels)
    header = Image.Image()
    header.info = {key: file.info[key] for key in ("exif", "icc_profile") if file.info.get(key)}
    if coded := file.info.get("nclx_profile"):
        _use_coded_colours(header.info, coded["color_primaries"], coded["transfer_characteristics"], name)
    origin = _origin(header, HEIC, bits=file.info["bit_depth"])
    origin.exif.pop(ExifTags.Base.Orientation, None)  # libheif has turned it already
    if origin.bits == 8:
        return _assemble(file.to_pillow(), header, origin, name)
    pixels = np.atleast_3d(np.asarray(file))[:, : file.size[0]]
    return _assemble(_widen(pixels, origin.bits), header, origin, name)


def _origin(image: Image.Image, kind: Format | None, start: bytes = b"", bits: int = 8) -> Origin:
    exif = Image.Exif()
    with suppress(SyntaxError, ValueError, TypeError, struct.error):  # damaged EXIF spoils no pixels
        source = image.getexif()
        exif.update(source)
        for group in (ExifTags.IFD.Exif, ExifTags.IFD.GPSInfo):
            exif.pop(group, None)
            if tags := source.get_ifd(group):
                exif[group] = dict(tags)
    lossless = kind not in (JPEG, WEBP, AVIF, HEIC) or (kind is WEBP and b"VP8L" in start)
    origin = Origin(kind, 16 if image.mode.startswith("I;16") and not kind else bits, lossless, exif)
    with suppress(LookupError, TypeError, ValueError):
        across, down = map(float, image.info["dpi"])
        if 1 < min(across, down) <= max(across, down) < 2**16:
            origin = replace(origin, dpi=(across, down))
    if isinstance(image, JpegImagePlugin.JpegImageFile):
        tables = [list(image.quantization[layer[3]]) for layer in image.layer]
        subsampling = max(0, JpegImagePlugin.get_sampling(image))
        return replace(origin, jpeg_tables=tables, jpeg_subsampling=subsampling, lossless=False)
    if kind is PNG:
        chunks = (chunk for chunk in _png_header(start).items() if chunk[0] in (b"gAMA", b"cHRM", b"sRGB"))
        return replace(origin, png_colour_chunks=tuple(chunks))
    return origin


def _assemble(pixels: Image.Image | np.ndarray, header: Image.Image, origin: Origin, name: str) -> Photo:
    if isinstance(pixels, Image.Image) and pixels.mode.startswith("I;16"):
        pixels = np.array(pixels, np.uint16)[..., None]
    if isinstance(pixels, np.ndarray):
        mode = _MODES[pixels.shape[2]]
        if pixels.dtype == np.uint8:
            pixels = to_image(pixels, mode)
    else:
        mode = _working_mode(pixels, name)
        # A bare image: no file stays open, and no metadata can slip from here into a saved file.
        pixels = pixels.convert(mode) if mode != pixels.mode else pixels._new(pixels.im)
        pixels.info = {}

    orientation = origin.exif.pop(ExifTags.Base.Orientation, 1)
    if orientation in _UPRIGHT:
        pixels = _upright(pixels, orientation)
        if orientation > 4:
            origin = _transposed(origin)
    return Photo(pixels, mode, Colours(mode.removesuffix("A"), header.info.get("icc_profile")), origin, name)


def _working_mode(image: Image.Image, name: str) -> str:
    if image.mode in ("F", "I", "LAB"):
        raise PhotoError(f"{name} has pixels of mode {image.mode}; save it as 8- or 16-bit RGB")
    if image.mode == "CMYK":
        return "CMYK"
    return ("L" if image.mode in ("1", "L", "LA", "La") else "RGB") + "A" * image.has_transparency_data


def _upright(pixels: Image.Image | np.ndarray, orientation: int) -> Image.Image | np.ndarray:
    if isinstance(pixels, Image.Image):
        return pixels.transpose(_UPRIGHT[orientation])
    turned = pixels.swapaxes(0, 1) if orientation > 4 else pixels
    rows, columns = (-1 if orientation in flips else 1 for flips in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return np.ascontiguousarray(turned[::rows, ::columns])


def _transposed(origin: Origin) -> Origin:
    """Rows became columns, so a JPEG must now be as fine in each direction as it was in either."""
    tables = [np.reshape(table, (8, 8)) for table in origin.jpeg_tables or ()]
    return replace(
        origin,
        dpi=origin.dpi and (origin.dpi[1], origin.dpi[0]),
        jpeg_tables=[np.minimum(table, table.T).ravel().tolist() for table in tables] or None,
        jpeg_subsampling=0 if origin.jpeg_subsampling == 1 else origin.jpeg_subsampling,
    )
