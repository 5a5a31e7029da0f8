"""Closed-shell MP2 and CCSD, as tensor equations on integrals from an FCIDUMP file or a model."""

from hpcflow.chem.integrals import Integrals, fcidump, hubbard, molecular_orbitals
from hpcflow.chem.methods import ccsd, equations_of, mp2

__all__ = ["Integrals", "ccsd", "equations_of", "fcidump", "hubbard", "molecular_orbitals", "mp2"]
