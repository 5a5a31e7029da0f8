"""What runs in Dask's scheduler: the plugin that applies the rules, its request handlers, and the watchdog."""
