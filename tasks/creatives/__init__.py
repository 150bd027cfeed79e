"""The `creatives` stage."""

from pydantic import Field

from bidwright.tasks.core.stage import StageMetadata

EMBEDDING_STORE_PREFIX = "creative-embeddings-"  # each encoder has its own content store
ENCODER_FILE_NAMES = ("model.safetensors", "model.onnx", "onnx/model.onnx")  # in order of preference
TABLES = (
    "creative_scores",
    "creative_replacements",
    "creative_clusters",
    "creative_methods",
    "creative_backtest",
    "creative_skipped",
)


class CreativesMetadata(StageMetadata):
    """The fitted parameters that scoring and the next run need."""

    encoder: str
    embedding_store_name: str = Field(alias="shelf")
    next_cluster_id: int = Field(alias="free_cluster")
    family_count: int = Field(alias="families")
    method: str
    is_gain_proven: bool = Field(alias="proven")
    dispersion: float = Field(alias="spread")
    family_dispersion: float = Field(alias="spread_in_family")
    novelty_threshold: float = Field(alias="novel_below")
