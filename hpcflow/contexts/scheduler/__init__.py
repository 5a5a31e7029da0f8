"""What runs in Dask's scheduler: the plugin that applies the rules, and the watch over the workers."""
