"""Krylov solvers for the Dirac equation, in mixed precision with reliable updates."""
