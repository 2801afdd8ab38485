# The rules that a call's arguments must keep between them.

cdef object builtin_op_type = NcclRedOp

cdef enum:
    NOT_IN_PLACE = -1
    CUSTOM_OP = 5


cdef inline int rank_argument(HandleBase handle, value, str name) except -1:
    cdef int overflow
    cdef long long rank
    if type(value) is int:
        if 0 <= (rank := PyLong_AsLongLongAndOverflow(value, &overflow)) < handle.nranks:
            return rank
    return rank_or_raise(name, value, handle.nranks)


cdef inline int optional_rank(HandleBase handle, value, str name) except -2:
    return NONE if value is None else rank_argument(handle, value, name)


cdef inline int same_element(View* send, View* recv, str name, bint moving) except -1:
    """Refuse two dtypes that differ. A call that is only `moving` data may put bool in uint8."""
    if send.element == recv.element:
        return 0
    cdef Element sent = <Element>send.element, received = <Element>recv.element
    if moving and sent.kind == BOOL and received.name == "uint8":
        return 0
    raise messages.dtypes_differ(name, sent.name, received.name)


cdef inline int same_layout(View* send, View* recv, str name) except -1:
    if send.layout != recv.layout:
        raise messages.layouts_differ(name)
    return 0


cdef inline int holds_at_least(View* view, size_t count, str name) except -1:
    """Refuse a smaller buffer, and narrow the view of a larger one to the part that is used."""
    if view.count < count:
        raise messages.too_small(name, view.count, count)
    view.count, view.nbytes = count, count * (<Element>view.element).itemsize
    return 0


cdef inline int holds_exactly(View* view, size_t count, str name) except -1:
    if view.count != count:
        raise messages.wrong_size(name, view.count, count)
    return 0


cdef inline Py_ssize_t share(HandleBase handle, View* send) except -1:
    if send.count % handle.nranks:
        raise messages.indivisible(send.count, handle.nranks)
    return send.count // handle.nranks


cdef inline int apart(
    char* whole, size_t whole_bytes, char* part, size_t part_bytes, Py_ssize_t offset, str form
) except -1:
    """Refuse two ranges that overlap, unless `part` starts at the in-place `offset`.

    `form` chooses the advice on how to make the call in place, from the table in messages.py.
    """
    if part < whole + whole_bytes and whole < part + part_bytes:
        if whole_bytes and part_bytes and (offset == NOT_IN_PLACE or part != whole + offset):
            raise messages.overlap(form)
    return 0


cdef inline void as_move(Call* call, View* view, size_t count) noexcept:
    """Give a call that only moves data its dtype, and `count` elements for each rank."""
    call.record.element, call.record.count, call.layout = view.element, count, view.layout
    call.datatype = <c.ncclDataType_t>(<Element>view.element).moved_as
    call.count = count * (<Element>view.element).parts


cdef inline int as_reduction(HandleBase handle, Call* call, View* view, size_t count, op) except -1:
    """`as_move`, for a call that reduces by `op`. Its buffers must have been set."""
    cdef Element element = <Element>view.element
    cdef int code
    if type(op) is builtin_op_type:
        code = op
    else:
        code, scalar = handle.custom_op(op, element)
        if scalar is not None:  # the op keeps it until the call is dispatched
            if is_tensor(&(<Described?>scalar).view) and has_moved(&(<Described>scalar).view):
                raise messages.scalar_moved()
            call.scalar = <PyObject*>scalar
            call.record.flags |= KEEPS_BUFFERS
    if element.kind != NUMBER:
        code = special_op(handle, element, code)
    if (
        handle.rerouted_types >> element.datatype | handle.rerouted_ops >> min(code, CUSTOM_OP)
    ) & 1:
        call.record.flags |= REROUTED
    if handle.reproducible and handle.method == NULL:
        call.record.flags |= REPRODUCIBLE
        if native.thread_state().depth or (handle.device >= 0 and not handle.launches_at_once):
            call.record.flags |= ONE_EXCHANGE
    if (<size_t>call.send | <size_t>call.recv) & (element.part_size - 1):
        raise messages.misaligned(element.name)
    as_move(call, view, count)
    call.record.op = code
    call.datatype = <c.ncclDataType_t>element.datatype
    return 0


cdef int special_op(HandleBase handle, Element element, int op) except -1:
    """The library's op that gives `op` its meaning for a dtype which the library lacks."""
    if element.kind == BOOL:
        if op == c.ncclSum or op == c.ncclMax:
            return c.ncclMax
        if op == c.ncclProd or op == c.ncclMin:
            return c.ncclMin
    elif element.kind == COMPLEX:
        if op == c.ncclSum or op == c.ncclAvg:
            return op
    elif element.kind == FP8_OCP or element.kind == FP8_FNUZ:
        kind, where = handle.fp8_kind()
        if kind == element.kind:
            return op
        raise messages.foreign_fp8(element.name, kind, where)
    raise messages.irreducible(element.name, element.kind)
