"""From the graph of a formula to the phases of a program."""
