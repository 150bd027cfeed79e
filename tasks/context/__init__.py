"""The `context` stage."""

from pydantic import Field

from bidwright.storage.store.manifests import StoredModel
from bidwright.tasks.core.stage import StageMetadata

TABLES = ("context_models", "context_columns", "context_calibration", "context_placements", "context_projection")


class EncoderMetadata(StoredModel):
    """The text encoder that a model was trained with: a GloVe file if there is one, or else a sentence model."""

    glove_path: str | None = Field(alias="glove")
    model_name: str = Field(alias="model")


class ContextMetadata(StageMetadata):
    """The training data and the selected model. `encoder` is None if the model reads no text vectors."""

    row_count: int = Field(alias="rows")
    impression_count: int = Field(alias="impressions")
    click_count: int = Field(alias="clicks")
    chosen_model: str = Field(alias="chosen")
    one_class_model: str | None = Field(alias="paper")
    has_rates: bool
    timezone: str
    encoder: EncoderMetadata | None = None
