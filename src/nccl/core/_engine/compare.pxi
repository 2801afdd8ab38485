# Comparing each call with those of the other ranks on the page.
#
# Collectives take turns in one ring of slots, and the sends from one rank to another in a ring of
# their own. The first rank to reach a turn leaves a digest of its call there, and goes ahead. A
# later one that differs never gives its call to the library, so that nobody gets wrong data. The
# digest covers all earlier turns too, which catches up with a rank that was a whole ring ahead.

cdef enum:
    VALUE_BITS = 40  # of a slot. The others count its laps.
    SENDING = 0
    RECEIVING = 1

cdef extern from *:
    const uint64_t VALUE_MASK "((1ULL << 40) - 1)"


ctypedef struct Peer:
    uint64_t turns[2]  # SENDING and RECEIVING
    uint64_t digests[2]
    int seat  # or NONE


cdef inline uint64_t mixed(uint64_t digest, uint64_t word) noexcept:
    digest = (digest ^ word) * 0x9E3779B97F4A7C15ULL
    return digest ^ digest >> 29


cdef inline uint64_t lap_of(uint64_t turn, uint64_t slots) noexcept:
    return (turn // slots + 1) << VALUE_BITS


cdef inline uint64_t meet(uint64_t* ring, uint64_t slots, uint64_t turn, uint64_t value) noexcept:
    """What another rank has left for `turn`. If there is nothing, leave `value` and return it."""
    cdef uint64_t* slot = ring + turn % slots
    cdef uint64_t lap = lap_of(turn, slots), found = load_word(slot)
    while <int64_t>((found & ~VALUE_MASK) - lap) < 0:
        if swap_word_if(slot, found, lap | value):
            return value
        found = load_word(slot)
    return found & VALUE_MASK if found & ~VALUE_MASK == lap else value


cdef inline uint64_t* pair_ring(HandleBase handle, int seat, int side, bint counts) noexcept:
    cdef int sender = seat if side == RECEIVING else handle.seat.number
    cdef int receiver = seat if side == SENDING else handle.seat.number
    cdef size_t pair = sender * handle.head.seats + receiver
    return handle.rings + COLLECTIVE_SLOTS + (2 * pair + counts) * PAIR_SLOTS


cdef inline uint64_t data_digest(Call* call) noexcept:
    if call.record.element == NULL:
        return 0
    cdef uint64_t count = call.record.count * 0xC2B2AE3D27D4EB4FULL
    return count + (<Element>call.record.element).digest + call.layout


cdef inline bint agrees(HandleBase handle, Call* call) except -1:
    """Compare a call that has been admitted. If not, the page says how the ranks differ."""
    cdef SharedSeat* own = handle.own
    cdef Entry* entry = &own.history[call.record.sequence % HISTORY]
    cdef uint64_t kind, value
    if own.uncounted:
        pass
    elif has_trait(call, COLLECTIVE):
        kind = entry.kind | entry.method << 8 | (min(call.record.op, CUSTOM_OP) + 1) << 16
        kind |= <uint64_t>call.record.peer << 32 | (call.record.flags & IN_RANK_ORDER) << 16
        handle.digest = mixed(mixed(handle.digest, kind), data_digest(call))
        if call.table != NULL and not has_trait(call, PAIRWISE):
            mix_in_counts(handle, call)
        entry.turn = own.turns + 1
        value = handle.digest & VALUE_MASK
        if meet(handle.rings, COLLECTIVE_SLOTS, entry.turn, value) != value:
            if not was_retracted(handle, entry.turn):
                handle.seat.page.post_difference(differences.in_collective(handle.seat, entry.turn))
                return False
        store_word(&own.turns, entry.turn)
        if is_made_of_sends(call) and not pairs_agree(handle, call):
            return False
    elif call.record.operation == SEND or call.record.operation == RECV:
        if not transfer_agrees(handle, call, entry):
            return False
    return atomic_read(&handle.head.differs) == AGREEING


cdef bint was_retracted(HandleBase handle, uint64_t turn) except -1:
    cdef Seat seat
    for seat in handle.seat.page.seats:
        if seat.shared.retracted and seat.shared.turns >= turn:
            return True
    return False


cdef void mix_in_counts(HandleBase handle, Call* call) noexcept:
    """For the uneven calls in which every rank gives all ranks' counts."""
    cdef size_t* counts = call.table
    cdef int rank
    if call.record.operation == ALL_GATHER_V:
        counts += 2 * handle.nranks
    for rank in range(handle.nranks):
        handle.digest = mixed(handle.digest, counts[rank])


cdef inline Peer* peers_of(HandleBase handle) except NULL:
    return handle.peers if handle.peers != NULL else find_peers(handle)


cdef Peer* find_peers(HandleBase handle) except NULL:
    cdef int rank
    seats = handle.seats_by_rank()
    handle.peers = <Peer*>PyMem_Calloc(handle.nranks, sizeof(Peer))
    if handle.peers == NULL:
        raise MemoryError
    for rank in range(handle.nranks):
        handle.peers[rank].seat = (<Seat>seats[rank]).number if rank in seats else NONE
    return handle.peers


cdef inline uint64_t signed_for(HandleBase handle, int peer, int side, uint64_t digest) noexcept:
    """A number which the other side's cancels, if that has the same `digest`."""
    if side == SENDING:
        return mixed(digest, <uint64_t>handle.rank << 32 | peer)
    return -mixed(digest, <uint64_t>peer << 32 | handle.rank)


cdef bint transfer_agrees(HandleBase handle, Call* call, Entry* entry) except -1:
    cdef int side = SENDING if call.record.operation == SEND else RECEIVING
    cdef Peer* peer = peers_of(handle) + call.record.peer
    cdef uint64_t digest = mixed(peer.digests[side], data_digest(call) + (handle.method != NULL))
    peer.digests[side] = digest
    entry.turn = peer.turns[side] = peer.turns[side] + 1
    handle.unmatched += 1 if side == SENDING else -1
    handle.balance += signed_for(handle, call.record.peer, side, digest)
    if peer.seat == NONE:
        return True
    handle.own.transfers[peer.seat][side] = entry.turn
    digest &= VALUE_MASK
    if meet(pair_ring(handle, peer.seat, side, False), PAIR_SLOTS, entry.turn, digest) == digest:
        return True
    page = handle.seat.page
    if page.seat_at(peer.seat).retracted:
        return True
    page.post_difference(
        differences.in_transfer(handle.seat, page.seat(peer.seat), name_of(call), entry.turn)
    )
    return False


cdef inline bint is_made_of_sends(Call* call) except -1:
    if call.function != NULL and isinstance(<object>call.function, TwoPartCall):
        if (<TwoPartCall>call.function).by_sends:
            return True
    return has_trait(call, PAIRWISE)


cdef bint pairs_agree(HandleBase handle, Call* call) except -1:
    """Compare what a call sends to each rank with what that one expects."""
    cdef Peer* peers = peers_of(handle)
    cdef uint64_t parts = (<Element>call.record.element).parts, count = 1, rest, theirs
    cdef uint64_t* ring
    cdef int rank, side
    # The library pairs the call's sends with any of the program's that have yet to be received.
    # Only the host backend's alltoallv has sends of its own.
    cdef bint in_line = handle.device >= 0 or call.record.operation != ALL_TO_ALL_V
    handle.exchanges += 2
    for rank in range(handle.nranks):
        for side in range(2):
            if has_trait(call, PAIRWISE):
                count = call.table[2 * side * handle.nranks + rank] // parts & VALUE_MASK
            rest = mixed(mixed(1, call.own_layout), peers[rank].turns[side] * in_line)
            rest = rest & VALUE_MASK if count and rank != handle.rank else 0
            handle.balance += signed_for(handle, rank, side, mixed(handle.exchanges + rest, count))
            if peers[rank].seat == NONE or rank == handle.rank:
                continue
            ring = pair_ring(handle, peers[rank].seat, side, True)
            theirs = meet(ring, PAIR_SLOTS, handle.exchanges, count)
            if theirs != count or meet(ring, PAIR_SLOTS, handle.exchanges + 1, rest) != rest:
                if handle.seat.page.seat_at(peers[rank].seat).retracted:
                    continue
                sides = [(handle.rank, count), (rank, theirs)]
                sender, receiver = sides if side == SENDING else sides[::-1]
                handle.seat.page.post_difference(differences.in_pair(handle.seat, sender, receiver))
                return False
    return True
