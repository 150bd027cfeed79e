import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from bidwright.analyses.creatives.resnet import INPUT_NAME, build_resnet18
from bidwright.storage.pretrained import create_onnx_session
from tests.support.creatives import require_default_weights


@pytest.fixture(scope="module")
def weights():
    return load_file(require_default_weights())


def run_oracle(weights, x):
    """Evaluate ResNet18 (He et al.) in NumPy, layer by layer, on `x` of shape (3, side, side)."""

    def extract_windows(x, size, stride, fill_value=0.0):
        padded = np.pad(x, [(0, 0), *[(size // 2, size // 2)] * 2], constant_values=fill_value)
        return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]

    def apply_layer(x, conv, norm, stride):
        kernel = weights[f"{conv}.weight"]
        x = np.einsum("chwij,ocij->ohw", extract_windows(x, kernel.shape[-1], stride), kernel, optimize=True)
        names = ("running_mean", "running_var", "weight", "bias")
        mean, variance, scale, shift = (weights[f"{norm}.{name}"][:, None, None] for name in names)
        return (x - mean) / np.sqrt(variance + 1e-5) * scale + shift

    x = extract_windows(apply_layer(x, "conv1", "bn1", 2).clip(0), 3, 2, -np.inf).max((3, 4))
    for block in (f"layer{layer}.{block_index}" for layer in "1234" for block_index in "01"):
        has_downsample = f"{block}.downsample.0.weight" in weights
        residual = apply_layer(x, f"{block}.conv1", f"{block}.bn1", 2 if has_downsample else 1).clip(0)
        residual = apply_layer(residual, f"{block}.conv2", f"{block}.bn2", 1)
        if has_downsample:
            x = apply_layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (residual + x).clip(0)
    return x.mean((1, 2))


def to_transformers_name(timm_name):
    *path, parameter = timm_name.split(".")
    suffix = f"{'convolution' if path[-1] in ('conv1', 'conv2', '0') else 'normalization'}.{parameter}"
    if len(path) == 1:
        return f"resnet.embedder.embedder.{suffix}"
    branch = "shortcut" if path[2] == "downsample" else f"layer.{int(path[2][-1]) - 1}"
    return f"resnet.encoder.stages.{int(path[0][-1]) - 1}.layers.{path[1]}.{branch}.{suffix}"


def test_build_resnet18_matches_oracle(weights):
    x = np.random.default_rng(0).normal(size=(1, 3, 64, 64)).astype(np.float32)
    session = create_onnx_session(build_resnet18(weights, 64).SerializeToString())
    features = session.run(None, {INPUT_NAME: x})[0]
    assert features.shape == (1, 512)
    assert features.max() > 0.1
    np.testing.assert_allclose(features[0], run_oracle(weights, x[0]), atol=1e-4)


def test_build_resnet18_accepts_prefix_and_transformers_names(weights):
    backbone = {name: array for name, array in weights.items() if "fc" not in name}
    expected = build_resnet18(weights, 32)
    for rename in (to_transformers_name, "module.model.{}".format):
        # Compared outside the assertion, so that a failure does not print the weights.
        is_equal = build_resnet18({rename(name): array for name, array in backbone.items()}, 32) == expected
        assert is_equal


def test_build_resnet18_rejects_other_networks(weights):
    with pytest.raises(ValueError, match="deeper"):
        build_resnet18(weights | {"layer1.2.conv1.weight": weights["layer1.1.conv1.weight"]}, 32)
    with pytest.raises(ValueError, match="is missing"):
        build_resnet18({"embeddings": np.zeros(3)}, 32)
