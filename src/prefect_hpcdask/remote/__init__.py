"""What runs on the workers, the nannies and the Dask scheduler."""
