"""What runs at each site: colour algebra, random numbers, and the kernel that executes a list of statements."""
