"""The data that the rules decide on, and its bookkeeping."""
