"""The product of two blocks on one device, by BLAS or by a traced kernel."""
