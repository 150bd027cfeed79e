"""Clients of object stores: their timeouts, endpoints and credentials."""

import functools
import os
from datetime import timedelta
from typing import Any

from obstore.store import ObjectStore, from_url

from bidwright.storage.errors import InvalidSettingsError

ENDPOINT_VARIABLES = (
    *("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    *("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT", "GOOGLE_BASE_URL"),
)
TRANSFER_TIMEOUT = timedelta(seconds=300)
# A server that never answers fails a request after two attempts of READ_TIMEOUT each.
READ_TIMEOUT = timedelta(seconds=8)
RETRY_TIMEOUT = timedelta(seconds=12)
# The read timeout also runs while a request is being sent, so larger uploads have only TRANSFER_TIMEOUT.
LARGE_UPLOAD_BYTES = 1 << 17


def get_remote_client(url: str, upload_bytes: int = 0) -> ObjectStore:
    """Return a cached client of `url`, for a request whose body has `upload_bytes` bytes."""
    endpoints = tuple(os.environ.get(name, "") for name in ENDPOINT_VARIABLES)
    allow_http = any(endpoint.startswith("http://") for endpoint in endpoints) or (
        os.environ.get("AWS_ALLOW_HTTP", "").lower() in ("1", "true", "on", "yes", "y")
    )
    uses_profile = url.startswith(("s3://", "s3a://")) and not os.environ.get("AWS_ACCESS_KEY_ID")
    profile = os.environ.get("AWS_PROFILE") if uses_profile else None
    return _create_client(url, endpoints, allow_http, profile, upload_bytes > LARGE_UPLOAD_BYTES)


@functools.cache  # so that connections are reused; `_endpoints` is only a part of the cache key
def _create_client(
    url: str, _endpoints: tuple[str, ...], allow_http: bool, profile: str | None, is_large_upload: bool
) -> ObjectStore:
    options: dict[str, Any] = {"client_options": {"allow_http": allow_http, "timeout": TRANSFER_TIMEOUT}}
    if not is_large_upload:
        options["client_options"]["read_timeout"] = READ_TIMEOUT
        options["retry_config"] = {"retry_timeout": RETRY_TIMEOUT, "backoff": {"max_backoff": timedelta(seconds=3)}}
    if profile:
        options["credential_provider"] = _create_profile_provider(profile)
    client: ObjectStore = from_url(url, **options)
    return client


def _create_profile_provider(profile: str) -> object:
    """Return the credential provider of an AWS profile, which may use SSO. obstore itself reads no profiles."""
    try:
        from boto3 import Session
        from botocore.exceptions import BotoCoreError, ClientError
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise InvalidSettingsError(
            f"AWS_PROFILE={profile} needs boto3. Run `pip install boto3`, or set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        ) from None
    try:
        # botocore renews temporary credentials at least 10 minutes before they expire.
        provider = Boto3CredentialProvider(Session(profile_name=profile), ttl=timedelta(minutes=10))
        provider()
    except (BotoCoreError, ClientError, ValueError) as error:
        raise InvalidSettingsError(
            f"AWS_PROFILE={profile} has no usable credentials: {error}. Correct the profile, or run `aws sso login`."
        ) from None
    return provider
