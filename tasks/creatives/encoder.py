"""The image encoder: building its ONNX model from a weights file, and running it."""

import functools
import logging
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw

from bidwright.analyses.creatives.images import THUMBNAIL_BYTES, BadImageError, Pixels, resize_image
from bidwright.analyses.creatives.search import Features
from bidwright.storage.pretrained import ModelUnavailableError, create_onnx_session, import_onnx_runtime
from bidwright.storage.store.bucket import Bucket

INPUT_SIDE = 224
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)[:, None, None] * 255
_IMAGENET_SCALE = 1 / (np.array([0.229, 0.224, 0.225], np.float32)[:, None, None] * 255)


class ImageEncoder:
    """Runs an ONNX model whose input is normalized (batch, 3, side, side) and whose first output is features."""

    def __init__(self, model: bytes) -> None:
        self._session = create_onnx_session(model)
        self._input = self._session.get_inputs()[0]
        self._side = side if isinstance(side := self._input.shape[-1], int) else INPUT_SIDE
        self._feature_count = len(self._compute_features(np.zeros((self._side, self._side, 3), np.uint8)))

    def embed_images(self, images: Iterable[bytes]) -> pa.Table:
        """Return one row per image file: `features` (unit length, float16), `sketch` (thumbnail) and `problem`.

        The first two are fixed-size binary, and all zeros where `problem` is not null.
        """
        feature_bytes = 2 * self._feature_count
        schema = {"features": pa.binary(feature_bytes), "sketch": pa.binary(THUMBNAIL_BYTES)}
        rows: list[dict[str, bytes | str]] = []
        zeros = {"features": bytes(feature_bytes), "sketch": bytes(THUMBNAIL_BYTES)}
        for data in images:
            try:
                pixels, thumbnail = resize_image(data, self._side)
                features = self._compute_features(pixels).astype("<f2")
                rows.append({"features": features.tobytes(), "sketch": thumbnail.tobytes()})
            except BadImageError as error:
                rows.append({**zeros, "problem": str(error)})
        return pa.Table.from_pylist(rows, pa.schema(schema | {"problem": pa.string()}))

    def _compute_features(self, pixels: Pixels) -> Features:
        # Batch size 1 is as fast on one core, and makes the features independent of the batch.
        outputs = self._session.run(None, {self._input.name: _normalize_pixels(pixels)})
        features = outputs[0][0].astype(np.float32)
        if features.ndim > 1:  # average-pool a feature map or a transformer's tokens
            features = features.mean((1, 2) if features.ndim == 3 else 0)
        return features / max(np.linalg.norm(features), 1e-12)


@functools.lru_cache(1)
def load_encoder(bucket: Bucket, model_key: str) -> ImageEncoder:
    """Return the encoder for the stored ONNX model `model_key`. Each process caches the latest one."""
    return ImageEncoder(bucket.get_object(model_key).to_pybytes())


def build_onnx_model(path: Path, precision: str) -> bytes:
    """Return the serialized model for an ONNX or safetensors file, after checking that it runs."""
    try:
        model = path.read_bytes() if path.suffix.lower() == ".onnx" else _convert_weights(path, precision)
        ImageEncoder(model)
    except Exception as error:  # safetensors, onnx and onnxruntime each have their own exception types
        raise ModelUnavailableError(
            f"{path} cannot be used as the encoder: {' '.join(str(error).split())[:300]}. Set `encoder` under "
            "[creatives] to ResNet18 safetensors, or to one .onnx file that takes float32 (1, 3, side, side)."
        ) from error
    return model


def _convert_weights(path: Path, precision: str) -> bytes:
    from safetensors.numpy import load_file

    from bidwright.analyses.creatives.resnet import INPUT_NAME, build_resnet18

    model = build_resnet18(load_file(path), INPUT_SIDE)
    if precision == "float32":
        return model.SerializeToString()
    calibration_inputs = ({INPUT_NAME: _normalize_pixels(image)} for image in _generate_calibration_images())
    return _quantize_model(model, calibration_inputs)


def _quantize_model(model: Any, calibration_inputs: Iterator[dict[str, Features]]) -> bytes:
    import_onnx_runtime()
    from onnxruntime.quantization import QuantType, quantize_static

    # The quantizer logs to the root logger, which would install a stderr handler if it had no handler.
    root, null_handler, log_filter = logging.getLogger(), logging.NullHandler(), logging.Filter("bidwright")
    root.addHandler(null_handler)
    root.addFilter(log_filter)
    try:
        with tempfile.TemporaryDirectory() as temp_directory:
            quantize_static(
                model,
                path := Path(temp_directory, "int8.onnx"),
                SimpleNamespace(get_next=lambda: next(calibration_inputs, None)),
                op_types_to_quantize=["Conv", "Add", "Relu", "MaxPool"],
                per_channel=True,
                activation_type=QuantType.QUInt8,
            )
            return path.read_bytes()
    finally:
        root.removeFilter(log_filter)
        root.removeHandler(null_handler)


def _generate_calibration_images() -> Iterator[Pixels]:
    """Yield random overlapping shapes at four scales, in color and in black and white.

    They cover the activation ranges of real images, and keep the encoder independent of user data.
    """
    rng = np.random.default_rng(0)
    for index in range(8):
        image, detail = Image.new("RGB", (INPUT_SIDE, INPUT_SIDE), "white"), index % 4
        canvas = ImageDraw.Draw(image)
        for size in np.sort(INPUT_SIDE / 4 * rng.random(20 * 4**detail) ** (1 + 2 * detail))[::-1]:
            x, y = rng.random(2) * INPUT_SIDE
            color = rng.integers(0, 256, 3) if index < 4 else np.repeat(rng.integers(2) * 255, 3)
            draw_shape = canvas.ellipse if rng.random() < 0.5 else canvas.rectangle
            draw_shape([x - size, y - size, x + size, y + size], fill=tuple(color.tolist()))
        yield np.asarray(image)


def _normalize_pixels(pixels: Pixels) -> Features:
    channels = pixels.transpose(2, 0, 1).astype(np.float32, order="C")
    channels -= _IMAGENET_MEAN
    channels *= _IMAGENET_SCALE
    return channels[None]
