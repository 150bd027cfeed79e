"""The local Prefect server: its configuration, its database, its ASGI middleware and its child process.

It is configured through environment variables, which also work before Prefect is imported.
"""

import asyncio
import fcntl
import gc
import os
import re
import socket
import sqlite3
import tempfile
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from bidwright.deployments.process import (
    LOOPBACK,
    ChildProcess,
    ParentProcess,
    disable_garbage_collection,
    start_child_process,
)
from bidwright.flows import TELEMETRY_OPT_OUT
from bidwright.launcher.credentials import PASSWORD_FILE_NAME, exclude_credentials_from_git, read_or_create_password
from bidwright.storage.errors import InvalidSettingsError, UnavailableError

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

DATABASE_NAME = "prefect.db"
# Either setting configures both the server and its clients.
AUTH_SETTINGS = ("PREFECT_SERVER_API_AUTH_STRING", "PREFECT_API_AUTH_STRING")
RETRY_DELAYS_SECONDS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8)

HEADLESS_ENVIRONMENT = {
    "PREFECT_SERVER_EVENTS_STREAM_OUT_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_DB_VACUUM_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
    "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
}


@contextmanager
def start_server(
    temp_directory: Path, home: Path | None, ui_port: int | None
) -> Iterator[tuple[str, Path | None, ChildProcess]]:
    """Start a server, and point this process's environment at it. `home` and `ui_port` are as in `start_services`.

    Yields:
        Without waiting for the server: its API URL, the file of its generated password (None if the user has set
        a password), and the child, whose ready message is the UI's URL or None.
    """
    with ExitStack() as stack:
        if home:
            stack.enter_context(_lock_directory(home))
        server_directory = home or temp_directory
        password_path, password = None, next(filter(None, map(read_prefect_setting, AUTH_SETTINGS)), None)
        if not password:
            password = read_or_create_password(password_path := server_directory / PASSWORD_FILE_NAME)
        stack.enter_context(override_environment(dict.fromkeys(AUTH_SETTINGS, password)))
        # The server inherits the bound socket, so no other process can take the port in between.
        with _bind_socket(ui_port or 0) as listener:
            origin = f"http://{LOOPBACK}:{listener.getsockname()[1]}"
            ui_url = None if ui_port is None else origin
            stack.enter_context(override_environment(_build_client_environment(origin, bool(ui_url))))
            environment = _build_server_environment(origin, server_directory)
            environment["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = str(bool(home))
            server = start_child_process(
                partial(_run_server, listener.fileno(), ui_url, None if home else temp_directory),
                title="Prefect server",
                environment=environment if ui_url else environment | HEADLESS_ENVIRONMENT,
                temp_directory=temp_directory,
                log_path=server_directory / "server.log",
                stop_timeout_seconds=5 if home else 0,
                inherited_descriptors=[listener.fileno()],
            )
            child = stack.enter_context(server)
        yield f"{origin}/api", password_path, child


@contextmanager
def override_environment(environment: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and restore their previous values when the block ends."""
    previous_values = {name: os.environ.get(name) for name in environment}
    os.environ.update(environment)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def build_isolated_environment(temp_directory: Path) -> dict[str, str]:
    """Return variables that disable telemetry, `~/.prefect`, ephemeral servers and proxies for loopback."""
    no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if no_proxy != "*":
        no_proxy = ",".join(filter(None, [no_proxy, LOOPBACK, "localhost"]))
    return TELEMETRY_OPT_OUT | {
        "PREFECT_HOME": str(temp_directory),
        "PREFECT_PROFILES_PATH": str(_get_profiles_path()),
        "PREFECT_SERVER_EPHEMERAL_ENABLED": "false",
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
    }


def build_retry_environment() -> dict[str, str]:
    """Return the variable that makes Prefect's clients retry HTTP 500 and 504, as well as the user's extra codes."""
    name = "PREFECT_CLIENT_RETRY_EXTRA_CODES"
    return {name: ",".join(sorted({"500", "504", *re.findall(r"\d+", read_prefect_setting(name) or "")}))}


def read_prefect_setting(name: str) -> str | None:
    """Read a Prefect setting from the environment or the active profile, without importing Prefect."""
    if name in os.environ:
        return os.environ[name] or None
    path = _get_profiles_path()
    try:
        profiles = tomllib.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise InvalidSettingsError(f"Cannot read the Prefect profiles in {path}: {error}.") from None
    active_profile = os.environ.get("PREFECT_PROFILE") or profiles.get("active")
    value = profiles.get("profiles", {}).get(active_profile, {}).get(name)
    return str(value) if value else None


def add_origin_check(app: "ASGIApp") -> "ASGIApp":
    """Reject requests with a foreign Host or Origin. CORS covers neither WebSockets nor DNS rebinding."""
    from starlette.datastructures import Headers
    from starlette.responses import PlainTextResponse

    async def check_origin(scope: "Scope", receive: "Receive", send: "Send") -> None:
        handler = app
        if scope["type"] != "lifespan":
            headers = Headers(scope=scope)
            host, origin = headers.get("host", ""), headers.get("origin")
            is_local = host.partition(":")[0] in (LOOPBACK, "localhost")
            if not is_local or (origin and urlsplit(origin).netloc != host):
                handler = PlainTextResponse(f"Open this server as {LOOPBACK} or localhost.", 403)
        await handler(scope, receive, send)

    return check_origin


def add_request_retries(app: "ASGIApp") -> "ASGIApp":
    """Retry requests that get HTTP 503, as they do on a SQLite write conflict. The UI does not retry them."""

    async def try_request(
        scope: "Scope", receive: "Receive", send: "Send", received_messages: "list[Message]", can_retry: bool
    ) -> bool:
        """Return whether the response was 503. If `can_retry`, that response is not sent."""
        messages_to_replay, is_unavailable = list(received_messages), False

        async def replay_receive() -> "Message":
            if messages_to_replay:
                return messages_to_replay.pop(0)
            received_messages.append(message := await receive())
            return message

        async def filter_send(message: "Message") -> None:
            nonlocal is_unavailable
            is_unavailable = is_unavailable or message.get("status") == HTTPStatus.SERVICE_UNAVAILABLE
            if not (is_unavailable and can_retry):
                await send(message)

        try:
            await app(dict(scope), replay_receive, filter_send)
        except Exception:  # Starlette re-raises the cause after sending the response
            if not is_unavailable:
                raise
        return is_unavailable

    async def retry_request(scope: "Scope", receive: "Receive", send: "Send") -> None:
        if scope["type"] != "http":
            return await app(scope, receive, send)
        received_messages: list[Message] = []
        for delay_seconds in (*RETRY_DELAYS_SECONDS, 0):
            if not await try_request(scope, receive, send, received_messages, can_retry=delay_seconds > 0):
                return
            await asyncio.sleep(delay_seconds)

    return retry_request


def create_empty_database(path: Path) -> None:
    """Create the configured database at `path`, from the user's cache if possible: migrations take seconds."""
    import prefect
    from platformdirs import user_cache_path
    from prefect.server.database import provide_database_interface

    async def migrate_database() -> None:
        database = provide_database_interface()
        await database.create_db()
        await (await database.engine()).dispose()

    cache_path = user_cache_path("bidwright") / f"prefect-{prefect.__version__}.db"
    with suppress(sqlite3.Error):  # the cached copy is missing or corrupt
        return _copy_database(cache_path, path)
    path.unlink(missing_ok=True)
    asyncio.run(migrate_database())
    with suppress(OSError, sqlite3.Error):  # the cache is read-only or full
        cache_path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_path.parent) as temp_directory:
            _copy_database(path, temp_path := Path(temp_directory, DATABASE_NAME))
            temp_path.replace(cache_path)


def _copy_database(source_path: Path, target_path: Path) -> None:
    # Unlike a file copy, VACUUM INTO includes the write-ahead log and fails on a corrupt source.
    with closing(sqlite3.connect(f"{source_path.absolute().as_uri()}?mode=ro", uri=True)) as source:
        source.execute("SELECT 1 FROM alembic_version")  # an empty file is a valid database
        source.execute("VACUUM INTO ?", [str(target_path)])


def _run_server(
    socket_descriptor: int, ui_url: str | None, new_database_directory: Path | None, parent: ParentProcess
) -> None:
    with disable_garbage_collection():
        import uvicorn
        from prefect.server.api.server import create_app

        if new_database_directory:
            create_empty_database(new_database_directory / DATABASE_NAME)
        app = add_origin_check(add_request_retries(create_app(ephemeral=ui_url is None)))
        server = uvicorn.Server(
            uvicorn.Config(app, lifespan="on", log_config=None, access_log=False, timeout_graceful_shutdown=1)
        )
        gc.freeze()

    async def report_when_started() -> None:
        while not server.started:
            await asyncio.sleep(0.005)
        parent.report_ready(ui_url)

    async def serve_requests() -> None:
        report_task = asyncio.create_task(report_when_started())
        await server.serve([socket.socket(fileno=socket_descriptor)])
        report_task.cancel()

    asyncio.run(serve_requests())


def _build_client_environment(origin: str, has_ui: bool) -> dict[str, str]:
    return {
        "PREFECT_API_URL": f"{origin}/api",
        "PREFECT_UI_URL": origin,
        # Flows read this too: without a UI they create no artifacts.
        "PREFECT_SERVER_UI_ENABLED": str(has_ui),
        "PREFECT_CLIENT_CSRF_SUPPORT_ENABLED": "true",
        "PREFECT_CLIENT_SERVER_VERSION_CHECK_ENABLED": "false",
    }


def _build_server_environment(origin: str, directory: Path) -> dict[str, str]:
    return {
        "PREFECT_HOME": str(directory),
        "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
        # Overrides any database that the user's profile configures for another server.
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{directory / DATABASE_NAME}",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
        "PREFECT_SERVER_API_BASE_PATH": "/api",
        "PREFECT_SERVER_API_CORS_ALLOWED_ORIGINS": origin,
        "PREFECT_SERVER_API_CSRF_PROTECTION_ENABLED": "true",
        # A restart would lose in-memory leases, and their concurrency slots would never be released.
        "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
        "PREFECT_SERVER_DEPLOYMENTS_CONCURRENCY_SLOT_WAIT_SECONDS": "5",
        # A relative URL also works with the host name localhost, and through an SSH tunnel.
        "PREFECT_SERVER_UI_API_URL": "/api",
        "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
        # The default is inside site-packages, which may be read-only.
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(directory / "ui"),
    }


def _get_profiles_path() -> Path:
    prefect_home = Path(os.environ.get("PREFECT_HOME") or "~/.prefect")
    return Path(os.environ.get("PREFECT_PROFILES_PATH") or prefect_home / "profiles.toml").expanduser()


def _bind_socket(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except (OSError, OverflowError) as error:
        reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else "out of range"
        raise UnavailableError(
            f"Cannot listen on port {port} ({reason.lower()}). Choose another with --port."
        ) from None


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Lock the server's directory: two servers on one database would mark each other's runs Crashed."""
    with ExitStack() as stack:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context((directory / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            exclude_credentials_from_git(directory)
        except BlockingIOError:
            raise UnavailableError(f"Another server is using the directory {directory}. Stop it first.") from None
        except OSError as error:
            raise UnavailableError(f"Cannot use {directory} for the server's database: {error.strerror}.") from None
        yield
