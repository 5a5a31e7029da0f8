"""Which task or gang runs on which of its context's workers, and when."""
