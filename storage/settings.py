"""Loads `bidwright.toml` with its BIDWRIGHT_* environment overrides, and renders its template."""

import difflib
import json
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import BaseModel, Field, ValidationError, field_validator
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from bidwright.analyses.bidding.parameters import BidSettings
from bidwright.analyses.context.parameters import ContextSettings
from bidwright.analyses.creatives.parameters import CreativeSettings
from bidwright.analyses.gate.parameters import GateSettings
from bidwright.analyses.parameters import SettingsSection
from bidwright.analyses.replay.parameters import AuctionSettings
from bidwright.analyses.results.parameters import ResultsSettings
from bidwright.storage.errors import InvalidSettingsError
from bidwright.storage.schemas import INPUT_SCHEMAS

DEFAULT_SETTINGS_FILE = Path("bidwright.toml")
CONFIG_VARIABLE = "BIDWRIGHT_CONFIG"
ENVIRONMENT_PREFIX = "BIDWRIGHT_"
STORE_SCHEMES = ("s3", "gs", "az", "file")


class ScheduleSettings(SettingsSection):
    """The `[schedule]` settings."""

    cron: str = Field("0 3 * * *", description="When the nightly run starts, in `timezone`")
    catch_up_days: int = Field(
        30, ge=0, le=3650, description="How many days back a nightly run catches up on missed days"
    )


class Settings(BaseSettings):
    """The complete configuration of a project. It must not contain credentials."""

    model_config = SettingsConfigDict(
        env_prefix=ENVIRONMENT_PREFIX, env_nested_delimiter="__", extra="forbid", frozen=True
    )

    store: str = Field("bidwright-store", min_length=1, description="A path, or s3://, gs://, az://")
    timezone: str = Field("UTC", description="The time zone of day boundaries")
    dask_address: str | None = Field(None, description="Default: a local cluster", examples=["tcp://scheduler:8786"])
    auction: AuctionSettings = AuctionSettings()
    bids: BidSettings = BidSettings()
    gate: GateSettings = GateSettings()
    results: ResultsSettings = ResultsSettings()
    creatives: CreativeSettings = CreativeSettings()
    context: ContextSettings = ContextSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    sources: dict[str, str] = Field(
        {},
        description="Where the nightly run finds new input, by kind",
        examples=[{"auctions": "s3://logs/auctions/{day}/*.parquet"}],
    )
    columns: dict[str, dict[str, str]] = Field(
        {}, description="Bidwright's column name = the file's, by kind", examples=[{"auctions.pctr": "predicted_ctr"}]
    )

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Give environment variables precedence over the file, whose values are the init arguments."""
        return env_settings, init_settings

    @field_validator("store")
    @classmethod
    def _validate_store(cls, store: str) -> str:
        return _validate_location(store)

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, timezone: str) -> str:
        try:
            ZoneInfo(timezone)
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(f"{timezone!r} is not a time zone; use a name such as Europe/Paris") from None
        return timezone

    @field_validator("sources")
    @classmethod
    def _validate_sources(cls, sources: dict[str, str]) -> dict[str, str]:
        for kind, pattern in sources.items():
            _validate_name(kind, list(INPUT_SCHEMAS), "kind of input")
            _validate_location(pattern)
        return sources

    @field_validator("columns")
    @classmethod
    def _validate_columns(cls, columns: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
        for kind, mapping in columns.items():
            _validate_name(kind, list(INPUT_SCHEMAS), "kind of input")
            schema_names = ["day", "timestamp", *(column.name for column in INPUT_SCHEMAS[kind].columns)]
            for name in mapping:
                _validate_name(name, schema_names, f"column of {kind}")
        return {kind: mapping for kind, mapping in columns.items() if mapping}

    def get_auction_settings(self) -> AuctionSettings:
        """Return the `[auction]` settings. Raise if `slots`, which has no default, is unset."""
        if not self.auction.slots:
            raise InvalidSettingsError(
                "Replay requires auction.slots, each slot's share of clicks. In bidwright.toml, under [auction], "
                "set for example: slots = [1.0, 0.7, 0.5]"
            )
        return self.auction


def resolve_settings_path(config: str | os.PathLike[str] | None) -> Path:
    """Return `config`, or else the value of BIDWRIGHT_CONFIG, or else `bidwright.toml`."""
    return Path(config or os.environ.get(CONFIG_VARIABLE) or DEFAULT_SETTINGS_FILE)


def load_settings(config: str | os.PathLike[str] | None = None) -> Settings:
    """Load and validate the settings. Relative paths are resolved against the settings file's directory."""
    path = resolve_settings_path(config)
    values: dict[str, Any] = {}
    if config or CONFIG_VARIABLE in os.environ or path.exists():
        try:
            values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InvalidSettingsError(f"{path}: {error.strerror}. `bidwright init` writes one.") from None
        except ValueError as error:
            raise InvalidSettingsError(f"{path} is not valid TOML in UTF-8: {error}.") from None
    _validate_environment()
    try:
        for key in values:  # also rejects BaseSettings' own arguments, such as `_env_file`
            _validate_name(key, list(Settings.model_fields), "setting")
        settings = Settings(**values)
    except ValidationError as error:
        message = " ".join(_format_validation_error(path, details) for details in error.errors())
        raise InvalidSettingsError(message) from None
    except SettingsError as error:
        raise InvalidSettingsError(f"A {ENVIRONMENT_PREFIX}* variable is not valid JSON: {error}.") from None
    except ValueError as error:
        raise InvalidSettingsError(f"{path}: {error}.") from None
    store_base_directory = Path.cwd() if f"{ENVIRONMENT_PREFIX}STORE" in os.environ else path.parent
    sources = {kind: _resolve_location(pattern, path.parent) for kind, pattern in settings.sources.items()}
    return settings.model_copy(
        update={
            "store": _resolve_location(settings.store, store_base_directory),
            "sources": sources,
            "creatives": _resolve_model_paths(settings.creatives, path.parent, "encoder"),
            "context": _resolve_model_paths(settings.context, path.parent, "text_model", "glove"),
        }
    )


