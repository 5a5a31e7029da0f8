"""Chroma's regression outputs, from tests/chroma/hadron/ of JeffersonLab/chroma at 91c587d8. They are in fp32."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hpcflow import qcd

SMEAR, OPEN = {"width": 2.0, "steps": 5}, qcd.Action(kappa=0.11, time_boundary="open")
BARYONS = {  # From hadspec, at a point sink and at rest: the numbers 0, 2, 9 and 12, and their normalisations.
    ("sigma", "mixed", 1): (
        "0.02224379-9.821458e-06j 0.0006697738-1.34035e-06j 0.0001429035-2.849958e-07j 3.982481e-05-2.012956e-08j "
        "1.52052e-05+9.672978e-08j 1.162935e-05+2.207156e-07j 1.558186e-05+4.263443e-07j "
        "2.849017e-05+8.153922e-07j "
    ),
    ("sigma_star", "mixed", 1.5): (
        "0.05335755-3.157669e-05j 0.001992569-3.504587e-06j 0.000422114-5.648566e-07j 0.0001134285+4.974627e-08j "
        "3.698974e-05+2.285991e-07j 2.123674e-05+3.6712e-07j 2.426964e-05+6.203803e-07j 4.235861e-05+1.128742e-06j "
    ),
    ("nucleon", "unpolarised", 1): (
        "0.02224391-1.034659e-05j 0.0006697791-1.351374e-06j 0.0001429044-2.894901e-07j 3.98249e-05-2.110941e-08j "
        "1.520538e-05+9.589153e-08j 1.162919e-05+2.207408e-07j 1.558194e-05+4.223467e-07j "
        "2.848719e-05+8.276111e-07j "
    ),
    ("lambda_naive", "unpolarised", 1): (
        "0.01779021-5.967179e-06j 0.0004472849-9.533521e-07j 9.616176e-05-2.231534e-07j 2.780605e-05-2.479058e-08j "
        "1.204119e-05+7.660018e-08j 1.077652e-05+1.953065e-07j 1.547414e-05+3.894581e-07j "
        "2.932204e-05+7.798005e-07j "
    ),
}
THREE_POINT = {  # From building_blocks: pion_1-pion_1, NUCL_U_UNPOL, NUCL_D_UNPOL and NUCL_U_POL.
    ("pion", "u", "unpolarised", "identity"): (
        "-1.286891e-08-5.644207e-10j -4.847827e-08-1.412393e-09j -1.373304e-07-3.27247e-09j "
        "-3.988136e-07-4.982543e-09j -1.627992e-06-1.732746e-08j -2.299262e-05-2.314273e-07j "
        "0.02960832-0.0001234422j -2.1282e-05+2.171258e-07j "
    ),
    ("nucleon", "u", "unpolarised", "identity"): (
        "-7.288511e-07-4.539042e-09j -2.520614e-06-1.634535e-08j -6.989443e-06-4.538566e-08j "
        "-1.823705e-05-1.20715e-07j -4.715576e-05-2.95342e-07j -0.0001310263-8.578804e-07j "
        "0.01896511+0.0001057933j -9.73769e-05-4.558725e-07j "
    ),
    ("nucleon", "d", "unpolarised", "identity"): (
        "-3.689643e-07-2.31392e-09j -1.275521e-06-8.190523e-09j -3.533149e-06-2.179269e-08j "
        "-9.207092e-06-5.503499e-08j -2.377507e-05-1.403444e-07j -6.596445e-05-4.120949e-07j "
        "0.009481186+5.28963e-05j -4.891083e-05-2.438281e-07j "
    ),
    ("nucleon", "u", "polarised_z", "g5"): (
        "-5.03066e-08-3.811583e-09j -1.710867e-07-9.732113e-09j -5.464434e-07-2.475485e-08j "
        "-1.670537e-06-6.396682e-08j -4.923309e-06-1.519747e-07j -1.41488e-05-3.250586e-07j "
        "5.047109e-06+6.099735e-07j 1.591307e-05-5.853404e-08j "
    ),
}
BACKWARD_PION = "5.154273e-08 1.259972e-07 3.084843e-07 7.55719e-07 1.851448e-06 4.539833e-06 1.113411e-05 2.704179e-05"
"""From bar3ptfn: the squared norm of each time slice of the pion's backward propagator."""


def numbers(text):
    return np.array(text.split(), complex)


@pytest.fixture(scope="module")
def gauge(shared):
    return qcd.load(shared / "data/gauge/weak_field.lime")


def test_the_baryons(gauge):
    """Chroma projects its APE links to SU(3) in another way."""
    source = qcd.source(qcd.ape(gauge, 4 / 6.5, 1, "spatial"), smear=SMEAR)
    quark = qcd.propagator(gauge, source, qcd.Action(kappa=0.11))
    for (hadron, projector, factor), expected in BARYONS.items():
        assert_allclose(factor * qcd.baryon(quark, hadron, projector), numbers(expected), rtol=1e-5)


@pytest.mark.parametrize("case", THREE_POINT)
def test_the_three_point_functions(gauge, case):
    """Chroma's times are the lattice's, and its pion's sink has the opposite phase to its nucleon's."""
    hadron, flavour, projector, current = case
    quark = qcd.propagator(gauge, qcd.source(gauge, (0, 0, 0, 6), SMEAR), OPEN)
    momentum = (-1 if hadron == "pion" else 1, 0, 0)
    source = qcd.sequential_source(quark, hadron, flavour, 0, projector, momentum, SMEAR, gauge)
    found = qcd.three_point(quark, qcd.propagator(gauge, source, OPEN), current)
    assert_allclose(np.roll(found, 6), numbers(THREE_POINT[case]), rtol=1e-4)


def test_the_pions_backward_propagator(gauge):
    quark = qcd.propagator(gauge, qcd.source(gauge, smear=SMEAR), OPEN)
    backward = qcd.propagator(gauge, qcd.sequential_source(quark, "pion", "u", 7, smear=SMEAR, gauge=gauge), OPEN)
    assert_allclose((abs(np.asarray(backward)) ** 2).reshape(8, -1).sum(1), numbers(BACKWARD_PION), rtol=1e-5)
