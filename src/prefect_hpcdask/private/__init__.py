"""Every use of a private Prefect or Dask name. `tests/private` fails when one moves."""
