"""The Dask scheduler and workers as processes of their own. Nothing here imports Prefect."""
