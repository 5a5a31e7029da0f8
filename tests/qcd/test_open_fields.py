"""Gauge fields that are open in time: how they are recognised, and what keeps or refuses them."""

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hpcflow import qcd
from hpcflow.errors import InputError
from hpcflow.field import Distribution, Field
from hpcflow.program.driver.in_process import run_inline
from hpcflow.qcd.field_arguments import accept_gauge
from tests.qcd import twins

CLOSED = twins.random_links((2, 2, 2, 4))
OPEN = CLOSED.copy()
OPEN[-1, ..., 3, :, :] = 0


@pytest.mark.parametrize(("links", "is_open"), [(CLOSED, False), (OPEN, True)])
def test_the_boundary_is_found_from_an_array_or_a_field(links, is_open):
    field = Field.from_numpy(links, Distribution.even(links.shape[:4], (2, 1, 1, 2)))
    assert qcd.Gauge(links).open_time is qcd.Gauge(field, 1.0).open_time is is_open
    assert run_inline(accept_gauge(qcd.Gauge(field))).open_time is is_open
    with pytest.raises(InputError, match="leave open_time out"):
        qcd.Gauge(links, open_time=not is_open)


def test_the_boundary_of_links_on_workers_is_found_by_their_job(client):
    converted = qcd.generate(start=qcd.Gauge(da.from_array(OPEN, (2, 2, 2, 1, 2, 3, 3)), configuration=1.0))
    assert converted.open_time
    assert qcd.generate(start=qcd.Gauge(converted.links, configuration=1.0)).open_time


@pytest.mark.parametrize("zeros", [np.s_[-1, 0, 0, 0, 3], np.s_[0, :, :, :, 3], np.s_[-1, :, :, :, 2:]])
def test_other_zero_links_are_refused(zeros):
    links = CLOSED.copy()
    links[zeros] = 0
    with pytest.raises(InputError, match="from SU"):
        qcd.Gauge(links)


@pytest.mark.parametrize("options", [{"format": "ildg"}, {"format": "nersc", "rows": 2, "precision": 32}])
def test_every_format_keeps_the_boundary(device, tmp_path, options):
    run_inline(qcd.save.job(qcd.Gauge(OPEN), tmp_path / "cfg", **options), device)
    found = run_inline(qcd.load.job(tmp_path / "cfg", blocks=(2, 1, 1, 2)), device)
    assert found.open_time
    assert_array_equal(np.asarray(found)[-1, ..., 3, :, :], 0)


def test_the_heatbath_refuses_an_open_field():
    with pytest.raises(InputError, match="open in time"):
        qcd.generate(start=qcd.Gauge(OPEN), seed=1, beta=5.7, sweeps=1)
