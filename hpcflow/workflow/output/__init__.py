"""From stored results to the files that a workflow writes, and to the report."""
