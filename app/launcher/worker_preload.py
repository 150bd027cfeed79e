"""Imported before a local Dask worker starts, so that its first task does not wait for the pipeline to load."""

import gc
import importlib

from bidwright.deployments.process import disable_garbage_collection

with disable_garbage_collection():
    importlib.import_module("distributed")
    importlib.import_module("bidwright.tasks.pipeline.execution")
    gc.freeze()  # a collection in a forked worker would otherwise copy every shared page
