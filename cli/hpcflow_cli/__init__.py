"""The `hpcflow` command: parse, call the library, print."""
