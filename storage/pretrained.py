"""Locating pretrained model files, and running them on ONNX Runtime. Telemetry is disabled for both."""

import functools
import hashlib
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any

import xxhash

from bidwright.storage.errors import BidwrightError

_HUB_TIMEOUT_SECONDS = 20


class ModelUnavailableError(BidwrightError):
    """A model cannot be found, downloaded or read. The step is not retried."""


def resolve_model_file(name_or_path: str, *candidates: str) -> Path:
    """Return a local file, or the first of `candidates` in a local directory or a Hugging Face repository.

    A cached download is used without network access.
    """
    local_path = Path(name_or_path).expanduser()
    if local_path.is_file():
        return local_path
    has_model_suffix = local_path.suffix in (".onnx", ".safetensors")
    if local_path.is_dir():
        path = next((local_path / name for name in candidates if (local_path / name).is_file()), None)
    elif local_path.is_absolute() or name_or_path.startswith(".") or has_model_suffix:
        raise ModelUnavailableError(f"The model {name_or_path} does not exist. Check the path.")
    else:
        path = _fetch_hub_file(name_or_path, candidates)
    if path is None:
        raise ModelUnavailableError(
            f"The model {name_or_path} does not exist, or has no {' or '.join(candidates)}. Check the name."
        )
    return path


def hash_model_file(path: Path) -> str:
    """Return the hexadecimal digest of the file's bytes. Raises ModelUnavailableError if it is unreadable."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    except OSError as error:
        message = f"{path} cannot be read: {error.strerror}. Check its permissions."
        raise ModelUnavailableError(message) from None


def import_onnx_runtime() -> Any:
    """Return the `onnxruntime` module with telemetry disabled. Call this before importing a submodule."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


def create_onnx_session(model: bytes | Path) -> Any:
    """Return a single-threaded CPU inference session. Parallelism comes from the executor's workers."""
    onnxruntime = import_onnx_runtime()
    options = onnxruntime.SessionOptions()
    if _has_int8_saturation():  # the workaround halves the speed, so only affected processors get it
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # errors are raised, so do not also log them to stderr
    try:
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        name = "The model" if isinstance(model, bytes) else str(model)
        raise ModelUnavailableError(f"{name} cannot be loaded as ONNX: {error}") from error


@functools.cache
def _has_int8_saturation() -> bool:
    """Probe for an x86 processor without VNNI, which sums pairs of 8-bit products in 16 bits and saturates."""
    import numpy as np
    from onnx import TensorProto, helper, numpy_helper

    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["a", "b"], ["product"])],
        "probe",
        [helper.make_tensor_value_info("a", TensorProto.UINT8, [16, 16])],
        [helper.make_tensor_value_info("product", TensorProto.INT32, [16, 16])],
        [numpy_helper.from_array(np.full((16, 16), 127, np.int8), "b")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnxruntime = import_onnx_runtime()
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return bool(session.run(None, {"a": np.full((16, 16), 255, np.uint8)})[0].min() < 16 * 255 * 127)


def _fetch_hub_file(repository: str, candidates: tuple[str, ...]) -> Path | None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    try:
        for name in candidates:
            if isinstance(cached_path := hub.try_to_load_from_cache(repository, name), str):
                return Path(cached_path)
        for name in candidates:
            try:  # fail fast: a download would retry an unresponsive server for minutes
                hub.get_hf_file_metadata(hub.hf_hub_url(repository, name), timeout=_HUB_TIMEOUT_SECONDS)
            except HfHubHTTPError as error:
                if error.response.status_code == HTTPStatus.NOT_FOUND:
                    continue
                raise
            return Path(hub.hf_hub_download(repository, name))
    except Exception as error:  # the client propagates the exceptions of its HTTP library
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ModelUnavailableError(
            f"The model {repository} is not a local path and cannot be fetched from Hugging Face ({cause}). "
            "Check the name and the network, or download the model and specify its path."
        ) from error
    return None
