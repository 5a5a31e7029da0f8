"""Finding, reading and hashing the Python code of users and of other packages, for the keys of steps."""
