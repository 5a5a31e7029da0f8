"""The policies that a context chooses by name. A new one is a class and a table entry in one of these files."""
