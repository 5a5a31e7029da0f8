# Second-order perturbation theory. i and j are occupied orbitals, a and b virtual, and ovov[i,a,j,b] is (ia|jb).
statements:
  - t2[i,j,a,b] = ovov[i,a,j,b] / (eo[i] + eo[j] - ev[a] - ev[b])
  - opposite_spin = ovov[i,a,j,b] * t2[i,j,a,b]
  - same_spin = opposite_spin - ovov[i,b,j,a] * t2[i,j,a,b]
  # The singles vanish for Hartree-Fock orbitals.
  - energy = opposite_spin + same_spin + 2 * fov[i,a] ** 2 / (eo[i] - ev[a])
results: [energy, same_spin, opposite_spin]
