"""Every op, through each way in, on a small and a large input, beside its peer or its limit."""
