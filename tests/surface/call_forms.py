"""Tries the call forms of every nccl4py release, and prints what each gives, as JSON.

The argument, if any, is a folder with one of NVIDIA's releases, to be used in place of ours.
"""

import ctypes
import functools
import importlib
import json
import operator
import sys
import types
from contextlib import suppress

import numpy as np

if sys.argv[1:]:
    # Only their bindings are wanted, and the rest would need a GPU.
    sys.modules["nccl"] = types.ModuleType("nccl")
    sys.modules["nccl"].__path__ = [f"{sys.argv[1]}/nccl"]
b = importlib.import_module("nccl.bindings.nccl")

FORMS = {}
MEMORY = np.zeros(4096, np.uint8)
COUNTING = bytes(range(128))


def form(function, *arguments):
    FORMS[" ".join([function.__name__, *map(str, arguments)])] = lambda: function(*arguments)
    return function


def for_each(*values):
    return lambda function: [form(function, value) for value in values]


def either(*attempts):
    """The result of the first of these that the release has."""
    for attempt in attempts[:-1]:
        with suppress(TypeError):
            return attempt()
    return attempts[-1]()


def filled_id():
    b.get_unique_id((made := b.UniqueId()).ptr)
    return made


def new_id():
    return either(filled_id, b.get_unique_id)


def new_comms(count):
    stored = (ctypes.c_ssize_t * count)()
    returned = either(
        lambda: b.comm_init_all(count, list(range(count))),
        lambda: b.comm_init_all(ctypes.addressof(stored), count, list(range(count))),
    )
    return list(stored if returned is None else returned)


def makers():
    """By function: its arguments by name, and the name and place of the address to store at."""
    made = new_id()
    return {
        "comm_init_rank": ({"nranks": 1, "comm_id": made.ptr, "rank": 0}, "comm", 0),
        "comm_init_rank_config": (
            {"nranks": 1, "comm_id": made.ptr, "rank": 0, "config": 0},
            *("comm", 0),
        ),
        "comm_init_rank_scalable": (
            {"nranks": 1, "myrank": 0, "n_id": 1, "comm_ids": made.ptr, "config": 0},
            *("newcomm", 0),
        ),
        "comm_split": ({"comm": new_comms(1)[0], "color": 0, "key": 0, "config": 0}, "newcomm", 3),
        "comm_shrink": (
            {"comm": new_comms(2)[0], "exclude_ranks_list": [1], "exclude_ranks_count": 1}
            | {"config": 0, "shrink_flags": 0},
            *("newcomm", 3),
        ),
        "comm_window_register": (
            {"comm": new_comms(1)[0], "buff": MEMORY.ctypes.data, "size": 4096, "win_flags": 0},
            *("win", 3),
        ),
    }, made


def handle(name, stored, by_name):
    table, _alive = makers()
    arguments, out_name, place = table[name]
    pairs, box = list(arguments.items()), b.PointerBox() if stored else None
    if stored:
        pairs.insert(place, (out_name, box.address))
    function = getattr(b, name)
    result = function(**dict(pairs)) if by_name else function(*dict(pairs).values())
    return (result, bool(box.ptr)) if stored else bool(int(result))


for _name in makers()[0]:
    for _style in [(False, False), (False, True), (True, False), (True, True)]:
        form(handle, _name, *_style)


@form
def status_of_a_non_blocking_init():
    box, config, made = b.PointerBox(), b.Config(), new_id()
    for field in b.config_dtype.names:
        if b.config_dtype[field] == np.int32:
            setattr(config, field, -(2**31))
    config.size_, config.magic, config.version = b.config_dtype.itemsize, 0xCAFEBEEF, 22800
    config.blocking = 0
    return b.comm_init_rank_config(box.address, 1, made, 0, config.ptr)


@form
def init_all_into_an_array():
    stored = np.zeros(2, np.intp)
    returned = b.comm_init_all(stored.ctypes.data, 2, [0, 1])
    return returned, [b.comm_user_rank(int(each)) for each in stored]


@form
def pointer_box():
    box = b.PointerBox(ptr=5)
    seen = ctypes.c_void_p.from_address(box.address).value
    box.ptr = 7
    return seen, int(box), operator.index(box), bool(box), bool(b.PointerBox()), repr(box)


@form
def collectives_in_a_group():
    comms, values = new_comms(2), np.array([[1, 2], [10, 20]], np.float32)
    returned = [b.group_start()]
    for comm, row in zip(comms, values, strict=True):
        returned.append(b.all_reduce(row.ctypes.data, row.ctypes.data, 2, 7, 0, comm, 0))
    returned += [b.group_end(), b.comm_get_async_error(comms[0]), b.comm_count(comms[0])]
    return returned, values.tolist(), [b.comm_abort(comm) for comm in comms]


@form
def failure():
    try:
        b.send(MEMORY.ctypes.data, 1, 7, 5, new_comms(1)[0], 0)
    except b.NCCLError as error:
        return error.status, str(error).splitlines()[0]


@for_each("record array", "record", "uint8", "bytes", "id")
def item_assignment(kind):
    made, records = b.UniqueId(), np.frombuffer(COUNTING, b.unique_id_dtype)
    made[0] = {
        "record array": lambda: records,
        "record": lambda: records[0],
        "uint8": lambda: np.frombuffer(COUNTING, np.uint8),
        "bytes": lambda: COUNTING,
        "id": lambda: b.UniqueId.from_buffer(bytearray(COUNTING)),
    }[kind]()
    return bytes(made) == COUNTING


@form
def field_assignment_by_key():
    config = b.Config()
    config["blocking"] = 1
    return config.blocking


@for_each("bytearray", "array")
def from_buffer_shares(kind):
    memory = bytearray(128) if kind == "bytearray" else np.zeros(128, np.uint8)
    made = b.UniqueId.from_buffer(memory)
    memory[0] = 5
    return bytes(made)[0]


@form
def from_data_shares():
    records = np.zeros(1, b.config_dtype)
    b.Config.from_data(records).blocking = 3
    return records["blocking"].tolist()


@form
def from_ptr_without_an_owner_shares():
    config = b.Config()
    b.Config.from_ptr(config.ptr).blocking = 3
    return config.blocking == 3


@form
def library_path_is_a_string():
    return isinstance(b.get_library_path(), str)


def refusal(action):
    @functools.wraps(action)
    def refused():
        try:
            action()
        except (ValueError, AttributeError) as error:
            if "from_buffer" in str(error):  # the release lacks it
                raise
            return type(error).__name__

    return form(refused)


@refusal
def field_over_bytes():
    b.Config.from_buffer(bytes(b.config_dtype.itemsize)).blocking = 1


@refusal
def item_over_bytes():
    b.UniqueId.from_buffer(bytes(bytearray(128)))[0] = np.zeros(1, b.unique_id_dtype)


@refusal
def short_buffer():
    b.UniqueId.from_buffer(bytearray(5))


@refusal
def misspelt_field():
    b.Config().blokcing = 1


results = {"file": b.__file__}
for label, attempt in FORMS.items():
    with suppress(TypeError, AttributeError, ValueError, OverflowError):  # the release lacks it
        results[label] = attempt()
print(json.dumps(results))
