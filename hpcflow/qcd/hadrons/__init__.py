"""Hadron correlators, from quark propagators."""
