"""The Dslash's kernels, and the layout, site tables and halo faces that they work on."""
