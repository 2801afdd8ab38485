# Issuing calls together, with all that they need before and after.

from cpython.mem cimport PyMem_Realloc
from libc.math cimport INFINITY

cdef enum:
    MOST_OPERANDS = 4  # of one call: its two buffers, a bias and a scalar

cdef Py_ssize_t longest_group = 0


@cython.final
cdef class Batch(native.DeferredCalls):
    """A group's calls, or one call that needs more than the library's function."""

    cdef Call* calls
    cdef Py_ssize_t length, capacity, issued
    cdef Operand* operands
    cdef Py_ssize_t operand_count, operand_room
    cdef list copies  # (place in the batch, HostCopies) of the calls on pageable memory
    cdef list needed  # every object that the calls point into
    cdef dict handles  # for each that is held, the sequence number of its first call here
    cdef list claimed  # the handles that no other thread may use meanwhile
    cdef dict work  # by handle, its `Work` on each stream; None if no event is needed
    cdef list unfinished  # (handle, function) of each TwoPartCall's second part
    cdef bint grouped, issuing, parked, in_progress, biased
    cdef bint simulated
    cdef double outer_timeout
    cdef object ranges  # whose range is open
    cdef object error
    cdef object late_error  # found after the library had been given some of the group
    cdef Py_ssize_t culprit  # the call that the error is about, or NONE

    # Only for a group.
    cdef object owner  # a list of the asyncio task that opened it, if one did
    cdef GroupStart start
    cdef list blocking_calls  # each an AfterGroup
    cdef list releases  # of resources that were closed meanwhile, which the calls may use

    def __cinit__(self):
        self.needed, self.handles, self.claimed = [], {}, []
        self.culprit = NONE
        self.outer_timeout = -1

    def __dealloc__(self):
        PyMem_Free(self.calls)
        PyMem_Free(self.operands)

    cdef int add(
        self, HandleBase handle, Call* call, sent, received, stream, other, copies
    ) except -1:
        if self.issuing:
            raise messages.group_is_ending()
        if self.length == self.capacity:
            self.calls = <Call*>grown(self.calls, &self.capacity, self.room(), sizeof(Call))
        if self.operand_count + MOST_OPERANDS > self.operand_room:
            self.operands = <Operand*>grown(
                self.operands, &self.operand_room, self.room() + MOST_OPERANDS, sizeof(Operand)
            )
        self.add_operand(call.source, False)
        self.add_operand(call.target, True)
        self.add_operand(call.constant, False)
        if copies is not None:
            self.copies = self.copies or []
            self.copies.append((self.length, copies))
        if call.stream_owner != NULL:
            self.needed.append(<object>call.stream_owner)
        if self.length == 0 or self.calls[self.length - 1].handle != <PyObject*>handle:
            self.needed.append(handle)
        self.needed.append(sent)
        if received is not sent:
            self.needed.append(received)
        if stream is not None:
            self.needed.append(stream)
        if other is not None:
            self.needed.append(other)
        if call.scalar != NULL:
            self.needed.append(<object>call.scalar)
            self.add_operand(&(<Described>call.scalar).view, False)
        if call.function != NULL and isinstance(<object>call.function, TwoPartCall):
            self.unfinished = self.unfinished or []
            self.unfinished.append((handle, (<object>call.function).after_launch))
        self.biased |= call.record.operation == WITH_BIAS
        self.calls[self.length] = call[0]
        self.calls[self.length].handle = <PyObject*>handle
        self.length += 1
        return 0

    cdef inline Py_ssize_t room(self) noexcept:
        """How many more calls to expect. Programs make the same large group in each step."""
        return max(2, longest_group if self.length > 8 else 0)

    cdef inline void add_operand(self, View* view, bint written) noexcept:
        cdef Operand* operand = self.operands + self.operand_count
        if view != NULL and view.count:
            operand.view, operand.call, operand.written = view[0], self.length, written
            self.operand_count += 1

    cdef int truncate(self, Py_ssize_t length) except -1:
        """Drop the calls after the first `length`, unless the library has them already."""
        self.length = min(self.length, max(length, self.issued))
        self.operand_count = self.first_operand(self.length)
        while self.copies and self.copies[-1][0] >= self.length:
            self.copies.pop()
        return 0

    cdef Py_ssize_t first_operand(self, Py_ssize_t call) noexcept:
        cdef Py_ssize_t index = self.operand_count if call else 0
        while index and self.operands[index - 1].call >= call:
            index -= 1
        return index

    cdef int run(self) except -1:
        """Issue a batch that is not the thread's group."""
        cdef int status = c.ncclSuccess
        if self.grouped:
            native.check(c.ncclGroupStart(), "ncclGroupStart")
        self.issue(True, False)
        try:
            if self.grouped:
                with nogil:
                    status = c.ncclGroupEnd()
        except BaseException as interruption:
            self.error = interruption
        return self.conclude(status)

    cdef int take_over(self, int status) except -1:
        """Deal with one handle's calls, which the library has seen and not simply done."""
        handle = <HandleBase>self.calls[0].handle
        attached_add(&handle.holds, 1)
        self.handles[handle] = self.calls[0].record.sequence
        if self.grouped:
            return self.conclude(status)
        try:
            self.answered(0, status)
        except BaseException as error:
            self.error = error
        return self.conclude(c.ncclSuccess)

    cdef int issue(self, bint ending, bint simulated) except -1:
        """Pass on the calls so far. A failure waits for the conclusion, so that a group ends."""
        cdef Py_ssize_t first = self.issued
        self.issued, self.simulated = self.length, simulated
        self.park(False)
        self.issuing = True
        try:
            if self.error is None:
                if self.biased and self.length > 1:
                    self.check_biases()
                if self.blocking_calls is not None:
                    self.check_group(first, ending)
                self.hold_handles(first)
                self.tell_frameworks(first)
                self.prepare(first, ending)
                self.perform_from(first)
        except BaseException as error:
            self.error = error
        self.issuing = False
        return self.park(not ending)

    cdef int check_group(self, Py_ssize_t first, bint ending) except -1:
        """Look for what the program may have done since it made each call."""
        cdef Py_ssize_t index
        cdef Operand* operand
        for index in range(self.first_operand(first), self.operand_count):
            operand = self.operands + index
            if operand.view.framework == TORCH and has_moved(&operand.view):
                call = describe(&self.calls[operand.call].record, "")
                raise messages.moved_in_group(operand.call + 1, call)
        if ending and self.length > 1 and not self.simulated:
            try:
                refuse_races(self.calls, self.operands, self.operand_count)
            except NcclInvalid as race:
                if not first:
                    raise
                self.late_error = race  # the calls that are launched anyway may wait for the rest
        return 0

    cdef int tell_frameworks(self, Py_ssize_t first) except -1:
        cdef Py_ssize_t index
        cdef Operand* operand
        cdef Operand* told[2]  # the last tensor that is read, and the last that is written
        cdef Call* call
        if self.simulated:
            return 0
        told[0] = told[1] = NULL
        for index in range(self.first_operand(first), self.operand_count):
            operand = self.operands + index
            call = self.calls + operand.call
            if operand.view.framework != TORCH:
                before_launch(<HandleBase>call.handle, call, &operand.view, operand.written)
                continue
            if not told_already(self.calls, operand, told[operand.written]):
                before_launch(<HandleBase>call.handle, call, &operand.view, operand.written)
                told[operand.written] = operand
            elif operand.written:
                note_write(operand.view.owner)
            if call.record.flags & KEEPS_BUFFERS:
                self.needed.append((<object>operand.view.owner).untyped_storage())
        for place, copies in reversed(self.copies or ()):
            if place < first:
                break
            copies.upload()
        return 0

    cdef int park(self, bint parked) except -1:
        """Say whether the handles are held while the program goes on with its group."""
        if parked != self.parked:
            self.parked = parked
            for handle, sequence in self.handles.items():
                if sequence is not None:
                    atomic_add(&(<HandleBase>handle).group_holds, 1 if parked else -1)
        return 0

    cdef int check_biases(self) except -1:
        cdef Py_ssize_t index
        cdef HandleBase handle
        allreduces = {}
        for index in range(self.length):
            if self.calls[index].record.operation.bit & (ALL_REDUCE.bit | WITH_BIAS.bit):
                handle = <HandleBase>self.calls[index].handle
                allreduces.setdefault(handle, []).append(request_for(handle, &self.calls[index]))
        for handle, requests in allreduces.items():
            if handle.workarounds is not None:
                handle.workarounds.check_group(requests)
        return 0

    cdef int hold_handles(self, Py_ssize_t first) except -1:
        cdef PyObject* previous = NULL
        cdef Py_ssize_t index
        for index in range(first, self.length):
            if self.calls[index].handle != previous:
                previous = self.calls[index].handle
                self.handles.setdefault(<object>previous, None)
        for handle, sequence in self.handles.items():
            if sequence is None:
                if not has_trait(self.calls, BLOCKING):
                    (<HandleBase>handle).claim()
                    self.claimed.append(handle)
                (<HandleBase>handle).hold()
                self.handles[handle] = (<HandleBase>handle).own.begun + 1
        return 0

    cdef int prepare(self, Py_ssize_t first, bint ending) except -1:
        cdef Py_ssize_t index
        cdef Call* call
        cdef Call* previous = NULL
        cdef Work work = None
        cdef HandleBase handle
        cdef int flags = 0
        cdef bint settled = True
        opened = []
        for index in range(first, self.length):
            call = &self.calls[index]
            if call.record.operation != INIT:
                (<HandleBase>call.handle).admit(call, self.simulated)
            if index == first or not goes_with(call, call - 1):
                settled = has_trait(call, BLOCKING) or is_settled(<HandleBase>call.handle, call)
            call.record.flags |= 0 if settled else NEW_STREAM
            flags |= call.record.flags
            if call.record.flags & ON_THE_GPU and (<HandleBase>call.handle).device >= 0:
                if previous == NULL or not goes_with(call, previous):
                    work = Work.__new__(Work)
                    work.stream, work.joined = call.stream, call.joined
                    if call.stream_owner != NULL:
                        work.stream_owner = <object>call.stream_owner
                    work.first = call.record.sequence
                    opened.append((<object>call.handle, work))
                work.flags |= call.record.flags
                work.last = call.record.sequence
                previous = call
        if flags & TIMED:
            self.set_timeout()
        if opened and has_runtime():
            self.work = self.work or {}
            for handle, work in opened:
                work.open(handle)
                (<list>self.work.setdefault(handle, [])).append(work)
            self.show_streams(first)
        if flags & OBSERVED:
            self.observe(first, ending)
        for index in range(self.length if self.simulated else first, self.length):
            call = &self.calls[index]
            if call.record.operation != INIT and not agrees(<HandleBase>call.handle, call):
                self.answered(index, c.ncclInvalidUsage)
        return 0

    cdef int show_streams(self, Py_ssize_t first) except -1:
        """Tell the workarounds that ask for it of each change of stream."""
        cdef Py_ssize_t index
        cdef HandleBase handle
        cdef Call* call
        for index in range(first, self.length):
            call = &self.calls[index]
            if (<HandleBase>call.handle).follows_streams and not has_trait(call, BLOCKING):
                handle = <HandleBase>call.handle
                if call.stream != handle.shown_stream:
                    previous = enter_device(handle.device)
                    try:
                        handle.workarounds.take_stream(handle, <size_t>call.stream)
                    finally:
                        leave_device(previous)
                    handle.shown_stream = call.stream
        return 0

    cdef int set_timeout(self) except -1:
        """Give the host backend's waits the handles' shortest timeout, and wake the watchdog."""
        cdef native.ThreadState* thread = native.thread_state()
        cdef HandleBase handle
        cdef double timeout = INFINITY
        for handle in self.handles:
            handle.watch()
            if handle.device < 0:
                timeout = min(timeout, handle.own_seconds or handle.timeout or INFINITY)
        if self.outer_timeout < 0:
            self.outer_timeout = thread.timeout
        thread.timeout = timeout
        return 0

    cdef int observe(self, Py_ssize_t first, bint ending) except -1:
        cdef Py_ssize_t index
        cdef HandleBase handle
        cdef Call* call
        compared, checker = [], None
        for index in range(first, self.length):
            call = &self.calls[index]
            handle = <HandleBase>call.handle
            if handle.checker is not None and has_trait(call, COMPARED):
                checker = handle.checker
                if not is_capturing(call.stream if handle.device >= 0 and has_runtime() else NULL):
                    compared.append(request_for(handle, call))
            if handle.ranges is not None and self.ranges is None and ending:
                handle.ranges.push(handle.name, describe(&call.record, ""), self.length)
                self.ranges = handle.ranges
        if compared:
            checker(compared, self.grouped, self.grouped and native.thread_state().used)
        return 0

    cdef int perform_from(self, Py_ssize_t index) except -1:
        cdef int status = c.ncclSuccess
        cdef Call* call
        while index < self.length:
            call = &self.calls[index]
            if call.function != NULL or call.record.flags & OBSERVED:
                self.culprit = index
                status = perform_observed(<HandleBase>call.handle, call)
                index += 1
            else:
                self.culprit = NONE
                with nogil:
                    while index < self.length:
                        call = &self.calls[index]
                        if call.function != NULL or call.record.flags & OBSERVED:
                            break
                        status = perform((<HandleBase>call.handle).comm, call)
                        index += 1
                        if status != c.ncclSuccess:
                            break
            self.answered(index - 1, status)
            status = c.ncclSuccess
        self.culprit = NONE
        return 0

    cdef inline int answered(self, Py_ssize_t index, int status) except -1:
        if status == c.ncclInProgress:
            self.in_progress = True
        elif status != c.ncclSuccess:
            self.culprit = index
            native.check(status, self.calls[index].record.operation.symbol)
        return 0

    cdef int finish(self, int status, interruption) except -1:
        """Conclude once the library's group has ended, then do what was put off."""
        global longest_group
        longest_group = max(longest_group, self.length)
        open_batches.pop(self, None)
        self.start = None  # it refers to the program's frame
        if interruption is not None:
            self.error = interruption
        try:
            self.conclude(status)
            if self.blocking_calls and (status == c.ncclSuccess or status == c.ncclInProgress):
                (<AfterGroup>self.blocking_calls[0]).run_together(self.blocking_calls)
                self.blocking_calls = None
        finally:
            try:
                self.cancel_blocking_calls(0)
            finally:
                for release in self.releases:
                    release()
        return 0

    cdef int conclude(self, int status) except -1:
        cdef HandleBase handle
        cdef bint blocking = self.length and has_trait(self.calls, BLOCKING)
        self.in_progress |= status == c.ncclInProgress
        try:
            if self.error is None and self.handles:
                native.check(status, "ncclGroupEnd")
                for handle in self.handles:
                    if not self.in_progress:
                        self.follow_up(handle)
                    elif not blocking:
                        handle.in_flight[self] = True
                        swap_if(&handle.current_state, READY, IN_PROGRESS)
        except BaseException as error:
            self.error = error
        if self.outer_timeout >= 0:
            native.thread_state().timeout = self.outer_timeout
        for handle, sequence in self.handles.items():
            if sequence is not None:
                handle.own.returned = handle.own.begun
                handle.release()
                if self.error is None and not blocking and handle.pending_error is not None:
                    self.error = handle.pending_error
        if self.ranges is not None:
            self.ranges.pop()
        try:
            if self.error is not None:
                raise self.failure()
            if self.copies and not self.simulated:
                host_copies.bring_back([copies for _, copies in self.copies])
        finally:
            while self.claimed:
                (<HandleBase>self.claimed.pop()).unclaim()
        if self.late_error is not None:
            raise self.late_error
        return 0

    cdef int follow_up(self, HandleBase handle) except -1:
        if self.unfinished is not None and not self.simulated:
            for owner, finish in self.unfinished:
                if owner is handle:
                    finish()
        if self.work is not None:
            for work in self.work.get(handle, ()):
                (<Work>work).close(handle, self.needed)
        return 0

    cdef object failure(self):
        """Tell each handle, and return the exception of the one that has most to say."""
        cdef Call* call = NULL if self.culprit == NONE else &self.calls[self.culprit]
        error, self.error, found = self.error, None, None
        for handle, sequence in self.handles.items():
            if sequence is not None:
                named = call != NULL and <PyObject*>handle == call.handle
                culprit = describe(&call.record, "failed") if named else None
                place = (self.culprit + 1, self.length) if self.grouped else None
                own = handle.failed(error, sequence, culprit, place, len(self.handles) > 1)
                if own is not None and (found is None or named):
                    found = own
        if isinstance(error, NcclInvalid) and self.length:
            (<object>self.calls[0 if call == NULL else self.culprit].handle).locate(error)
        return error if found is None else found

    cdef int cancel_blocking_calls(self, Py_ssize_t first) except -1:
        while self.blocking_calls and len(self.blocking_calls) > first:
            (<AfterGroup>self.blocking_calls.pop()).cancel()
        return 0


