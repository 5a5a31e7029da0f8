# MP2 and CCSD energies of a Hubbard chain as its repulsion grows, or of your own FCIDUMP file.
hpcflow: 1
params:
  sites: 10
sweep:
  u: [0.5, 1.0, 2.0, 3.0, 4.0]
steps:
  # For a molecule: {op: chem.fcidump, path: water.fcidump, frozen: 1}
  ints: {op: chem.hubbard, sites: $sites, u: $u}
  mp2: {op: chem.mp2, integrals: $ints}
  ccsd: {op: chem.ccsd, integrals: $ints}
outputs:
  hf.csv: $ints.hf
  mp2.csv: $(ints.hf + mp2.energy)
  ccsd.csv: $(ints.hf + ccsd.energy)
  correlation.png: $ccsd.energy
