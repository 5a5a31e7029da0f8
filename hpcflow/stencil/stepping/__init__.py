"""The time loop as a program, and what each block does in it."""