def _resolve_model_paths(section: SettingsSection, base_directory: Path, *keys: str) -> SettingsSection:
    """Make each model setting in `keys` absolute if that path exists. Otherwise it is a model hub name."""
    paths = {key: _resolve_location(name, base_directory) for key in keys if (name := getattr(section, key))}
    return section.model_copy(update={key: path for key, path in paths.items() if Path(path).exists()})


def _resolve_location(location: str, base_directory: Path) -> str:
    return location if "://" in location else str((base_directory / Path(location).expanduser()).resolve())


def _validate_location(location: str) -> str:
    if "://" in location:
        url = urlsplit(location)
        if url.scheme not in STORE_SCHEMES:
            raise ValueError(f"{url.scheme}:// is not supported; use a path, s3://, gs:// or az://")
        if "@" in url.netloc or "=" in url.query:
            raise ValueError("credentials belong in environment variables, not in the URL")
    return location


def _validate_name(name: str, valid_names: list[str], description: str) -> None:
    if name not in valid_names:
        raise ValueError(f"{name!r} is not a {description}; use one of {', '.join(valid_names)}")


def _iter_keys(model: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    for name, field in model.model_fields.items():
        yield (name,)
        if isinstance(field.default, BaseModel):
            yield from ((name, *key) for key in _iter_keys(type(field.default)))


def _to_variable_name(key: tuple[int | str, ...]) -> str:
    return ENVIRONMENT_PREFIX + "__".join(name for name in key if isinstance(name, str)).upper()


def _validate_environment() -> None:
    """Reject a misspelled environment variable, which would otherwise be ignored silently."""
    valid_names = [_to_variable_name(key).removeprefix(ENVIRONMENT_PREFIX) for key in _iter_keys(Settings)]
    for variable in os.environ:
        name = variable.removeprefix(ENVIRONMENT_PREFIX)
        if variable.startswith(ENVIRONMENT_PREFIX) and name.split("__")[0] not in valid_names:
            for suggestion in difflib.get_close_matches(name, valid_names, n=1, cutoff=0.85):
                raise InvalidSettingsError(
                    f"{variable} is not a setting. Did you mean {ENVIRONMENT_PREFIX}{suggestion}?"
                )


def _format_validation_error(path: Path, details: ErrorDetails) -> str:
    key = details["loc"]
    origin = _to_variable_name(key) if _to_variable_name(key) in os.environ else str(path)
    message = details["msg"].removeprefix("Value error, ")
    if details["type"] == "extra_forbidden":
        siblings = [other[-1] for other in _iter_keys(Settings) if other[:-1] == key[:-1]]
        message = f"there is no such setting; use one of {', '.join(siblings)}"
    if details["type"] == "tuple_type":
        message = "write a list in square brackets, even for one value"
    return f"{origin}: {'.'.join(map(str, key))}: {message}."


_TEMPLATE_HEADER = """\
# Bidwright's settings. A value after `#` is the default, or an example where there is none.
# A variable such as BIDWRIGHT_STORE or BIDWRIGHT_BIDS__BETA overrides this file.
"""


def write_template(path: Path) -> None:
    """Write the settings template to `path`. Raise if the file exists."""
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(render_template())
    except FileExistsError:
        raise InvalidSettingsError(f"{path} already exists. Edit it, or remove it first.") from None


def render_template() -> str:
    """Return a settings file in which every key is commented out, with its default and description."""
    return "\n".join([_TEMPLATE_HEADER, *_iter_template_lines(Settings), ""])


def _iter_template_lines(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield f"\n[{name}]"
            yield from _iter_template_lines(type(field.default))
        elif isinstance(field.default, dict):
            ((key, example),) = _get_template_value(field).items()
            *table_path, key = f"{name}.{key}".split(".")
            yield f"\n[{'.'.join(table_path)}]"
            yield _format_template_line(key, example, field)
        else:
            yield _format_template_line(name, _get_template_value(field), field)


def _get_template_value(field: FieldInfo) -> dict[str, str]:
    return field.examples[0] if field.examples else field.default


def _format_template_line(key: str, value: object, field: FieldInfo) -> str:
    return f"{f'# {key} = {json.dumps(value)}':<34}  # {field.description}"
