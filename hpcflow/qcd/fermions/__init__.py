"""Quark fields and the Wilson-type Dirac operators that act on them."""
