# Describing any array in one stack struct.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid

import numpy

ctypedef unsigned char (*TensorTest)(void* tensor) noexcept nogil  # C++ returns a bool

cdef extern from *:
    """
    #define get_by(field, instance) Py_TYPE(field)->tp_descr_get(field, instance, NULL)
    """
    object get_by(object field, object instance)  # `field` is a descriptor

cdef enum:
    MAX_AXES = 64
    DLPACK_CODES = 32
    DLPACK_CPU = 1
    HOST = -1

cdef enum Framework:
    OTHER
    TORCH
    CUPY

cdef int OPAQUE = elements.OPAQUE, NUMBER = elements.NUMBER
cdef int BOOL = elements.BOOL, COMPLEX = elements.COMPLEX
cdef int FP8_OCP = elements.FP8_OCP, FP8_FNUZ = elements.FP8_FNUZ
# A tensor whose storage was freed reports its offset as its address. Real ones mostly lie higher.
cdef size_t SUSPECT_BELOW = <size_t>1 << 38


ctypedef struct View:
    char* ptr
    size_t count
    size_t nbytes
    PyObject* element  # borrowed: elements live for ever
    uint64_t layout  # 0 for C order, else a digest of the shape and strides
    int device  # a GPU's number, or one of the negative places in `foreign`
    bint readonly
    Framework framework


@cython.final
cdef class Element:
    """One element type, and how it travels: as `parts` values of the library's `datatype`."""

    cdef readonly str name
    cdef readonly size_t itemsize, parts
    cdef readonly int datatype, kind
    cdef readonly int moved_as
    cdef readonly size_t part_size


cdef dict elements_by_name = {}
cdef dict elements_by_dtype = {}
cdef PyObject* elements_by_code[DLPACK_CODES][17]


cdef Element element_from(facts):
    cdef Element element = Element.__new__(Element)
    element.name, element.itemsize, element.parts, element.datatype, element.kind = facts
    element.part_size = element.itemsize // element.parts
    # Bytes travel on every library and GPU, which fp8 does not.
    element.moved_as = c.ncclUint8 if element.part_size == 1 and element.kind != NUMBER \
        else element.datatype
    return elements_by_name.setdefault(element.name, element)


cdef inline PyObject* element_of_dtype(dtype, str name) except NULL:
    element = elements_by_dtype.get(dtype)
    if element is None:
        element = elements_by_dtype[dtype] = element_from(elements.of_dtype(dtype, name))
    return <PyObject*>element


