"""The example workflows that `hpcflow new` writes."""
