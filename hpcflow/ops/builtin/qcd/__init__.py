"""Lattice QCD: gauge fields, quark propagators and hadron correlators."""
