"""Workers from a batch queue, such as SLURM's, in as many jobs as there is demand for."""
