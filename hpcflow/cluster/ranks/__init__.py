"""A worker for each rank that a launcher, such as `srun` or `mpirun`, has started."""
