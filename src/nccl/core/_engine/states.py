"""The states of a communicator, what each operation does in each, and how one leads to another."""

from __future__ import annotations

from enum import IntEnum


class State(IntEnum):
    CREATE_PENDING = 0  # it will be made when its group ends
    CREATING = 1  # the library is making it, or it is a handle that we have yet to ask about
    READY = 2
    IN_PROGRESS = 3  # a call has returned before the library was done with it
    FAILED = 4  # a call has failed; the library knows whether that is for good
    STALLED = 5  # a call has run out of time, and nothing has been aborted
    SUSPENDED = 6
    FINALIZED = 7
    DESTROY_PENDING = 8  # it will be destroyed when its group ends
    # From here on only the teardown thread uses the communicator.
    DESTROYING = 9
    ABORTING = 10
    CLOSED = 11


# wait: until the library has nothing in progress, and then go.
# ask: wait, and raise the library's failure if it has one.
# report: raise the pending error, which made the communicator stall.
# "call" is also any operation that is not named: split, grow, suspend, making a resource.
_TABLE = """
                call     identify inspect  wait     shrink   resume   finalize destroy
CREATE_PENDING  refuse   refuse   refuse   refuse   refuse   refuse   refuse   go
CREATING        ask      ask      ask      go       ask      ask      ask      go
READY           go       go       go       go       go       go       go       go
IN_PROGRESS     ask      go       wait     go       wait     wait     ask      go
FAILED          ask      go       wait     go       wait     wait     ask      go
STALLED         report   go       go       report   go       report   report   go
SUSPENDED       refuse   go       wait     go       wait     wait     refuse   go
FINALIZED       refuse   go       wait     go       refuse   refuse   skip     go
DESTROY_PENDING refuse   go       wait     go       refuse   refuse   refuse   skip
DESTROYING      refuse   refuse   refuse   refuse   refuse   refuse   skip     skip
ABORTING        refuse   refuse   refuse   refuse   refuse   refuse   skip     skip
CLOSED          refuse   refuse   refuse   refuse   refuse   refuse   skip     skip
"""
_OPERATIONS, *_ROWS = (line.split() for line in _TABLE.strip().splitlines())
ACTIONS: dict[State, dict[str, str]] = {
    State[name]: dict(zip(_OPERATIONS, row, strict=True)) for name, *row in _ROWS
}

#: What follows "this communicator" in a refusal. One that is closed says why itself.
REFUSALS = {
    State.CREATE_PENDING: "is made when its group ends: use it after that",
    State.SUSPENDED: "is suspended: call resume() first",
    State.FINALIZED: "has been finalized, and can only be destroyed",
    State.DESTROY_PENDING: "has been destroyed",
}
#: The commonest reasons that a closed one gives.
DIFFERED = "was aborted when its ranks made different calls"
TIMED_OUT = "was aborted when a wait timed out"
INTERRUPTED = "was aborted when its wait was interrupted"

_OPEN = [state for state in State if state < State.DESTROYING]
_IN_USE = [State.READY, State.IN_PROGRESS, State.FAILED]
#: The states from which each state can be reached. A request from any other changes nothing.
SOURCES = {
    State.CREATE_PENDING: [],
    State.CREATING: [State.CREATE_PENDING],
    State.READY: [State.CREATING, State.IN_PROGRESS, State.FAILED],
    State.IN_PROGRESS: [State.READY, State.STALLED, State.SUSPENDED, State.FINALIZED],
    State.FAILED: [State.CREATING, State.READY, State.IN_PROGRESS],
    State.STALLED: _IN_USE,
    State.SUSPENDED: _IN_USE,
    State.FINALIZED: _IN_USE,
    State.DESTROY_PENDING: _OPEN,
    State.DESTROYING: _OPEN,
    State.ABORTING: [*_OPEN, State.DESTROYING],
    State.CLOSED: list(State),
}
