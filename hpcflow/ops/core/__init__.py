"""What an op is declared with: its arguments, the sketch of its result, its cost and its plots."""
