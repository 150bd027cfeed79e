from tests.support.services import _isolated_environment  # noqa: F401
