# Closed-shell coupled cluster with singles and doubles. i to l are occupied orbitals and a to d virtual.
# Integrals are in chemists' order: ovvv[k,d,a,c] is (kd|ac).
statements:
  - Lovov[k,c,l,d] = 2 * ovov[k,c,l,d] - ovov[k,d,l,c]
  - Looov[k,i,l,c] = 2 * ooov[k,i,l,c] - ooov[l,i,k,c]
  - Lvovv[a,k,c,d] = 2 * ovvv[k,d,a,c] - ovvv[k,c,a,d]
  - D1[i,a] = eo[i] - ev[a]
  - D2[i,j,a,b] = D1[i,a] + D1[j,b]
  - t1 = fov / D1
  - t2[i,j,a,b] = ovov[i,a,j,b] / D2[i,j,a,b]
repeat:
  - tau[i,j,a,b] = t2[i,j,a,b] + t1[i,a] * t1[j,b]
  - theta[i,j,a,b] = 2 * t2[i,j,a,b] - t2[i,j,b,a]
  - half[i,l,d,a] = 0.5 * t2[i,l,d,a] + t1[i,d] * t1[l,a]

  # The dressed Fock matrix, without its diagonal.
  - Foo[k,i] = Lovov[k,c,l,d] * tau[i,l,c,d]
  - Fvv[a,c] = -Lovov[k,c,l,d] * tau[k,l,a,d]
  - Fov[k,c] = fov[k,c] + Lovov[k,c,l,d] * t1[l,d]
  - Goo[k,i] = Foo[k,i] + fov[k,c] * t1[i,c] + Looov[k,i,l,c] * t1[l,c]
  - Gvv[a,c] = Fvv[a,c] - fov[k,c] * t1[k,a] + Lvovv[a,k,c,d] * t1[k,d]

  # Singles.
  - r1[i,a] = fov[i,a] + Fvv[a,c] * t1[i,c] - Foo[k,i] * t1[k,a] + Fov[k,c] * theta[i,k,a,c]
  - r1[i,a] += (Fov[k,c] - 2 * fov[k,c]) * t1[i,c] * t1[k,a]
  - r1[i,a] += (2 * ovov[i,a,k,c] - oovv[k,i,a,c]) * t1[k,c]
  - r1[i,a] += Lvovv[a,k,c,d] * tau[i,k,c,d] - Looov[k,i,l,c] * tau[k,l,a,c]

  # The hole ladder and the two rings.
  - W[k,l,i,j] = oooo[k,i,l,j] + ooov[k,i,l,c] * t1[j,c] + ooov[l,j,k,c] * t1[i,c] + ovov[k,c,l,d] * tau[i,j,c,d]
  - X[i,a,k,c] = ovov[i,a,k,c] + ovvv[k,c,a,d] * t1[i,d] - ooov[l,i,k,c] * t1[l,a]
  - X[i,a,k,c] += 0.5 * Lovov[l,d,k,c] * t2[i,l,a,d] - ovov[l,d,k,c] * half[i,l,d,a]
  - Y[i,a,k,c] = oovv[k,i,a,c] + ovvv[k,d,a,c] * t1[i,d] - ooov[k,i,l,c] * t1[l,a] - ovov[l,c,k,d] * half[i,l,d,a]

  # Doubles, of which the other half follows from exchanging (i,a) with (j,b).
  - r2[i,j,a,b] = 0.5 * (ovov[i,a,j,b] + W[k,l,i,j] * tau[k,l,a,b] + vvvv[a,c,b,d] * tau[i,j,c,d])
  - r2[i,j,a,b] += Gvv[a,c] * t2[i,j,c,b] - Goo[k,i] * t2[k,j,a,b] + ovvv[i,a,b,c] * t1[j,c]
  - r2[i,j,a,b] += X[i,a,k,c] * theta[k,j,c,b] - Y[i,a,k,c] * t2[k,j,c,b] - Y[i,b,k,c] * t2[k,j,a,c]
  - Z[i,j,a,k] = ooov[j,k,i,a] + ovov[i,a,k,c] * t1[j,c] + oovv[k,j,a,c] * t1[i,c] + ovvv[k,d,a,c] * tau[i,j,c,d]
  - r2[i,j,a,b] -= Z[i,j,a,k] * t1[k,b]

  - new1 = r1 / D1
  - new2[i,j,a,b] = (r2[i,j,a,b] + r2[j,i,b,a]) / D2[i,j,a,b]
  - change = sqrt(sum((new1[i,a] - t1[i,a]) ** 2) + sum((new2[i,j,a,b] - t2[i,j,a,b]) ** 2))
  - t1, t2 = new1, new2
until: change < tolerance
diis: [t1, t2]
finish:
  - energy = 2 * fov[i,a] * t1[i,a] + Lovov[i,a,j,b] * (t2[i,j,a,b] + t1[i,a] * t1[j,b])
results: [energy, t1, t2]
