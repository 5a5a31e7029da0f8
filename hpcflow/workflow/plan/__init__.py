"""From a checked workflow to a node for each step and point, with its key, and to what is left to run."""
