"""The hypervisor: it measures each context's demand, divides the workers into shares, and picks the workers."""
