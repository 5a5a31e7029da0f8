"""Lattice QCD."""
