"""Image decoding, and the descriptors that the neighbor search compares."""

import io
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from bidwright.analyses.creatives.search import Features

Pixels = NDArray[np.uint8]

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
MAX_PIXELS = 50_000_000
THUMBNAIL_SIDE = 24
THUMBNAIL_BYTES = 3 * THUMBNAIL_SIDE**2
COLOR_WEIGHT = 0.15  # the color histogram's share of the cosine between two descriptors
BINS_PER_CHANNEL = 5
_MAX_ANIMATION_PIXELS = 200_000_000  # summed over the frames that are decoded to reach the last one
_BLOCK_ROWS = 1024


class BadImageError(ValueError):
    """An image cannot be decoded. The message is published in the `problem` column."""


def decode_image(data: bytes, side: int) -> Image.Image:
    """Decode to upright RGB on a white background. A JPEG is downscaled while it still covers `side` pixels."""
    too_large_message = f"has more than {MAX_PIXELS:,} pixels"
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=FORMATS)
        if (pixel_count := image.width * image.height) > MAX_PIXELS:
            raise BadImageError(too_large_message)
        if image.format in ("GIF", "WEBP", "PNG"):  # use the last frame: an animated ad often starts blank
            image.seek(min(getattr(image, "n_frames", 1), _MAX_ANIMATION_PIXELS // pixel_count) - 1)
        image.draft("RGB", (side, side))
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grayscale, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")
    except (BadImageError, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImageError(too_large_message) from None
    except UnidentifiedImageError:
        raise BadImageError("is not a JPEG, PNG, WebP or GIF image") from None
    except Exception as error:  # Pillow's parsers raise many exception types on corrupt data
        raise BadImageError(f"is damaged ({error})") from None


def resize_image(data: bytes, side: int) -> tuple[Pixels, Pixels]:
    """Return the uncropped image, shape (side, side, 3), and its thumbnail, shape (THUMBNAIL_BYTES,)."""
    square = decode_image(data, side).resize((side, side), Image.Resampling.BILINEAR)
    thumbnail = square.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX)
    return np.asarray(square), np.asarray(thumbnail).ravel()


@dataclass(frozen=True)
class EncodedImages:
    """The encoder's unit-length features and the flattened thumbnails, each with one row per image."""

    features: Features
    thumbnails: Pixels

    @cached_property
    def descriptors(self) -> Features:
        """Unit vectors that concatenate the features and the square root of a color histogram."""
        image_count, feature_count = self.features.shape
        descriptors = np.empty((image_count, feature_count + BINS_PER_CHANNEL**3), np.float32)
        np.multiply(self.features, (1 - COLOR_WEIGHT) ** 0.5, out=descriptors[:, :feature_count])
        # Triangular, overlapping bins make the histogram continuous in the pixel values.
        distance = np.abs(np.linspace(0, BINS_PER_CHANNEL - 1, 256)[:, None] - np.arange(BINS_PER_CHANNEL))
        bin_weights = np.maximum(1 - distance, 0).astype(np.float32)
        for start in range(0, image_count, _BLOCK_ROWS):
            block = self.thumbnails[start : start + _BLOCK_ROWS]
            red, green, blue = bin_weights[block.reshape(len(block), -1, 3)[:, ::5].transpose(2, 0, 1)]
            red_green = (red[..., None] * green[:, :, None]).reshape(len(block), -1, BINS_PER_CHANNEL**2)
            histogram = (red_green.transpose(0, 2, 1) @ blue).reshape(len(block), -1) / blue.shape[1]
            descriptors[start : start + _BLOCK_ROWS, feature_count:] = np.sqrt(COLOR_WEIGHT * histogram)
        return descriptors
