"""The `handover` stage."""

from datetime import date

from pydantic import Field

from bidwright.storage.store.manifests import Metadata, StoredModel


class PlanRef(StoredModel):
    """The day and fingerprint of a `bids` manifest."""

    day: date
    fingerprint: str


class HandoverMetadata(Metadata):
    """The stored form of `PublicationHistory`. The `files` table has one CSV object for each of `plans`."""

    last_action: str = Field(alias="action")
    plans: list[PlanRef]
    rolled_back_days: list[date] = Field(alias="rolled_back")
