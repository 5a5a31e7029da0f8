"""The CPU back end: from a kernel's form to LLVM vectors, and the cores that run them."""
