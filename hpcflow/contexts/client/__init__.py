"""What runs in a user's process: contexts, gangs, the handshake, and the watch over its own waits."""
