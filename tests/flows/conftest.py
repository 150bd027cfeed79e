from tests.support.services import _isolated_environment, services, use_project  # noqa: F401
