"""Pure computation on arrays: no Prefect, Dask or I/O."""
