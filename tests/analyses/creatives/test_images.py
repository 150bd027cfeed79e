import numpy as np
import pytest
from PIL import Image

from bidwright.analyses.creatives.images import BadImageError, EncodedImages, resize_image
from bidwright.tasks.demo.creatives import draw_ad
from tests.support.creatives import encode_image, normalize_rows

AD = draw_ad("bubbles", 1, size=(1200, 628))


def compute_mean_error(data, original=AD):
    expected = np.asarray(original.resize((224, 224), Image.Resampling.BILINEAR), float)
    return np.abs(resize_image(data, 224)[0] - expected).mean()


def encode_rotated_ad(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # the orientation tag: rotate 90 degrees clockwise
    return encode_image(AD.transpose(Image.Transpose.ROTATE_90), format, exif=exif)


ENCODINGS = {
    "jpeg": lambda: encode_image(AD),
    "progressive": lambda: encode_image(AD, progressive=True),
    "cmyk": lambda: encode_image(AD.convert("CMYK")),
    "png": lambda: encode_image(AD, "PNG"),
    "webp": lambda: encode_image(AD, "WEBP"),
    "gif": lambda: encode_image(AD, "GIF"),
    "animation": lambda: encode_image(Image.new("RGB", AD.size), "GIF", save_all=True, append_images=[AD]),
    "rotated jpeg": lambda: encode_rotated_ad("JPEG"),
    "rotated png": lambda: encode_rotated_ad("PNG"),
    "other aspect ratio": lambda: encode_image(AD.resize((300, 900)), "PNG"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_resize_image_returns_uncropped_upright_image(encoding):
    assert compute_mean_error(ENCODINGS[encoding]()) < 3


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP"), ("RGBA", "GIF")])
def test_resize_image_makes_transparency_white(mode, format):
    assert resize_image(encode_image(Image.new(mode, (30, 20), 0), format), 32)[0].min() == 255


def test_resize_image_preserves_16_bit_grayscale():
    gray = AD.convert("L")
    gray_16_bit = Image.fromarray(np.asarray(gray).astype(np.uint16) * 257)
    assert compute_mean_error(encode_image(gray_16_bit, "PNG"), gray.convert("RGB")) < 1


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("make_data", "problem"),
    [
        (lambda: b"", "is not a JPEG"),
        (lambda: encode_image(AD, "TIFF"), "is not a JPEG"),
        (lambda: encode_image(AD)[:9000], "is damaged"),
        (lambda: encode_image(Image.new("1", (8000, 8000)), "PNG"), "more than 50,000,000 pixels"),
        (lambda: encode_image(Image.new("1", (14000, 14000)), "PNG"), "more than 50,000,000 pixels"),
    ],
)
def test_resize_image_reports_cause_of_bad_image(make_data, problem):
    with pytest.raises(BadImageError, match=problem):
        resize_image(make_data(), 224)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF"])
def test_resize_image_raises_only_bad_image_error_on_corrupt_data(format):
    image, rng = AD.resize((24, 16)), np.random.default_rng(0)
    options = {} if format == "JPEG" else {"save_all": True, "append_images": [image.rotate(90)]}
    valid_data, outcomes = encode_image(image, format, **options), set()
    for _ in range(300):
        data = np.frombuffer(valid_data, np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        try:
            outcomes.add(resize_image(data[: rng.integers(2 * len(data))].tobytes(), 32)[0].shape)
        except BadImageError:
            outcomes.add("rejected")
    assert outcomes == {(32, 32, 3), "rejected"}


def test_resize_image_decodes_or_rejects_truncated_animation():
    first_frame, last_frame = (Image.new("RGB", (8, 8), color) for color in ("red", "blue"))
    data, rejected_count = encode_image(first_frame, "GIF", save_all=True, append_images=[last_frame]), 0
    for length in range(len(data)):
        try:
            assert resize_image(data[:length], 8)[0].shape == (8, 8, 3)
        except BadImageError:
            rejected_count += 1
    assert rejected_count > len(data) / 2


def test_descriptors_rank_equal_features_by_color():
    thumbnails = np.tile(np.array([[200, 30, 30], [190, 40, 30], [30, 30, 200]], np.uint8), 576)
    descriptors = EncodedImages(normalize_rows(np.ones((3, 8))), thumbnails).descriptors
    assert descriptors @ descriptors[0] == pytest.approx([1, 0.99, 0.85], abs=0.01)
