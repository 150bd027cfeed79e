"""The style and the rendering that all charts share."""

import io
import re
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from bidwright.storage.errors import BidwrightError
from bidwright.tasks.report.blocks import Picture

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GRAY, GREEN, RED = "#2563a8", "#d9730d", "#7b8494", "#2f855a", "#c53030"
WIDTH_INCHES = 9
MAX_VECTOR_POINTS = 200  # a larger collection is smaller when rasterized
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_RC_PARAMS_LOCK = threading.Lock()  # Matplotlib's settings are global


def create_figure(height_inches: float) -> "Figure":
    """Return an empty figure. It avoids pyplot, which is slow to import and is not thread-safe."""
    from matplotlib.figure import Figure

    return Figure((WIDTH_INCHES, height_inches), dpi=100, layout="constrained")


def render_picture(figure: "Figure", caption: str) -> Picture:
    """Render `figure` as an SVG. Text stays text, since the browser has fonts for the reader's language."""
    return Picture(caption, _render_svg(figure), "image/svg+xml")


def save_figure(figure: "Figure", path: Path) -> None:
    """Write `figure` to `path` as a PNG or an SVG, according to the suffix."""
    if not (render := {".png": _render_png, ".svg": _render_svg}.get(path.suffix.lower())):
        raise BidwrightError(f"Cannot write a chart to {path}. Use a file name that ends in .png or .svg.")
    path.write_bytes(render(figure))


def _render_png(figure: "Figure") -> bytes:
    return _render_figure(figure, "png", {"Software": None})


def _render_svg(figure: "Figure") -> bytes:
    svg = _render_figure(figure, "svg", dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return _INVALID_XML_CHARACTERS.sub("\N{REPLACEMENT CHARACTER}", svg.decode()).encode()


def _render_figure(figure: "Figure", file_format: str, metadata: dict[str, None]) -> bytes:
    from matplotlib import rc_context
    from matplotlib.text import Text

    warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        for collection in axes.collections:
            collection.set_rasterized(len(collection.get_offsets()) > MAX_VECTOR_POINTS)  # type: ignore[arg-type]
    for text in figure.findobj(Text):
        text.set_parse_math(False)  # a "$" in a user's label must not start mathtext
    # A fixed hashsalt makes the SVG's element ids deterministic.
    with _RC_PARAMS_LOCK, rc_context({"svg.fonttype": "none", "svg.hashsalt": "the same ids every time"}):
        figure.savefig(file := io.BytesIO(), format=file_format, metadata=metadata)
    return file.getvalue()
