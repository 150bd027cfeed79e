"""The settings of the creatives stage."""

from typing import Literal

from pydantic import Field

from bidwright.analyses.parameters import SettingsSection


class CreativeSettings(SettingsSection):
    """The `[creatives]` settings."""

    encoder: str = Field(
        "timm/resnet18.a1_in1k",
        min_length=1,
        description="ResNet18 safetensors or an ONNX encoder: a Hugging Face name, a file or a directory",
    )
    precision: Literal["int8", "float32"] = Field(
        "int8", description="int8 or float32, for safetensors. An ONNX encoder runs as it is"
    )
    method: Literal["auto", "neighbours", "kmeans"] = Field(
        "auto", description="neighbours or kmeans; auto takes the best in walk-forward validation"
    )
    replace_share: float = Field(0.3, gt=0, lt=1, description="The worst share of a campaign's ads to replace")
    active_days: int = Field(
        7, ge=1, le=3660, description="An ad is running if it has a row in this many of the data's last days"
    )
    refit_days: int = Field(7, ge=1, description="Days between refits of the clusters")
    max_clusters: int = Field(10, ge=2, le=50, description="Maximum clusters in a category")
