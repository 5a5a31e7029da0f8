"""The kernels of a scheme's stages."""
