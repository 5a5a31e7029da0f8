import pytest

from hpcflow.kernel import TraceError, con, hw_scope, mem, par


def test_arguments_come_in_any_order_and_print_as_written():
    spec = par(con(mem(64), hw_scope.thread, 32), 8)
    assert spec == par(8, con(32, mem(64), hw_scope.thread)) != par(8, par(32, mem(64), hw_scope.thread))
    assert repr(spec) == "par(8, con(32, mem(64), hw_scope.thread))"


def test_levels_can_be_read_and_replaced():
    spec = par(con(32, mem(64), hw_scope.thread))
    assert (spec.depth, spec.synchronizable, spec.is_synchronizable(1)) == (2, False, True)
    assert (spec.static_width(0), spec.get_width(1), spec.get_mem(1)) == (0, 32, 64)
    assert (spec.get_scope(0), spec.get_scope(1), spec.get_inner(1)) == (hw_scope.all, hw_scope.thread, None)
    changed = spec.with_width(1, 4).with_mem(0, 8).with_inner(1, con(2))
    assert changed == par(mem(8), con(4, con(2), mem(64), hw_scope.thread))
    assert spec.get_inner() == con(32, mem(64), hw_scope.thread)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: par(1, 2), "its width once"),
        (lambda: con(par(), par()), "its inner once"),
        (lambda: par(mem(1), mem(2)), "its memory once"),
        (lambda: par(1.5), "but not 1.5"),
        (lambda: par(-1), "negative"),
        (lambda: par().static_width(1), "no level 1"),
    ],
)
def test_mistakes(make, message):
    with pytest.raises(TraceError, match=message):
        make()
