"""What runs in a user's process: context handles, submitting gangs, the handshake, and monitoring of waits."""
