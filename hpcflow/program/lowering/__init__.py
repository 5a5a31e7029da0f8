"""The two ways to run a program on Dask: as a graph of tasks, or as a gang of long-lived members."""
