"""Which context gets which workers."""
