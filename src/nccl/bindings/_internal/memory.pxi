# A base class that lends the buffer protocol, which Python classes cannot before 3.12.

from cpython.buffer cimport PyBUF_FORMAT, PyBuffer_FillInfo


cdef class Memory:
    """A run of bytes at a fixed address, and the object that keeps it there."""

    cdef char* start
    cdef Py_ssize_t length
    cdef object owner
    cdef readonly bint _readonly

    def _attach(self, intptr_t ptr, Py_ssize_t length, bint readonly, owner):
        self.start = <char*>ptr
        self.length = length
        self._readonly = readonly
        self.owner = owner

    @property
    def ptr(self):
        """The address of the C struct."""
        return <intptr_t>self.start

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.length, self._readonly, flags)
        if flags & PyBUF_FORMAT:
            view.format = "b"