cdef inline bint goes_with(Call* call, Call* other) noexcept:
    cdef bint same_streams = call.stream == other.stream and call.joined == other.joined
    return call.handle == other.handle and same_streams


cdef void* grown(void* items, Py_ssize_t* capacity, Py_ssize_t least, size_t size) except NULL:
    if (items := PyMem_Realloc(items, (4 * capacity[0] + least) * size)) == NULL:
        raise MemoryError
    capacity[0] = 4 * capacity[0] + least
    return items


cdef Batch alone(HandleBase handle, Call* call, sent, received, stream, other, copies):
    cdef Batch batch = Batch.__new__(Batch)
    batch.add(handle, call, sent, received, stream, other, copies)
    return batch


cdef int perform_observed(HandleBase handle, Call* call) except? -42:
    cdef int status = c.ncclSuccess, previous = NONE
    cdef c.ncclResult_t progress = c.ncclSuccess
    if handle.needs_device and has_runtime():
        previous = enter_device(handle.device)
    try:
        if call.function != NULL:
            (<object>call.function)(<intptr_t>handle.comm, <size_t>call.stream)
        else:
            with nogil:
                status = perform(handle.comm, call)
    finally:
        leave_device(previous)
    # A function does not say whether it returned InProgress, and nor do some of RCCL's.
    if call.function != NULL or handle.succeeds_early & call.record.operation.bit:
        if status == c.ncclSuccess and not has_trait(call, BLOCKING):
            c.ncclCommGetAsyncError(handle.comm, &progress)
    return progress if progress == c.ncclInProgress else status
