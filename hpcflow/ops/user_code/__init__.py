"""Running users' own functions, programs and kernels on a worker."""
