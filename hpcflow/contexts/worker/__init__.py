"""What runs in each worker: gang members, checks of input files, parts of a GPU, and a heartbeat."""
