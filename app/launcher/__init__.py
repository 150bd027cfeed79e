"""Starts a local Prefect server and Dask cluster, unless external ones are configured.

Importing this package imports neither Prefect nor Dask, so that they can load while the services start.
"""

from bidwright.launcher.services import Services, start_services

__all__ = ["Services", "start_services"]
