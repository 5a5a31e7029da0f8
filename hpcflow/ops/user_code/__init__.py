"""Users' own functions, programs and kernels: hashing them for a key, and running them on a worker."""
