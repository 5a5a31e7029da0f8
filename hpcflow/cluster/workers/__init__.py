"""The worker processes on one machine: how it is divided among them, and how they are started and replaced."""
