"""The symmetries of correlators: using them, and refusing data that plainly lack them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from hpcflow.errors import InputError
from hpcflow.stats.argument_rules import FORMS, count_times, last_time
from hpcflow.stats.autocorrelation import Numbers
from hpcflow.stats.observables import Observable

_COMPARED_TIMES = np.arange(1, 4)
"""The times at which the two halves of a correlator are compared. The signal is clearest near the source."""


def folded(correlators: Observable, form: str) -> Observable:
    """The real part of the correlators. For a cosh, C(t) is averaged with C(T - t), and for a sinh with -C(T - t)."""
    real, sign = correlators.mapped(np.real), FORMS.get(form)
    half = np.arange(last_time(count_times(real.fluctuations[0].shape, form), form) + 1)
    if not sign:
        return real
    require_symmetry(real, form)
    return real.mapped(lambda c: (c[..., half] + np.where(half == 0, 1, sign) * c[..., -half]) / 2)


def require_symmetry(correlators: Observable, form: str) -> None:
    """Refuse a real correlator that lacks the form's symmetry, since folding it would give a wrong mass."""
    times = _COMPARED_TIMES[correlators.value.shape[-1] > 2 * _COMPARED_TIMES]

    def lacks(sign: int) -> Numbers:
        return differ(correlators.mapped(lambda c: np.stack([c[..., times], sign * c[..., -times]], axis=-1)))

    if not (wrong := lacks(FORMS[form])).any():
        return
    other = "sinh" if form == "cosh" else "cosh"
    if lacks(FORMS[other])[wrong].any():
        raise InputError(
            f"C(t) and C(T - t) differ in size, so this is no {form}: baryons and open boundaries need `form: exp`"
        )
    raise InputError(
        f"C(T - t) is {'-' * (other == 'sinh')}C(t){'' if wrong.all() else ' in some of the correlators'}, "
        f"so this is no {form}: it needs `form: {other}`"
    )


def differ(pairs: Observable) -> Numbers:
    """Whether real pairs [..., t, 2] differ beyond doubt at some t, either in sign or by a factor of 5/3 or more."""
    difference = pairs.mapped(lambda pair: pair[..., 0] - pair[..., 1])
    large: Numbers = abs(difference.value) > abs(pairs.value.sum(axis=-1)) / 4
    if large.any():
        from scipy.special import stdtrit

        chains = tuple(replace(chain, bin=1, independent=chain.is_prior) for chain in pairs.chains)
        error, tau = replace(difference, chains=chains).errors()
        count = min(chain.length for chain in chains)
        large &= abs(difference.value) > stdtrit(np.maximum(count / (2 * tau), 2) - 1, 1 - 1e-5) * error
    return large.any(axis=-1)  # type: ignore[return-value]
