"""The base class of every settings section."""

from pydantic import BaseModel, ConfigDict


class SettingsSection(BaseModel):
    """An immutable settings section. Rejects non-finite numbers, and unknown keys such as misspellings."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
