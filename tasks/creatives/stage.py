"""The `creatives` stage: conversion rates from images, and the ads to replace."""

from contextlib import suppress
from pathlib import Path

from bidwright.storage.ingest.creatives.prepare import list_input_manifests
from bidwright.storage.pretrained import ModelUnavailableError, hash_model_file, resolve_model_file
from bidwright.storage.store.manifests import Manifest
from bidwright.tasks.core.stage import NoInputError, Stage, StageContext, StageOutput
from bidwright.tasks.creatives import ENCODER_FILE_NAMES, CreativesMetadata


def get_creatives_inputs(context: StageContext) -> object:
    """Return the fingerprint inputs: the input days, the settings, a local encoder and the previous clusters."""
    manifests = list_input_manifests(context.store, context.day)
    if not manifests:
        raise NoInputError(f"No creatives are stored up to {context.day}.")
    settings, encoder_digest, cluster_state = context.settings.creatives, None, None
    if previous := _find_previous_manifest(context):
        metadata, centers = CreativesMetadata.from_manifest(previous), previous.tables["centres"][0]
        cluster_state = [centers.digest, metadata.embedding_store_name, metadata.next_cluster_id]
    # A local file can change under the same name. This must neither fail nor use the network.
    with suppress(ModelUnavailableError, OSError):
        if Path(settings.encoder).expanduser().exists():
            encoder_digest = hash_model_file(resolve_model_file(settings.encoder, *ENCODER_FILE_NAMES))
    days = [(manifest.day, manifest.fingerprint) for manifest in manifests]
    return [days, settings.model_dump(), encoder_digest, cluster_state]


def compute_creatives(context: StageContext) -> StageOutput:
    """Compute the stage's tables. The model code is slow to import, so it is imported on use."""
    from bidwright.tasks.creatives.training import compute_creative_scores

    return compute_creative_scores(context, _find_previous_manifest(context))


def _find_previous_manifest(context: StageContext) -> Manifest | None:
    earlier_days = [day for day in context.store.list_days(CREATIVES.name) if day < context.day]
    return context.store.find_manifest(CREATIVES.name, earlier_days[-1]) if earlier_days else None


CREATIVES = Stage("creatives", 1, get_creatives_inputs, compute_creatives)
