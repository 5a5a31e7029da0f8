"""The lattice algebra: formulas on whole fields, which are compiled and run on all blocks."""
