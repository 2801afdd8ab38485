# The page: memory that a communicator's ranks on one machine share. `nccl._pages` hands it round.
#
# Each rank has a seat there, with its counters and its history, which it alone writes. After the
# seats come the rings in which compare.pxi leaves a digest of each call.

from libc.errno cimport errno
from libc.string cimport memcpy
from posix.mman cimport (
    MAP_ANONYMOUS,
    MAP_FAILED,
    MAP_FIXED,
    MAP_NORESERVE,
    MAP_PRIVATE,
    MAP_SHARED,
    PROT_READ,
    PROT_WRITE,
    mmap,
    munmap,
)

import os
import time

cdef extern from *:
    """
    #define swap_if(place, old, new) __sync_bool_compare_and_swap(place, old, new)
    #define load_word(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
    #define store_word(place, value) __atomic_store_n(place, value, __ATOMIC_RELEASE)
    """
    bint swap_if(int* place, int old, int new) noexcept nogil
    bint swap_word_if "swap_if"(uint64_t* place, uint64_t old, uint64_t new) noexcept nogil
    uint64_t load_word(uint64_t* place) noexcept nogil
    void store_word(uint64_t* place, uint64_t value) noexcept nogil

cdef enum:
    HISTORY = 1024  # about as many launches as a GPU's queue takes
    MOST_SEATS = 64
    COLLECTIVE_SLOTS = 32768
    PAIR_SLOTS = 1024
    DTYPE_BYTES = 22
    ABOUT_BYTES = 1024
    DIFFERENCE_BYTES = 4000
    HEAD_BYTES = 4096
    NOT_A_STEP = 255
    # Whether a difference has been found.
    AGREEING = 0
    POSTING = 1
    POSTED = 2


ctypedef struct Entry:
    Record record  # its pointers mean nothing to another process, which reads the last three
    uint64_t turn  # its number among the collectives, or its peer's transfers, that were compared
    uint64_t layout
    char dtype[DTYPE_BYTES]
    uint8_t kind, method


ctypedef struct SharedSeat:
    # Calls are numbered from 1, and each of these is the last to have got so far.
    uint64_t begun, returned
    uint64_t launched, finished  # was put on a stream; was seen to end there
    uint64_t collectives, turns  # how many have begun, and how many of those were compared
    uint64_t transfers[MOST_SEATS][2]  # by the peer's seat: how many sends, and receives
    uint64_t quiet_after  # a value of `begun`, and since when that has been so
    double quiet_since
    int fate
    bint on_gpu, uncounted, replaying
    bint retracted  # its last digests are of calls that the library never ran
    char about[ABOUT_BYTES]
    Entry history[HISTORY]


ctypedef struct SharedHead:
    uint64_t version
    uint64_t announced  # the last stall that a rank has explained
    int differs
    int seats, taken
    int sealed
    char difference[DIFFERENCE_BYTES]


cdef size_t SEAT_BYTES = (sizeof(SharedSeat) + 4095) // 4096 * 4096
cdef uint64_t PAGE_VERSION = digest_of(f"{_version.__version__} {SEAT_BYTES} {list(operations)}")


cdef uint64_t digest_of(str text):
    return int(_pages.key_for(text)[:16], 16)


cdef str text_in(char* field, size_t size):
    return (<bytes>field[:size]).partition(b"\0")[0].decode("utf-8", "replace")


cdef int put_text(char* field, size_t size, str text) except -1:
    cdef bytes encoded = text.encode("utf-8", "replace")[:size - 1] + b"\0"
    memcpy(field, <char*>encoded, len(encoded))
    return 0


def page_size(int seats):
    """The bytes of a page for so many ranks. Each pair has a ring for sends and one for counts."""
    seats = min(seats, MOST_SEATS)
    return HEAD_BYTES + seats * SEAT_BYTES + 8 * (COLLECTIVE_SLOTS + 2 * seats * seats * PAIR_SLOTS)


