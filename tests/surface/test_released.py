"""What the last release offered is still there. support/offered.py says how to renew the record."""

import pickle
from pathlib import Path

import pytest

from support import offered, surface

RECORD = surface.read_record(Path(__file__).with_name("released.txt"))


@pytest.fixture(scope="module")
def present():
    return dict(offered.facts())


def broken(present):
    def ours(name):
        return present[name] if name in present else surface.look_up(name)

    return surface.differences(RECORD, ours)


@pytest.mark.thread_unsafe(reason="it captures the output of --help")
def test_every_name_parameter_flag_and_variable_is_kept(present):
    assert broken(present) == {}


def test_each_class_is_where_a_released_pickle_looks_for_it():
    for line in Path(__file__).with_name("pickled.txt").read_text().splitlines():
        module, *names = line.split()
        for name in names:
            assert isinstance(pickle.loads(f"c{module}\n{name}\n.".encode()), type)


@pytest.mark.thread_unsafe(reason="it captures the output of --help")
@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("nccl.core.Communicator.allreduce", "(send, recv, op, stream=None, *, config=None)"),
        ("nccl.core.SUM", "= 1"),
        ("nccl.bindings.all_reduce", None),
        ("cynccl.ncclAllReduce", "void()"),
        ("command:bench:--minbytes", None),
        ("variable:NCCL4PY_TIMEOUT", None),
    ],
)
def test_a_break_is_noticed(present, name, changed):
    assert name in broken(present | {name: changed})