cdef inline PyObject* element_of_tensor(dlpack.Tensor* tensor, str name) except NULL:
    cdef bint common = (
        tensor.lanes == 1 and tensor.code < DLPACK_CODES and tensor.bits % 8 == 0
        and tensor.bits <= 128
    )
    if common and elements_by_code[tensor.code][tensor.bits // 8] != NULL:
        return elements_by_code[tensor.code][tensor.bits // 8]
    element = element_from(elements.of_dlpack(tensor.code, tensor.bits, tensor.lanes, name))
    if common:
        elements_by_code[tensor.code][tensor.bits // 8] = <PyObject*>element
    return <PyObject*>element


cdef inline int measure(
    View* view, int ndim, int64_t* shape, int64_t* strides, int64_t unit, str name
) except -1:
    """Fill in the count and layout, or refuse elements that are not one dense block."""
    cdef int64_t count = 1
    cdef bint c_order = True
    cdef int axis
    for axis in range(ndim - 1, -1, -1):
        if shape[axis] != 1 and strides != NULL and strides[axis] != count * unit:
            c_order = False
        count *= shape[axis]
    view.count = count
    view.layout = 0
    if c_order or count == 0:
        return 0
    return measure_permuted(view, ndim, shape, strides, unit, name)


cdef int measure_permuted(
    View* view, int ndim, int64_t* shape, int64_t* strides, int64_t unit, str name
) except -1:
    cdef int64_t count = view.count, step = unit
    cdef int axis
    # Dense means that some order of the axes is C order.
    while step != count * unit:
        for axis in range(ndim):
            if shape[axis] > 1 and strides[axis] == step:
                step *= shape[axis]
                break
        else:
            raise refusals.not_dense(
                name, [shape[i] for i in range(ndim)], [strides[i] for i in range(ndim)], unit
            )
    for axis in range(ndim):
        if shape[axis] > 1:
            view.layout = (view.layout ^ <uint64_t>shape[axis]) * 0x9E3779B97F4A7C15ULL
            view.layout = (view.layout ^ <uint64_t>(strides[axis] // unit)) * 0xC2B2AE3D27D4EB4FULL
    view.layout |= 1
    return 0


cdef object ndarray_type = numpy.ndarray
# Frameworks are never imported here: these are learnt from the first array that shows up.
cdef object tensor_type = None, parameter_type = None, torch_stream_type = None, cupy_type = None
cdef TensorTest quick_is_neg = NULL
cdef size_t tensor_offset
# Looking these up by name on each array would be a tenth of a call.
cdef object cupy_data, cupy_ptr, cupy_device, cupy_dtype, cupy_c_order, cupy_size
cdef dlpack.ExchangeTable* torch_table = NULL


cdef int view_ndarray(array, View* view, str name) except -1:
    cdef Py_buffer exported
    view.element = element_of_dtype(array.dtype, name)
    view.device = HOST
    # Without a format, NumPy exports the dtypes that have none, and is quicker.
    PyObject_GetBuffer(array, &exported, PyBUF_STRIDES)
    try:
        view.ptr = <char*>exported.buf
        view.readonly = exported.readonly
        if (<Element>view.element).kind == OPAQUE and foreign.hides_fields(array):
            view.readonly = True
        return measure(
            view, exported.ndim, <int64_t*>exported.shape, <int64_t*>exported.strides,
            exported.itemsize, name,
        )
    finally:
        PyBuffer_Release(&exported)


cdef inline int view_tensor(tensor, View* view, str name) except -1:
    cdef dlpack.Tensor shown
    view.framework = TORCH
    if torch_table == NULL:
        view_older_tensor(tensor, view, name)
    else:
        if torch_table.borrow(<PyObject*>tensor, &shown) != 0:
            explain_torch_error(tensor, name)
        view.ptr = shown.data + shown.byte_offset
        view.element = element_of_tensor(&shown, name)
        view.device = HOST if shown.device_type == DLPACK_CPU else shown.device_id
        measure(view, shown.ndim, shown.shape, shown.strides, 1, name)
    if <size_t>view.ptr < SUSPECT_BELOW:
        foreign.check_storage(tensor, name)
    # The table passes lazily negated and conjugated views as if they were plain.
    cdef bint negative
    if quick_is_neg == NULL:
        negative = tensor.is_neg()
    else:
        negative = quick_is_neg(<char*><PyObject*>tensor + tensor_offset)
    if negative or ((<Element>view.element).kind == COMPLEX and tensor.is_conj()):
        raise refusals.lazy_view(name, tensor)
    return 0


cdef int pending_error() except -1:
    return -1


cdef int explain_torch_error(tensor, str name) except -1:
    try:
        return pending_error()
    except Exception as error:
        raise refusals.unusable_tensor(name, tensor, error) from None


cdef int view_older_tensor(tensor, View* view, str name) except -1:
    try:
        view.ptr = <char*><size_t>tensor.data_ptr()
        contiguous = tensor.is_contiguous()
        view.count = tensor.numel()
        view.layout = 0
        dtype = tensor.dtype
    except Exception as error:
        raise refusals.unusable_tensor(name, tensor, error) from None
    view.element = element_of_dtype(dtype, name)
    view.device = tensor.get_device() if tensor.is_cuda else foreign.place_of_tensor(tensor, name)
    if not contiguous:
        measure_sequences(view, tensor.shape, tensor.stride(), 1, name)
    return 0


cdef int view_cupy(array, View* view, str name) except -1:
    memory = get_by(cupy_data, array)
    view.framework = CUPY
    view.ptr = <char*><size_t>get_by(cupy_ptr, memory)
    view.device = get_by(cupy_device, memory)
    view.element = element_of_dtype(get_by(cupy_dtype, array), name)
    if get_by(cupy_c_order, array) is True:
        view.count = get_by(cupy_size, array)
        view.layout = 0
        return 0
    return measure_sequences(view, array.shape, array.strides, array.itemsize, name)


cdef int measure_sequences(View* view, shape, strides, int64_t unit, str name) except -1:
    cdef int64_t extents[MAX_AXES]
    cdef int64_t steps[MAX_AXES]
    cdef int axis, ndim = len(shape)
    if ndim > MAX_AXES:
        raise refusals.NcclInvalid(f"{name} has more than {<int>MAX_AXES} axes: reshape it.")
    for axis in range(ndim):
        extents[axis] = shape[axis]
        steps[axis] = 0 if strides is None else strides[axis]
    return measure(view, ndim, extents, NULL if strides is None else steps, unit, name)


cdef int learn_torch(torch, tensor) except -1:
    global tensor_type, parameter_type, torch_stream_type, quick_is_neg, tensor_offset, torch_table
    cdef dlpack.ExchangeTable* table
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        table = <dlpack.ExchangeTable*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        if table.major == 1 and table.borrow != NULL:
            torch_table = table
    address, tensor_offset = foreign.torch_is_neg(tensor)
    quick_is_neg = <TensorTest><size_t>address
    parameter_type, torch_stream_type = torch.nn.Parameter, torch.cuda.Stream
    tensor_type = torch.Tensor
    return 0


cdef int learn_cupy(array, memory) except -1:
    global cupy_type, cupy_data, cupy_ptr, cupy_device, cupy_dtype, cupy_c_order, cupy_size
    cupy_data, cupy_ptr, cupy_device = array.data, memory.ptr, memory.device_id
    cupy_dtype, cupy_c_order, cupy_size = array.dtype, array._c_contiguous, array.size
    cupy_type = array
    return 0


cdef object view_rare(array, View* view, str name, stream):
    if (torch := foreign.torch_of(array, name)) is not None:
        if tensor_type is None:
            learn_torch(torch, array)
        view_tensor(array, view, name)
        return array
    if (cupy := foreign.cupy_of(array)) is not None:
        if cupy_type is None:
            learn_cupy(cupy.ndarray, cupy.cuda.MemoryPointer)
        view_cupy(array, view, name)
        return array
    if (host_array := foreign.as_ndarray(array, name)) is not None:
        view_ndarray(host_array, view, name)
        return host_array
    found = foreign.describe(array, name, stream)
    cdef Element element = element_from(found.element)
    view.element = <PyObject*>element
    view.ptr = <char*><size_t>found.ptr
    view.device = found.place
    view.readonly = found.readonly
    measure_sequences(view, found.shape, found.strides, 1, name)
    if view.ptr == NULL and view.count:
        raise refusals.no_memory(name)
    return found.owner


cdef inline object view_of(array, View* view, str name, stream):
    """Describe an array, and return what keeps its memory alive."""
    cdef PyObject* kind = <PyObject*>(<PyObject*>array).ob_type
    view.readonly = False
    view.framework = OTHER
    if kind == <PyObject*>tensor_type or kind == <PyObject*>parameter_type:
        view_tensor(array, view, name)
    elif kind == <PyObject*>ndarray_type:
        view_ndarray(array, view, name)
    elif kind == <PyObject*>cupy_type:
        view_cupy(array, view, name)
    else:
        array = view_rare(array, view, name, stream)
    view.nbytes = view.count * (<Element>view.element).itemsize
    return array


cdef object readable(LinkBase link, array, View* view, str name, stream):
    owner = view_of(array, view, name, stream)
    if view.device != link.device and view.count:
        foreign.check_place(name, <size_t>view.ptr, view.device, link.device)
    return owner


cdef inline object writable(LinkBase link, array, View* view, str name, stream):
    owner = readable(link, array, view, name, stream)
    if view.readonly:
        raise refusals.read_only(name, array)
    return owner


@cython.final
cdef class Described:
    """A checked array, for Python code. With no link, it may be anywhere."""

    cdef View view
    cdef readonly object owner

    def __cinit__(self, LinkBase link, array, str name, stream=None, bint written=False):
        if link is None:
            self.owner = view_of(array, &self.view, name, stream)
        elif written:
            self.owner = writable(link, array, &self.view, name, stream)
        else:
            self.owner = readable(link, array, &self.view, name, stream)

    @property
    def ptr(self):
        return <size_t>self.view.ptr

    @property
    def count(self):
        return self.view.count

    @property
    def nbytes(self):
        return self.view.nbytes

    @property
    def element(self):
        return <Element>self.view.element

    @property
    def device(self):
        return self.view.device