@cython.final
cdef class Page:
    """A page, mapped. With the descriptor -1, it is this process's own.

    `seats` starts a new one. Without that, ValueError is raised unless this release started it.
    """

    cdef SharedHead* head
    cdef size_t size
    cdef uint64_t* rings

    def __cinit__(self, int descriptor, int seats=0, bint writable=True):
        cdef int sharing = MAP_SHARED if descriptor >= 0 else MAP_PRIVATE | MAP_ANONYMOUS
        self.size = page_size(seats) if seats else os.fstat(descriptor).st_size
        cdef void* start = mmap(
            NULL, self.size, PROT_READ | PROT_WRITE * writable, sharing | MAP_NORESERVE,
            descriptor, 0,
        )
        if start == MAP_FAILED:
            raise OSError(errno, os.strerror(errno))
        self.head = <SharedHead*>start
        if seats:
            self.head.version, self.head.seats = PAGE_VERSION, min(seats, MOST_SEATS)
        if self.head.version != PAGE_VERSION or self.size != page_size(self.head.seats):
            raise ValueError("the page is of another release")
        self.rings = <uint64_t*>self.seat_at(self.head.seats)

    def __dealloc__(self):
        if self.head != NULL:
            munmap(self.head, self.size)

    cdef inline SharedSeat* seat_at(self, int number) noexcept:
        return <SharedSeat*>(<char*>self.head + HEAD_BYTES + number * SEAT_BYTES)

    cdef Seat seat(self, int number):
        cdef Seat seat = Seat.__new__(Seat)
        seat.page, seat.number, seat.shared = self, number, self.seat_at(number)
        return seat

    def take_seat(self):
        """The next free seat, or None."""
        cdef int number = atomic_add(&self.head.taken, 1) - 1
        return self.seat(number) if number < self.head.seats else None

    def note_time(self):
        """See which ranks have made a call since the last time. Any rank may do so for all."""
        cdef double now = time.monotonic()
        cdef SharedSeat* seat
        cdef int number
        for number in range(min(self.head.taken, self.head.seats)):
            seat = self.seat_at(number)
            if seat.quiet_after != seat.begun or not seat.quiet_since:
                seat.quiet_since = now
                store_word(&seat.quiet_after, seat.begun)

    @property
    def seats(self):
        return [self.seat(n) for n in range(min(atomic_read(&self.head.taken), self.head.seats))]

    @property
    def sealed(self):
        return atomic_read(&self.head.sealed) != 0

    def seal(self):
        """The communicator has been made, so whoever asks for its key now is making another."""
        self.head.sealed = True

    @property
    def difference(self):
        """How the ranks' calls have been found to differ, or None."""
        if atomic_read(&self.head.differs) == POSTING:
            wait_until(lambda: atomic_read(&self.head.differs) == POSTED, 1)
            swap_if(&self.head.differs, POSTING, POSTED)  # its writer may have been killed
        if atomic_read(&self.head.differs) == POSTED:
            return text_in(self.head.difference, DIFFERENCE_BYTES) or "the ranks differ on a call."

    def post_difference(self, str text):
        """Fail the communicator for all who share the page. The first text stands."""
        if swap_if(&self.head.differs, AGREEING, POSTING):
            put_text(self.head.difference, DIFFERENCE_BYTES, text)
            swap_if(&self.head.differs, POSTING, POSTED)

    def claim_stall(self):
        """True for the first rank that asks while none makes a call."""
        cdef uint64_t stall = 1 + sum([(<Seat>seat).shared.begun for seat in self.seats])
        cdef uint64_t last = load_word(&self.head.announced)
        return last != stall and swap_word_if(&self.head.announced, last, stall)

    def digest_at(self, uint64_t turn):
        """The running digest of the collectives up to `turn`, or None if it is not in the ring."""
        cdef uint64_t found = load_word(self.rings + turn % COLLECTIVE_SLOTS)
        return found & VALUE_MASK if found & ~VALUE_MASK == lap_of(turn, COLLECTIVE_SLOTS) else None

    def forget(self):
        """In a forked child: put empty memory in place of the page."""
        cdef int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE
        mmap(self.head, self.size, PROT_READ | PROT_WRITE, flags, -1, 0)


@cython.final
cdef class Seat:
    """One rank's part of a page."""

    cdef readonly Page page
    cdef readonly int number
    cdef SharedSeat* shared

    @property
    def about(self):
        return text_in(self.shared.about, ABOUT_BYTES)

    @about.setter
    def about(self, str text):
        put_text(self.shared.about, ABOUT_BYTES, text)

    @property
    def fate(self):
        return atomic_read(&self.shared.fate)

    @fate.setter
    def fate(self, int fate):
        self.shared.fate = fate

    @property
    def counted(self):
        return not self.shared.uncounted

    @property
    def replaying(self):
        return self.shared.replaying

    @replaying.setter
    def replaying(self, bint replaying):
        self.shared.replaying = replaying

    @property
    def collectives(self):
        return self.shared.collectives

    @property
    def turns(self):
        return self.shared.turns

    def transfers_with(self, Seat peer not None):
        return self.shared.transfers[peer.number][0], self.shared.transfers[peer.number][1]

    @property
    def quiet(self):
        """The seconds for which the rank has made no new call, as far as `note_time` has seen."""
        if self.shared.quiet_after != self.shared.begun or not self.shared.quiet_since:
            return 0.0
        return max(0.0, time.monotonic() - self.shared.quiet_since)

    def history(self, uint64_t most=HISTORY):
        """The last calls, without their lines. Any process may ask."""
        return [call for call, _, _ in self.entries(most)]

    def entries(self, uint64_t most=HISTORY):
        """`history`, with each call's turn and `manner_of`."""
        cdef uint64_t last = load_word(&self.shared.begun)
        return self.read(last - most + 1 if last > most else 1, False)

    cdef list read(self, uint64_t first, bint own):
        cdef SharedSeat* seat = self.shared
        cdef uint64_t sequence, last = load_word(&seat.begun)
        cdef Entry entry
        found = []
        for sequence in range(max(first, last - HISTORY + 1 if last > HISTORY else 1), last + 1):
            entry = seat.history[sequence % HISTORY]
            # The rank may have made more calls meanwhile.
            if entry.record.sequence != sequence or load_word(&seat.begun) >= sequence + HISTORY:
                continue
            if not own:
                entry.record.operation = operation_numbered(entry.kind)
                entry.record.method = NULL if entry.method == NOT_A_STEP \
                    else operation_numbered(entry.method)
                entry.record.where = NULL
            if entry.record.flags & FAILED_CALL:
                progress = "failed"
            elif sequence > seat.returned:
                progress = "in library"
            elif entry.record.flags & CAPTURED:
                progress = "captured"
            elif (
                not seat.on_gpu or sequence <= seat.finished
                or entry.record.operation.traits & BLOCKING
            ):
                progress = "finished"
            else:
                progress = "queued"
            dtype = None
            if entry.record.element != NULL:
                dtype = (<Element>entry.record.element).name if own \
                    else text_in(entry.dtype, DTYPE_BYTES)
            call = describe_as(&entry.record, dtype, progress)
            found.append((call, entry.turn, manner_of(&entry.record, entry.layout)))
        return found


# For handles that have yet to be given a seat, and those that never stand for a communicator.
cdef Seat NO_SEAT = Page(-1, 1).take_seat()
