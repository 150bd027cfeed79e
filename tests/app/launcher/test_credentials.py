import pytest

from bidwright.launcher.credentials import read_or_create_password
from bidwright.storage.errors import UnavailableError


def test_read_or_create_password_is_random_persistent_and_private(tmp_path):
    password = read_or_create_password(path := tmp_path / "password")
    path.chmod(0o644)
    assert read_or_create_password(path) == password
    assert path.stat().st_mode & 0o777 == 0o600
    path.write_text("")
    assert read_or_create_password(path) not in ("", password)


def test_read_or_create_password_rejects_binary_file(tmp_path):
    (path := tmp_path / "password").write_bytes(b"\xff")
    with pytest.raises(UnavailableError, match="not ASCII text"):
        read_or_create_password(path)
