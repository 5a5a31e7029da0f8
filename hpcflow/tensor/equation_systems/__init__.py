"""Systems of equations in index notation, which `tensor.equations` compiles and solves."""
