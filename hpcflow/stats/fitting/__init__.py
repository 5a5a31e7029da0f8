"""Fits of states and of constants to correlators."""
