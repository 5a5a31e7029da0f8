"""Running jobs: on a Dask cluster, or in this process."""
