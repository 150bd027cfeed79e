"""The `[context]` settings."""

from typing import Literal

from pydantic import Field

from bidwright.analyses.parameters import SettingsSection

ModelFamily = Literal["logistic", "boosting", "isolation_forest", "lof"]


class ContextSettings(SettingsSection):
    """The `[context]` settings."""

    window_days: int = Field(28, ge=1, le=366, description="Days of impressions to train on")
    categorical: tuple[str, ...] = Field(
        (),
        description="Categorical columns. Listing a column under any type overrides its inferred type",
        examples=[["site_id"]],
    )
    text: tuple[str, ...] = Field((), description="Free-text columns", examples=[["page_title"]])
    urls: tuple[str, ...] = Field((), description="URL columns", examples=[["page_url"]])
    numbers: tuple[str, ...] = Field((), description="Numeric columns", examples=[["floor_price"]])
    ignore: tuple[str, ...] = Field(
        (), description="Additional columns to exclude; they are not stored", examples=[["account"]]
    )
    placement: str | None = Field(
        None, description="The column to rank in the report. Default: by name", examples=["site_id"]
    )
    models: tuple[ModelFamily, ...] = Field(
        ("logistic", "boosting", "isolation_forest", "lof"), description="Model families to evaluate"
    )
    full_grid: bool = Field(False, description="Fit all 12 one-class configurations, not the default two")
    embed_text: bool = Field(True, description="If false, text is categorical and no encoder is loaded")
    text_model: str = Field(
        "Xenova/all-MiniLM-L6-v2", min_length=1, description="An ONNX sentence encoder: a name or a directory"
    )
    glove: str | None = Field(
        None, description="A GloVe file to use instead of text_model", examples=["/data/glove.twitter.27B.50d.txt"]
    )
    max_texts: int = Field(100_000, ge=1, description="How many of the most frequent texts to embed")
    sample_rows: int = Field(1_000_000, ge=1000, description="Approximate maximum size of the row sample")
    one_class_rows: int = Field(10_000, ge=100, description="Maximum clicks to fit a one-class model on")
    app_column: str | None = Field(
        None, description="The column that the rare-app filter reads. Default: by name", examples=["app_id"]
    )
    min_app_clicks: int = Field(1000, ge=0, description="One-class models skip apps with fewer clicks")
    max_missing: float = Field(0.1, ge=0, le=1, description="...and rows with a larger share of empty cells")
