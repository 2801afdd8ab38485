# The methods of `Communicator` that are compiled, because programs call them so often.

from cpython.version cimport PY_VERSION_HEX

from sys import is_finalizing as _is_finalizing

cdef extern from *:
    """
    #define clear_dict(kind, self) \
        Py_CLEAR(*(PyObject**)((char*)self + ((PyTypeObject*)kind)->tp_dictoffset))
    #define rebound(kind, method) \
        PyDescr_NewMethod((PyTypeObject*)kind, ((PyMethodDescrObject*)method)->d_method)
    """
    void clear_dict(object kind, object self)
    object rebound(object kind, object method)

cdef object is_finalizing = _is_finalizing  # the module's names are gone by then


cdef class CommunicatorBase:
    """The compiled half of `Communicator`."""

    cdef public HandleBase _handle
    cdef dict __dict__

    def __cinit__(self):
        # A method's lookup is cached only if the dict is at a fixed place and, from 3.12, NULL.
        if PY_VERSION_HEX >= 0x030C0000:
            clear_dict(CommunicatorBase, self)

    @cython.final
    cdef inline HandleBase usable(self):
        cdef HandleBase handle = self._handle
        if handle is None:
            raise NcclInvalid("this communicator is null: use Communicator.init().")
        if handle.current_state != READY:
            handle.require("call")
        return handle

    @cython.final
    cdef object located(self, refusal):
        return refusal if self._handle is None else self._handle.locate(refusal)

    def __del__(self):
        if self._handle is not None and not is_finalizing():
            self._handle.lose_user()

    def allreduce(self, sendbuf, recvbuf, op, stream=None, *, config=None):
        """Reduce `sendbuf` across all ranks into every rank's `recvbuf`.

        `recvbuf` holds at least as many elements, in the same layout. Pass one array as both to
        reduce in place.
        """
        try:
            reduce_to(self.usable(), sendbuf, recvbuf, op, None, stream, config)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def reduce(self, sendbuf, recvbuf, op, root=None, *, stream=None, config=None):
        """Reduce `sendbuf` across all ranks into the root's `recvbuf`.

        The other ranks' `recvbuf` is ignored and may be None. With no root this is `allreduce`.
        """
        try:
            reduce_to(self.usable(), sendbuf, recvbuf, op, root, stream, config)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def allreduce_with_bias(self, sendbuf, recvbuf, bias, op, *, stream=None):
        """`allreduce`, with `bias` joined to the result in the same pass.

        PROD, MAX and MIN join it by their own operation, and the other reductions add it. RCCL
        has it from ROCm 7.1, on some GPUs: see `supports("allreduce_with_bias")`.
        """
        try:
            submit_allreduce_with_bias(self.usable(), sendbuf, recvbuf, bias, op, stream)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def broadcast(self, sendbuf, recvbuf, root, *, stream=None, config=None):
        """Copy the root's `sendbuf` into every rank's `recvbuf`, which is of the same size.

        The other ranks' `sendbuf` is ignored and may be None.
        """
        try:
            submit_broadcast(self.usable(), sendbuf, recvbuf, root, stream, config)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def allgather(self, sendbuf, recvbuf, stream=None, *, config=None):
        """Put every rank's `sendbuf` into every rank's `recvbuf`, in rank order.

        In place, `sendbuf` is this rank's block of `recvbuf`.
        """
        try:
            gather_to(self.usable(), sendbuf, recvbuf, None, stream, config)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def gather(self, sendbuf, recvbuf, root=None, *, stream=None, config=None):
        """Put every rank's `sendbuf` into the root's `recvbuf`, in rank order.

        The other ranks' `recvbuf` is ignored and may be None. With no root this is `allgather`.
        """
        try:
            gather_to(self.usable(), sendbuf, recvbuf, root, stream, config)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def reduce_scatter(self, sendbuf, recvbuf, op, *, stream=None, config=None):
        """Reduce `sendbuf` across all ranks, and give rank i the i-th equal block of the result.

        In place, `recvbuf` is this rank's block of `sendbuf`.
        """
        try:
            submit_reduce_scatter(self.usable(), sendbuf, recvbuf, op, stream, config)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def scatter(self, sendbuf, recvbuf, root, *, stream=None, config=None):
        """Give rank i the i-th equal block of the root's `sendbuf`.

        The other ranks' `sendbuf` is ignored and may be None. In place, the root's `recvbuf` is
        its own block of `sendbuf`.
        """
        try:
            submit_scatter(self.usable(), sendbuf, recvbuf, root, stream, config)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def alltoall(self, sendbuf, recvbuf, *, stream=None, config=None):
        """Send the i-th equal block of `sendbuf` to rank i, and receive rank i's as block i.

        It has no in-place form.
        """
        try:
            submit_alltoall(self.usable(), sendbuf, recvbuf, stream, config)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def alltoallv(
        self, sendbuf, recvbuf, sendcounts, recvcounts, sdispls=None, rdispls=None, *, stream=None
    ):
        """Send `sendcounts[i]` elements to rank i, and receive `recvcounts[i]` from it.

        The displacements, in elements, say where each block starts; by default they lie end to
        end. It has no in-place form.
        """
        try:
            uneven(
                self.usable(), ALL_TO_ALL_V, sendbuf, recvbuf, sendcounts, recvcounts, sdispls,
                rdispls, None, stream,
            )
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def allgatherv(self, sendbuf, recvbuf, counts, displs=None, *, stream=None):
        """Put rank i's `sendbuf`, of `counts[i]` elements, into every rank's `recvbuf`.

        `displs`, in elements, says where each block starts; by default they lie end to end. In
        place, `sendbuf` is this rank's block of `recvbuf`.
        """
        try:
            uneven(
                self.usable(), ALL_GATHER_V, sendbuf, recvbuf, None, counts, None, displs, None,
                stream,
            )
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def reduce_scatterv(self, sendbuf, recvbuf, counts, op, *, stream=None):
        """Reduce `sendbuf` across all ranks, and give rank i the next `counts[i]` elements.

        In place, `recvbuf` is this rank's block of `sendbuf`.
        """
        try:
            uneven(
                self.usable(), REDUCE_SCATTER_V, sendbuf, recvbuf, counts, None, None, None, op,
                stream,
            )
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def gatherv(self, sendbuf, recvbuf, counts, root, displs=None, *, stream=None):
        """Put rank i's `sendbuf`, of `counts[i]` elements, into the root's `recvbuf`.

        The other ranks' `recvbuf`, `counts` and `displs` are ignored and may be None. In place,
        the root's `sendbuf` is its own block of `recvbuf`.
        """
        try:
            rooted_uneven(self.usable(), GATHER_V, sendbuf, recvbuf, counts, displs, root, stream)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def scatterv(self, sendbuf, recvbuf, counts, root, displs=None, *, stream=None):
        """Fill rank i's `recvbuf`, of `counts[i]` elements, from the root's `sendbuf`.

        The other ranks' `sendbuf`, `counts` and `displs` are ignored and may be None. In place,
        the root's `recvbuf` is its own block of `sendbuf`.
        """
        try:
            rooted_uneven(self.usable(), SCATTER_V, sendbuf, recvbuf, counts, displs, root, stream)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def send(self, sendbuf, peer, *, stream=None):
        """Send `sendbuf` to `peer`. Group sends and receives that depend on each other."""
        try:
            submit_send(self.usable(), sendbuf, peer, stream)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def recv(self, recvbuf, peer, *, stream=None):
        """Fill `recvbuf` from `peer`, whose send has the same size and dtype."""
        try:
            submit_recv(self.usable(), recvbuf, peer, stream)
        except NcclInvalid as refusal:
            raise self.located(refusal)

    def sendrecv(self, sendbuf, dest, recvbuf, source, *, stream=None):
        """Send to `dest` and receive from `source` together. None for either skips that half."""
        try:
            submit_sendrecv(self.usable(), sendbuf, dest, recvbuf, source, stream)
        except NcclInvalid as refusal:
            raise self.located(refusal)


def with_own_methods(kind):
    """Give a subclass the compiled methods as its own.

    CPython specializes a call of a compiled method only for instances of the very class that
    defines it. An inherited one makes an all-reduce a sixth slower on Python 3.12.
    """
    for name, method in vars(CommunicatorBase).items():
        if type(method) is type(CommunicatorBase.allreduce) and getattr(kind, name) is method:
            setattr(kind, name, rebound(kind, method))
    return kind
