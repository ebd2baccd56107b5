"""Writing a photo with its alpha, profile and depth, without its location or thumbnail, marked as altered."""

import io
import struct
import zlib
from contextlib import suppress
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image

from ccr_runtime.errors import PhotoError, first_line
from ccr_runtime.photos.colour import Colours
from ccr_runtime.photos.formats import AVIF, HEIC, JPEG, PNG, TIFF, WEBP, Format
from ccr_runtime.photos.photo import Photo, on_white
from ccr_runtime.photos.reading import swap_red_and_blue

QUALITY = 95
SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
XMP = (
    '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
    '<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"><rdf:Description rdf:about=""'
    ' xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" xmlns:xmp="http://ns.adobe.com/xap/1.0/"'
    f' Iptc4xmpExt:DigitalSourceType="{SOURCE_TYPE}" xmp:CreatorTool="CCR"/>'
    '</rdf:RDF></x:xmpmeta><?xpacket end="w"?>'
).encode()

_Tag = ExifTags.Base
# A list of what to keep, not of what to drop: maker notes and unknown tags can hide previews and places.
_MAIN_TAGS = (_Tag.Make, _Tag.Model, _Tag.DateTime, _Tag.Artist, _Tag.Copyright, _Tag.ImageDescription)
_CAMERA_TAGS = (
    *(_Tag.ExifVersion, _Tag.ColorSpace, _Tag.DateTimeOriginal, _Tag.DateTimeDigitized),
    *(_Tag.OffsetTime, _Tag.OffsetTimeOriginal, _Tag.SubsecTimeOriginal, _Tag.LensMake, _Tag.LensModel),
    *(_Tag.ExposureTime, _Tag.FNumber, _Tag.ISOSpeedRatings, _Tag.Flash),
    *(
        _Tag.FocalLength,
        _Tag.FocalLengthIn35mmFilm,
        _Tag.ExposureProgram,
        _Tag.MeteringMode,
        _Tag.WhiteBalance,
    ),
)
_MAX_EXIF_BYTES = 60_000  # a JPEG segment's limit, with room to spare
_PNG_LEVEL = 3


def encode_photo(photo: Photo, kind: Format, keep_location: bool = False) -> bytes:
    if max(photo.size) > kind.max_side:
        raise PhotoError(f"{kind.name} holds at most {kind.max_side} pixels a side; save {photo.name} as PNG")
    exif = _kept_exif(photo, keep_location)
    try:
        if isinstance(photo.pixels, np.ndarray) and kind.max_bits > 8 and photo.mode in kind.modes:
            return _encode_deep(photo, photo.pixels, kind, exif)
        return _encode_plain(photo, kind, exif)
    except (ImportError, OSError, ValueError, RuntimeError, cv2.error) as error:
        raise PhotoError(f"{photo.name} cannot be saved as {kind.name} ({first_line(error)})") from error


def _kept_exif(photo: Photo, keep_location: bool) -> Image.Exif:
    source, exif = photo.origin.exif, Image.Exif()
    exif[_Tag.Software] = "CCR"
    camera = {tag: value for tag, value in source.get(ExifTags.IFD.Exif, {}).items() if tag in _CAMERA_TAGS}
    wanted = {tag: source.get(tag) for tag in _MAIN_TAGS} | {ExifTags.IFD.Exif: camera}
    if keep_location:
        wanted[ExifTags.IFD.GPSInfo] = source.get(ExifTags.IFD.GPSInfo)
    for tag, value in wanted.items():
        # Pillow reads text as Latin-1 and would write each non-ASCII letter of a name as "?".
        alone = Image.Exif()
        with suppress(TypeError, ValueError, AttributeError, struct.error):  # cameras write malformed tags
            alone[tag] = value.encode("latin-1") if isinstance(value, str) else value
            if value and len(alone.tobytes()) < _MAX_EXIF_BYTES // len(wanted):
                exif[tag] = alone[tag]
    return exif


def fitted(photo: Photo, kind: Format) -> tuple[Image.Image, bytes | None]:
    """The picture at 8 bits, in a mode that the format holds, and the profile that then describes it."""
    image, colours = photo.image(), photo.colours
    if photo.has_alpha and "RGBA" not in kind.modes:
        image = on_white(image)
    if image.mode in kind.modes and (kind.holds_profile or not colours.profile):
        return image, colours.profile
    return _in_srgb(image, colours), None


def _in_srgb(image: Image.Image, colours: Colours) -> Image.Image:
    converted = colours.image_to_srgb(image.convert(colours.space))
    if image.mode.endswith("A"):
        converted.putalpha(image.getchannel("A"))
    converted.info = {}
    return converted


