"""The `context` stage: a click model that needs no user tracking."""

from bidwright.tasks.context.dataset import ImpressionWindow
from bidwright.tasks.context.embedding import TextEncoder
from bidwright.tasks.core.stage import Stage, StageContext, StageOutput


def get_context_inputs(context: StageContext) -> object:
    """Return the fingerprint inputs: the window's impressions, the settings and the GloVe file's version."""
    settings, window = context.settings.context, ImpressionWindow.from_context(context)
    days = [
        (manifest.day, manifest.fingerprint, metadata.withheld_columns)
        for manifest, metadata in zip(window.manifests, window.daily_metadata, strict=True)
    ]
    encoder = TextEncoder(settings.glove, settings.text_model)
    glove_version = encoder.find_glove_file().version if settings.glove and settings.embed_text else None
    model_settings = settings.model_dump(exclude={"window_days"})
    return [days, window.notes, model_settings, glove_version, context.settings.timezone]


def compute_context(context: StageContext) -> StageOutput:
    """Train the click model. The learners are imported here, since they are slow to import."""
    from bidwright.tasks.context.training import train_click_model

    return train_click_model(context)


CONTEXT = Stage("context", 2, get_context_inputs, compute_context)
