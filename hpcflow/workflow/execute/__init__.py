"""Running what is left of a plan on a cluster, and keeping each result in the store."""
