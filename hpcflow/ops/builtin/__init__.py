"""The ops that come with hpcflow. The op `family.verb` is declared in the module `family`.

These modules import neither Dask nor LLVM, and each is imported only when a workflow names it.
"""
