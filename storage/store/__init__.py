"""The store: immutable objects, the manifests that commit them, leases and garbage collection."""
