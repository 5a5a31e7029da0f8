"""The intermediate form of a kernel, and the traced numbers that record it."""
