# Work on the GPU around a call: ordering streams, and marking the call's end with an event.

import os

ctypedef struct Runtime:
    int (*get_device)(int*) noexcept nogil
    int (*set_device)(int) noexcept nogil
    int (*take_error)() noexcept nogil
    int (*create_event)(void**, unsigned int) noexcept nogil
    int (*destroy_event)(void*) noexcept nogil
    int (*record_event)(void*, void*) noexcept nogil
    int (*query_event)(void*) noexcept nogil
    int (*wait_for_event)(void*, void*, unsigned int) noexcept nogil
    int (*ask_capture)(void*, int*) noexcept nogil
    int (*swap_capture_mode)(int*) noexcept nogil

cdef enum:
    RELAXED_CAPTURE = 2
    FIRST_CAPTURE_ERROR = 900
    LAST_CAPTURE_ERROR = 908
    SWEEP_EVERY = 32

cdef Runtime gpu
cdef int NOT_READY, DISABLE_TIMING
cdef bint on_hip
cdef int generation = 0  # of forks


cdef bint has_runtime() except -1:
    global on_hip, NOT_READY, DISABLE_TIMING
    cdef size_t index
    if gpu.get_device == NULL and (runtime := _runtime.find()) is not None:
        on_hip = not runtime.nvidia
        NOT_READY, DISABLE_TIMING = _runtime.NOT_READY, _runtime.EVENT_DISABLE_TIMING
        names = (
            "GetDevice SetDevice GetLastError EventCreateWithFlags EventDestroy EventRecord "
            "EventQuery StreamWaitEvent StreamIsCapturing ThreadExchangeStreamCaptureMode"
        ).split()
        for index in reversed(range(len(names))):  # the first says that all are there
            (<size_t*>&gpu)[index] = runtime.address(names[index])
    return gpu.get_device != NULL


cdef inline int gpu_check(int status, str function) except -1:
    if status:
        _runtime.find().check(function, status)
    return 0


cdef int enter_device(int device) except -2:
    """Make a GPU current, and return the one to go back to, or NONE."""
    cdef int previous
    gpu_check(gpu.get_device(&previous), "GetDevice")
    if previous == device:
        return NONE
    gpu_check(gpu.set_device(device), "SetDevice")
    return previous


cdef inline void leave_device(int previous) noexcept:
    if previous != NONE:
        gpu.set_device(previous)


cdef inline void swap_capture_mode(int* mode) noexcept nogil:
    if gpu.swap_capture_mode != NULL:
        gpu.swap_capture_mode(mode)


cdef bint is_capturing(void* stream) except -1:
    cdef int capture = 0
    if stream != NULL and gpu.ask_capture != NULL:
        gpu_check(gpu.ask_capture(stream, &capture), "StreamIsCapturing")
    return capture != 0


@cython.final
cdef class Event:
    cdef void* handle
    cdef int generation

    def __dealloc__(self):
        if self.handle != NULL and self.generation == generation:
            gpu.destroy_event(self.handle)


cdef Event recorded_on(LinkBase link, void* stream):
    cdef Event event
    cdef int status
    try:
        event = link.spare_events.pop()
    except IndexError:
        event = Event.__new__(Event)
        event.generation = generation
        gpu_check(gpu.create_event(&event.handle, DISABLE_TIMING), "EventCreate")
    with nogil:  # a full queue makes it wait
        status = gpu.record_event(event.handle, stream)
    gpu_check(status, "EventRecord")
    return event


cdef int order(LinkBase link, void* earlier, void* later) except -1:
    cdef Event event = recorded_on(link, earlier)
    cdef int status
    with nogil:
        status = gpu.wait_for_event(later, event.handle, 0)
    link.spare_events.append(event)
    return gpu_check(status, "StreamWaitEvent")


@cython.final
@cython.freelist(16)
cdef class Mark:
    """A run of one link's calls on one stream."""

    cdef void* stream
    cdef void* joined
    cdef int flags
    cdef readonly uint64_t first, last
    cdef Event event
    cdef object needed

    cdef int open(self, LinkBase link) except -1:
        """Order the stream after what its calls must follow."""
        if is_capturing(self.stream):
            # A graph is ordered when it is launched, and its events can never be asked.
            self.flags = self.flags & KEEPS_BUFFERS | CAPTURED
            return 0
        if not self.flags & (JOINS_NULL | FOLLOWS_NULL):
            return 0
        previous = enter_device(link.device)
        try:
            order(link, NULL, self.stream)
            if self.joined != NULL:
                order(link, self.joined, self.stream)
        finally:
            leave_device(previous)
        link.used_null = False
        return 0

    cdef int close(self, LinkBase link, needed) except -1:
        """Once the calls are on the stream, have others wait for them, and mark their end."""
        if self.flags & CAPTURED:
            link.flag(self.first, self.last, CAPTURED)
            if self.flags & KEEPS_BUFFERS:
                link.captured.append(needed)
            return 0
        if link.captured:
            link.captured.clear()
        previous = enter_device(link.device)
        try:
            if self.flags & JOINS_NULL:
                order(link, self.stream, NULL)
                if self.joined != NULL:
                    order(link, self.stream, self.joined)
            if not self.flags & (TIMED | KEEPS_BUFFERS):
                return 0
            self.event = recorded_on(link, self.stream)
        finally:
            leave_device(previous)
        self.needed = needed if self.flags & KEEPS_BUFFERS else None
        link.marks.append(self)
        if len(link.marks) % SWEEP_EVERY == 0:
            sweep(link)
        return link.watch()

    cdef bint has_passed(self, LinkBase link) noexcept:
        cdef int status = FIRST_CAPTURE_ERROR, capture = 0, mode = RELAXED_CAPTURE
        with nogil:
            # In any other mode, asking would spoil a graph that some thread is capturing. Up to
            # ROCm 7.2 it does in this one too, if the event's own stream is in the capture.
            swap_capture_mode(&mode)
            if on_hip and self.stream != NULL and gpu.ask_capture != NULL:
                gpu.ask_capture(self.stream, &capture)  # HIP knows a destroyed stream
            if not capture:
                status = gpu.query_event(self.event.handle)
            swap_capture_mode(&mode)
            if status:
                gpu.take_error()
        link.hidden = FIRST_CAPTURE_ERROR <= status <= LAST_CAPTURE_ERROR
        # Nothing more will run on a stream that has failed.
        return status != NOT_READY and not link.hidden


cdef list sweep(LinkBase link):
    cdef Mark mark, newest
    cdef list released = []
    if not link.marks or not swap_if(&link.sweeping, 0, 1):
        return released
    try:
        newest = link.marks[-1]
        all_passed = newest.has_passed(link)
        while link.marks:
            mark = link.marks[0]
            if not (all_passed and mark.stream == newest.stream or mark.has_passed(link)):
                break
            link.marks.popleft()
            link.finished = max(link.finished, mark.last)
            link.spare_events.append(mark.event)
            if mark.needed is not None:
                released.append(mark.needed)
            if mark is newest:
                break
    except IndexError:  # the link has been freed meanwhile
        pass
    finally:
        swap_if(&link.sweeping, 1, 0)
    return released


def let_go(list objects not None):
    """Drop objects whose finalizers may free GPU memory, without spoiling any thread's capture."""
    cdef int mode = RELAXED_CAPTURE
    swap_capture_mode(&mode)
    objects.clear()
    swap_capture_mode(&mode)


def _note_fork():
    global generation
    generation += 1


os.register_at_fork(after_in_child=_note_fork)