def _encode_plain(photo: Photo, kind: Format, exif: Image.Exif) -> bytes:
    image, profile = fitted(photo, kind)
    if kind is HEIC:
        return _encode_heic(image.mode, image.size, image.tobytes(), 8, profile, exif)
    origin = photo.origin
    options: dict[str, Any] = {"icc_profile": profile, "exif": exif.tobytes(), "xmp": XMP}
    if origin.dpi:
        options["dpi"] = origin.dpi
    if kind is JPEG and origin.jpeg_tables:
        # With the source's own tables, blocks that the edit left alone are quantised as they were.
        options |= {"qtables": origin.jpeg_tables, "subsampling": origin.jpeg_subsampling}
    elif kind is JPEG:
        options |= {"quality": QUALITY, "subsampling": 0}
    elif kind is WEBP:
        effort = {"lossless": True, "quality": 25} if origin.lossless else {"quality": QUALITY}
        options |= {"exact": True, "method": 2, **effort}
    elif kind is AVIF:
        options |= {"quality": QUALITY, "speed": 9, "subsampling": "4:4:4"}
    elif kind is PNG:
        options = {"compress_level": _PNG_LEVEL}
    elif kind is TIFF:
        # Pillow writes EXIF's groups only into uncompressed files.
        options["tiffinfo"] = {**exif, _Tag.XMLPacket: XMP}
        del options["exif"]
    stream = io.BytesIO()
    image.save(stream, kind.name, **options)
    return _with_png_metadata(stream.getvalue(), photo, profile, exif) if kind is PNG else stream.getvalue()


def _encode_deep(photo: Photo, pixels: np.ndarray, kind: Format, exif: Image.Exif) -> bytes:
    profile, bits = photo.colours.profile, min(photo.origin.bits, kind.max_bits)
    if kind is TIFF:
        return _encode_deep_tiff(photo, pixels, exif)
    if kind is PNG:
        return _with_png_metadata(_deep_png(pixels), photo, profile, exif)
    pixels = pixels >> (16 - bits)
    if kind is HEIC:
        return _encode_heic(f"{photo.mode};{bits}", photo.size, pixels.tobytes(), bits, profile, exif)
    metadata = {
        cv2.IMAGE_METADATA_EXIF: exif.tobytes().removeprefix(b"Exif\0\0"),
        cv2.IMAGE_METADATA_XMP: XMP,
    }
    if profile:
        metadata[cv2.IMAGE_METADATA_ICCP] = profile
    done, content = cv2.imencodeWithMetadata(
        ".avif",
        swap_red_and_blue(pixels),
        list(metadata),
        [np.frombuffer(block, np.uint8) for block in metadata.values()],
        [cv2.IMWRITE_AVIF_DEPTH, bits, cv2.IMWRITE_AVIF_QUALITY, QUALITY],
    )
    if not done:
        raise ValueError("the encoder failed")
    return content.tobytes()


def _encode_heic(
    mode: str, size: tuple[int, int], pixels: bytes, bits: int, profile: bytes | None, exif: Image.Exif
) -> bytes:
    import pillow_heif

    stream = io.BytesIO()
    options = {"bit_depth": bits, "icc_profile": profile, "exif": exif.tobytes(), "xmp": XMP}
    # x265's quality 80 is already finer than a phone's own, and its default preset takes a minute a photo.
    pillow_heif.encode(mode, size, pixels, stream, quality=80, enc_params={"preset": "ultrafast"}, **options)
    return stream.getvalue()


def _encode_deep_tiff(photo: Photo, pixels: np.ndarray, exif: Image.Exif) -> bytes:
    import tifffile

    texts = [(tag, "s", 0, value, True) for tag, value in exif.items() if isinstance(value, bytes)]
    stream = io.BytesIO()
    tifffile.imwrite(
        stream,
        pixels[..., 0] if photo.mode == "L" else pixels,
        photometric="minisblack" if photo.mode.startswith("L") else "rgb",
        planarconfig=None if photo.mode == "L" else "contig",
        extrasamples=["unassalpha"] if photo.has_alpha else None,
        iccprofile=photo.colours.profile,
        resolution=photo.origin.dpi,
        software="CCR",
        metadata=None,
        extratags=[*texts, (_Tag.XMLPacket, "B", len(XMP), XMP, True)],
    )
    return stream.getvalue()


def _png_chunk(tag: bytes, content: bytes) -> bytes:
    return len(content).to_bytes(4) + tag + content + zlib.crc32(content, zlib.crc32(tag)).to_bytes(4)


def _deep_png(pixels: np.ndarray) -> bytes:
    if (
        pixels.shape[2] == 2
    ):  # OpenCV writes no grey with alpha, but the rows of 8-bit RGBA are laid out alike
        content = cv2.imencode(".png", swap_red_and_blue(pixels.astype(">u2").view(np.uint8)))[1].tobytes()
        return content[:8] + _png_chunk(b"IHDR", content[16:24] + b"\x10\x04" + content[26:29]) + content[33:]
    return cv2.imencode(".png", swap_red_and_blue(pixels))[1].tobytes()


def _with_png_metadata(content: bytes, photo: Photo, profile: bytes | None, exif: Image.Exif) -> bytes:
    chunks = (
        [(b"iCCP", b"ICC\0\0" + zlib.compress(profile))] if profile else [*photo.origin.png_colour_chunks]
    )
    if photo.origin.dpi:
        chunks.append((b"pHYs", struct.pack(">IIB", *(round(dpi / 0.0254) for dpi in photo.origin.dpi), 1)))
    chunks.append((b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")))
    chunks.append((b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + XMP))
    header_end = 33
    return b"".join([content[:header_end], *(_png_chunk(*chunk) for chunk in chunks), content[header_end:]])
