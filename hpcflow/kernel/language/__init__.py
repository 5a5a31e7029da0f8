"""What a kernel is written with: threads, buffers, loops, conditions and complex numbers."""
