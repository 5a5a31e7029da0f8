"""Gauge fields: generating them, smearing their links, and their plaquette and field strength."""
