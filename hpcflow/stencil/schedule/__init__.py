"""How a scheme runs on a block: its padding, how many steps share a halo exchange, and the order of its tiles."""
