"""The gradient flow: its forces, its integration, and the scales t0 and w0."""
