"""Arrays from files and from seeds, for `array.load`, `array.random` and operands on disk."""
