"""Each test fails when _compat/objects.py can no longer read an object without running its code."""

from collections import OrderedDict, deque
from types import SimpleNamespace

import pytest

from lightning_memsize._compat import objects


class Lazy:
    """An object that must not be asked for any attribute, not even for its class."""

    __slots__ = ("__dict__", "empty_slot", "filled_slot")

    def __getattribute__(self, name):
        pytest.fail(f"{name} was looked up")


def test_attributes_and_slots_are_read_without_running_code():
    lazy = Lazy()
    lazy.attribute = 1
    lazy.filled_slot = 2
    assert objects.attributes_of(lazy) == {"attribute": 1}
    assert objects.slots_of(lazy) == [(Lazy.filled_slot, 2)]
    assert objects.contents_of(lazy) == [1, 2]
    assert objects.attributes_of(3) == {}


@pytest.mark.parametrize("container", [[1], (1,), {1}, deque([1]), {"key": 1}, OrderedDict(key=1)])
def test_the_contents_of_a_container(container):
    assert list(objects.contents_of(container)) == [1]


def test_only_an_object_whose_state_is_in_its_dict_is_copied():
    class Plain:
        pass

    plain = Plain()
    plain.items = []
    duplicate = objects.shallow_copy(plain)
    assert duplicate is not plain
    assert duplicate.items is plain.items
    assert objects.shallow_copy(plain.items) is plain.items


def test_a_long_container_is_sampled_and_entered_once():
    items = [SimpleNamespace() for _ in range(4 * objects.LONGEST)]
    walker = objects.Walker(objects.contents_of, deepest=3, most_visits=10_000)
    root, *samples = walker.walk(items)
    assert root == (items, 1)
    assert [weight for _, weight in samples] == [4] * objects.LONGEST
    assert walker.walk(items) == []


def test_weights_make_up_for_visits_that_ran_out():
    items = [SimpleNamespace() for _ in range(10)]
    _, *samples = objects.Walker(objects.contents_of, deepest=3, most_visits=6).walk(items)
    assert [weight for _, weight in samples] == [2] * 5
