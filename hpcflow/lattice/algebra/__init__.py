"""The values and functions in which formulas are written."""
