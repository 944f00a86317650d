"""Image files, upright and with the channels that a model wants."""

import io
import struct

import numpy as np
from PIL import ExifTags, Image, ImageCms

from onward.errors import OnwardError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
MAX_PIXELS = 2 * 89_478_485  # Pillow's own limit
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and the deviation of its colours

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")  # not those, such as EPS, that run another program
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_UPRIGHT = {tag: Image.Transpose[name] for tag, name in enumerate(_TURNS, 2)}


def is_image(name: str) -> bool:
    """Also photos that `decode` will refuse, so that none is passed over in silence."""
    return name.lower().endswith((*SUFFIXES, ".heic", ".heif", ".avif", ".jxl", ".dng", ".cr2", ".nef", ".arw"))


def decode(data: bytes, place: object, enough: int | None = None) -> Image.Image:
    """The image in its own mode, turned as its EXIF tag says. `place` names it in an error. A JPEG is read faster
    at a fraction of its size, if that leaves both sides `enough` pixels.
    """
    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        image.draft(None, (enough and (enough, enough)) or None)
        image.load()
    except Image.DecompressionBombError:
        raise OnwardError(f"{place} has over {MAX_PIXELS // 10**6} megapixels. Shrink it, or cut it up.") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise OnwardError(
            f"{place} is cut short, damaged, or none of {', '.join(_FORMATS)}. Convert, replace or remove it."
        ) from None
    try:  # ImageOps.exif_transpose would also rewrite the other tags, and fails on those that cameras get wrong
        turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError, struct.error):
        turn = None
    return image if turn is None else image.transpose(turn)


def with_channels(image: Image.Image, channels: int = 3) -> Image.Image:
    """8-bit RGB or grey. 16-bit values are scaled from their full range, and what is transparent lies on white."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        white = 65535 if image.mode != "F" else next((top for top in (1, 255) if np.nanmax(values) <= top), 65535)
        image = Image.fromarray(np.nan_to_num(values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:  # the plain formula makes printers' inks far too bright
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image  # type: ignore[arg-type]
        except ImageCms.PyCMSError:
            image = image.convert("RGB")
    mode = {1: "L", 3: "RGB"}[channels]
    return image if image.mode == mode else image.convert(mode)
