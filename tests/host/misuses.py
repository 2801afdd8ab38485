"""Misuses of the C API that RCCL refuses, or on which it hangs or crashes.

Each function commits one, and returns the first result that is not a success.
"""

import os
from ctypes import c_int, c_void_p

from host.c_api import (
    UniqueId,
    allreduce,
    call,
    first_failure,
    group,
    init,
    init_with_ids,
    new_id,
    on_two_threads,
    pre_mul_sum,
    send_and_receive,
    settle,
    shrink,
    slot,
    split,
    transfer,
    world,
)
from nccl.bindings import Result

NO_SUCH_TYPE = 99
MISUSES = {}


def misuse(message):
    """`message` is part of the host backend's error. None marks a right use."""

    def add(function):
        MISUSES[function.__name__] = function, message
        return function

    return add


# Right uses, which show that not everything fails, and that a hang is not mere slowness.


@misuse(None)
def none_in_joining():
    ids = new_id(), new_id()
    return on_two_threads(lambda rank: init_with_ids(2, rank, *ids))


@misuse(None)
def none_in_splitting():
    comms = world(2)
    return on_two_threads(lambda rank: group(lambda: split(comms[rank])))


@misuse(None)
def none_in_polling():
    comms = world(2, blocking=False)
    return first_failure(
        send_and_receive(*comms), *map(settle, comms), send_and_receive(*comms), *map(settle, comms)
    )


# Ids


@misuse("used already")
def id_used_again():
    (comm,) = world(1, unique_id=(unique_id := new_id()))
    call("CommAbort", comm)
    return init(1, unique_id, 0)


@misuse("used already")
def id_used_again_by_new_processes():
    unique_id = new_id()
    if not os.fork():
        os._exit(init(1, unique_id, 0))
    assert os.wait()[1] == 0
    return init(1, unique_id, 0)


@misuse("new id")
def id_of_a_live_communicator():
    world(1, unique_id=(unique_id := new_id()))
    return init(1, unique_id, 0)


@misuse("has ended")
def id_whose_maker_has_ended():
    reader, writer = os.pipe()
    if not os.fork():
        os._exit(os.write(writer, bytes(new_id())))
    os.wait()
    return init(1, UniqueId.from_buffer_copy(os.read(reader, 128)), 0)


@misuse("damaged")
def id_that_was_never_made():
    return init(1, UniqueId(), 0)


@misuse("twice")
def id_twice_in_a_list():
    unique_id = new_id()
    return on_two_threads(lambda rank: init_with_ids(2, rank, unique_id, unique_id))


@misuse("different lists")
def lists_of_ids_that_differ():
    first, *others = new_id(), new_id(), new_id()
    return on_two_threads(lambda rank: init_with_ids(2, rank, first, others[rank]))


@misuse("2 unique ids")
def more_ids_than_ranks():
    return init_with_ids(1, 0, new_id(), new_id())


@misuse("claim rank 0")
def one_rank_twice():
    unique_id = new_id()
    return on_two_threads(lambda _: init(2, unique_id, 0))


@misuse("nranks=3")
def sizes_that_differ():
    unique_id = new_id()
    return on_two_threads(lambda rank: init(2 + rank, unique_id, rank))


@misuse("device 0 twice")
def one_device_twice():
    return call("CommInitAll", (c_void_p * 2)(), 2, (c_int * 2)(0, 0))


@misuse("not a device")
def negative_device():
    return call("CommInitAll", (c_void_p * 2)(), 2, (c_int * 2)(0, -1))


# Handles


@misuse("was destroyed")
def destroy_twice():
    (comm,) = world(1)
    return first_failure(call("CommDestroy", comm), call("CommDestroy", comm))


@misuse("was destroyed")
def call_after_destroy():
    (comm,) = world(1)
    return first_failure(call("CommDestroy", comm), allreduce(comm))


@misuse("finalized already")
def finalize_twice():
    (comm,) = world(1)
    return first_failure(call("CommFinalize", comm), call("CommFinalize", comm))


@misuse("not a reduction")
def reduction_after_its_end():
    (comm,) = world(1)
    return first_failure(call("RedOpDestroy", op := pre_mul_sum(comm), comm), allreduce(comm, op))


@misuse("not a reduction")
def reduction_of_another_communicator():
    return allreduce(*world(1), pre_mul_sum(*world(1)))


@misuse("excludes itself")
def shrink_by_an_excluded_rank():
    return shrink(world(2)[0], 0)


# Groups


@misuse("No group")
def end_without_start():
    return call("GroupEnd")


@misuse("not ready")
def call_in_the_creating_group():
    comm = slot()
    return group(lambda: init(1, new_id(), 0, comm=comm), lambda: allreduce(comm))


@misuse("twice")
def two_splits_in_a_group():
    comms = world(2)
    return on_two_threads(lambda rank: group(*[lambda: split(comms[rank])] * 2))


@misuse("non-blocking")
def inits_of_both_modes_in_a_group():
    return group(lambda: init(1, new_id(), 0), lambda: init(1, new_id(), 0, blocking=False))


@misuse("non-blocking")
def splits_of_both_modes_in_a_group():
    first, second = *world(1), *world(1, blocking=False)
    return group(lambda: split(first), lambda: split(second))


@misuse("non-blocking")
def finalizes_of_both_modes_in_a_group():
    first, second = *world(1), *world(1, blocking=False)
    return group(lambda: call("CommFinalize", first), lambda: call("CommFinalize", second))


@misuse("finalize and destroy")
def finalize_and_destroy_in_a_group():
    (comm,) = world(1)
    return group(lambda: call("CommFinalize", comm), lambda: call("CommDestroy", comm))


@misuse("destroyed on rank 0 before")
def destroy_in_the_group_of_its_calls():
    comms = world(2)
    return group(
        lambda: first_failure(*map(allreduce, comms)),
        lambda: first_failure(*(call("CommDestroy", comm) for comm in comms)),
    )


@misuse("Nothing matches")
def send_to_self_alone():
    return transfer("Send", *world(1), 0)


# The order of calls on a non-blocking communicator


@misuse("not ready")
def second_send_without_polling():
    comms = world(2, blocking=False)
    return first_failure(send_and_receive(*comms), send_and_receive(*comms))


@misuse("refused call")
def call_after_a_refused_one():
    (comm,) = world(1, blocking=False)
    assert allreduce(comm, dtype=NO_SUCH_TYPE) == Result.InvalidArgument
    return allreduce(comm)


@misuse("Abort it")
def destroy_after_a_refused_call():
    (comm,) = world(1, blocking=False)
    assert allreduce(comm, dtype=NO_SUCH_TYPE) == Result.InvalidArgument
    return call("CommDestroy", comm)


@misuse("not ready")
def destroy_without_polling():
    comms = world(2, blocking=False)
    return first_failure(send_and_receive(*comms), call("CommDestroy", comms[0]))
