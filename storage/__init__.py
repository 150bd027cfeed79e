"""Settings, the object store, manifests, input schemas, file readers and ingest."""
