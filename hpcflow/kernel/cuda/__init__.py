"""The GPU back end: from a kernel's form to CUDA C, and the card that runs it."""
