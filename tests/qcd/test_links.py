"""Plaquettes, the field strength and smearing of the links."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.program import Program, job
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.gauge.field_strength import strength_phases
from tests.qcd import twins

DIMS = (3, 2, 5, 3)
LINKS = twins.random_links(DIMS)
CUTS = pytest.mark.parametrize("blocks", [(1, 1, 1, 1), (3, 1, 2, 1), (1, 2, 1, 2)])


@CUTS
def test_the_plaquette_matches_its_twin(device, blocks):
    found = run_inline(qcd.plaquette.job(twins.gauge(LINKS, blocks)), device)
    spatial, temporal = twins.plaquettes(LINKS)
    trace = np.trace(LINKS, 0, -1, -2).real.mean() / 3
    assert_allclose(list(vars(found).values()), [(spatial + temporal) / 2, spatial, temporal, trace], 1e-13)


@job
def field_strength(gauge):
    links = gauge.links
    phases = strength_phases(links.distribution, open_in_time=False)
    outcome = yield Program("field_strength", len(links.blocks), phases, {"links": links.blocks}, outputs=["F"])
    return replace(links, blocks=outcome.outputs["F"], cell=(6, 3, 3))


@CUTS
def test_the_field_strength_matches_its_twin(device, blocks):
    found = run_inline(field_strength.job(twins.gauge(LINKS, blocks)), device)
    assert_allclose(found, twins.field_strength(LINKS), atol=1e-14)


def test_a_constant_field_has_its_strength():
    angle, links = 2 * np.pi / 5, np.tile(np.eye(3, dtype=complex), (*DIMS[::-1], 4, 1, 1))
    for z in range(5):
        links[:, z, :, :, 3] = np.diag(np.exp(1j * angle * z * np.array([1, -1, 0])))
    expected = np.zeros((*DIMS[::-1], 6, 3, 3), complex)
    expected[..., 5, :, :] = 1j * np.sin(angle) * np.diag([1, -1, 0])
    assert_allclose(field_strength(qcd.Gauge(links)), expected, atol=1e-14)


@CUTS
@pytest.mark.parametrize(("directions", "axes"), [("all", range(4)), ("spatial", range(3)), (["t", "y"], [1, 3])])
@pytest.mark.parametrize(("name", "weight"), [("stout", 0.12), ("stout", 1.0), ("ape", 0.6)])
def test_smearing_matches_its_twin(device, blocks, directions, axes, name, weight):
    found = run_inline(getattr(qcd, name).job(twins.gauge(LINKS, blocks), weight, 2, directions), device)
    twin = getattr(twins, name)
    assert_allclose(found, twin(twin(LINKS, weight, axes), weight, axes), atol=1e-11)


@pytest.mark.parametrize("smear", [qcd.stout, qcd.ape])
def test_smearing_is_covariant_and_smooths(smear):
    g = twins.random_su3(5, DIMS[::-1])
    plain, turned = smear(qcd.Gauge(LINKS), 0.1, 3), smear(qcd.Gauge(twins.transformed(LINKS, g)), 0.1, 3)
    assert_allclose(turned, twins.transformed(np.asarray(plain), g), atol=1e-12)
    assert qcd.plaquette(turned).mean == pytest.approx(qcd.plaquette(plain).mean, rel=1e-12)
    assert qcd.plaquette(plain).mean > qcd.plaquette(qcd.Gauge(LINKS)).mean


@pytest.mark.parametrize("smear", [qcd.stout, qcd.ape])
def test_smearing_leaves_a_cold_field_alone(smear):
    cold = qcd.generate((2, 2, 2, 2))
    assert_allclose(smear(cold, 0.3), cold, atol=1e-15)


@pytest.mark.parametrize("directions", ["x", "xx", "xw", [0, 4], "space"])
def test_senseless_directions_are_refused(directions):
    with pytest.raises(InputError, match="two or more of x, y, z and t"):
        qcd.stout(qcd.Gauge(LINKS), 0.1, 1, directions)


@pytest.mark.parametrize(
    ("array", "message"),
    [(LINKS * 1.01, "from SU"), (LINKS * 1j, "from SU"), (LINKS * np.nan, "NaN"), (LINKS[0], "has the shape")],
)
def test_an_array_that_is_no_gauge_field_is_refused(array, message):
    with pytest.raises(InputError, match=message):
        qcd.Gauge(array)
