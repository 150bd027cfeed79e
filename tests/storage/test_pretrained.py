import subprocess
import sys

import pytest

from bidwright.storage.pretrained import ModelUnavailableError, create_onnx_session, resolve_model_file
from tests.support.creatives import require_default_weights


def test_resolve_model_file_returns_file_or_first_candidate_in_directory(tmp_path):
    for name in ("b.onnx", "c.onnx"):
        (tmp_path / name).touch()
    assert resolve_model_file(str(tmp_path / "c.onnx"), "b.onnx") == tmp_path / "c.onnx"
    assert resolve_model_file(str(tmp_path), "a.onnx", "b.onnx", "c.onnx") == tmp_path / "b.onnx"
    with pytest.raises(ModelUnavailableError, match=r"has no a\.onnx"):
        resolve_model_file(str(tmp_path), "a.onnx")
    with pytest.raises(ModelUnavailableError, match="Check the path"):
        resolve_model_file(str(tmp_path / "missing"), "a.onnx")


def test_create_onnx_session_rejects_invalid_model():
    with pytest.raises(ModelUnavailableError, match="cannot be loaded"):
        create_onnx_session(b"not a model")


def test_resolve_model_file_offline_uses_cache_and_reports_uncached_file(monkeypatch):
    cached_path = require_default_weights()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = (
        "from bidwright.storage.pretrained import resolve_model_file\n"
        "print(resolve_model_file('timm/resnet18.a1_in1k', 'other.onnx', 'model.safetensors'))\n"
        "resolve_model_file('timm/resnet18.a1_in1k', 'other.onnx')"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == str(cached_path)
    assert "cannot be fetched from Hugging Face" in result.stderr.splitlines()[-1]
