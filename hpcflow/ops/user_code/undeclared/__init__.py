"""Finding the files and variables that a step uses without declaring them, so that no result goes stale."""
