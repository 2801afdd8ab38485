# Describing any array in one stack struct.

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer

import numpy

cdef extern from *:
    """
    #define get_by(field, instance) Py_TYPE(field)->tp_descr_get(field, instance, NULL)
    """
    object get_by(object field, object instance)  # `field` is a descriptor

cdef enum:
    MAX_AXES = 64
    TORCH_DTYPES = 128
    TORCH_CPU = 0
    TORCH_GPU = 1  # ROCm's builds too call it CUDA
    HOST = -1

cdef enum Framework:
    OTHER
    TORCH
    CUPY

cdef int OPAQUE = elements.OPAQUE, NUMBER = elements.NUMBER
cdef int BOOL = elements.BOOL, COMPLEX = elements.COMPLEX
cdef int FP8_OCP = elements.FP8_OCP, FP8_FNUZ = elements.FP8_FNUZ

ctypedef int (*TensorField)(void* tensor, void* value) noexcept nogil  # not 0 if it has none

ctypedef struct TensorReaders:
    unsigned char (*is_negative)(void* tensor) noexcept nogil  # C++ returns a bool
    TensorField storage_bytes, offset, address, ndim, shape, strides, dtype, device_type, device


ctypedef struct View:
    char* ptr
    char* storage  # where a tensor's storage starts, if torch's C interface has said
    size_t count
    size_t nbytes
    PyObject* element  # borrowed: elements live for ever
    PyObject* owner  # borrowed: it keeps the memory alive, and has the array's `shape`
    # The memory is a run of tiles in C order. A tile is one element, unless the last axes are
    # permuted: then it is those axes, as one image is in a batch that is channels-last.
    size_t tile
    uint64_t layout  # 0 for C order, else a digest of a tile's shape and strides
    int ndim  # or more than it, where it would be dear to ask
    int device  # a GPU's number, or one of the negative places in `frameworks`
    bint readonly
    bint pageable  # on a GPU communicator, which needs a copy of it
    Framework framework


@cython.final
cdef class Element:
    """One element type, and how it travels: as `parts` values of the library's `datatype`."""

    cdef readonly str name
    cdef readonly size_t itemsize, parts
    cdef readonly int datatype, kind
    cdef readonly int moved_as
    cdef readonly size_t part_size
    cdef uint64_t digest  # of its name, and the same in every process
    cdef char short_name[DTYPE_BYTES]


cdef dict elements_by_name = {}
cdef dict elements_by_dtype = {}
cdef PyObject* elements_by_torch_code[TORCH_DTYPES]


cdef Element element_from(facts):
    if (known := elements_by_name.get(facts.name)) is not None:
        return known
    cdef Element element = Element.__new__(Element)
    element.digest = digest_of(facts.name)
    put_text(element.short_name, DTYPE_BYTES, facts.name)
    element.name, element.itemsize, element.parts = facts.name, facts.itemsize, facts.parts
    element.datatype, element.kind = facts.datatype, facts.kind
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
    view.count, view.ndim = count, ndim
    view.layout = 0
    if c_order or count == 0:
        return 0
    return measure_permuted(view, ndim, shape, strides, unit, name)


cdef int measure_permuted(
    View* view, int ndim, int64_t* shape, int64_t* strides, int64_t unit, str name
) except -1:
    cdef int64_t count = view.count, step = unit
    cdef int axis, first = 0
    # Dense means that some order of the axes is C order.
    while step != count * unit:
        for axis in range(ndim):
            if shape[axis] > 1 and strides[axis] == step:
                step *= shape[axis]
                break
        else:
            raise messages.not_dense(
                name, [shape[i] for i in range(ndim)], [strides[i] for i in range(ndim)], unit
            )
    while shape[first] == 1 or strides[first] * shape[first] == count * unit:
        count //= shape[first]
        first += 1
    view.tile = count
    for axis in range(first, ndim):
        if shape[axis] > 1:
            view.layout = (view.layout ^ <uint64_t>shape[axis]) * 0x9E3779B97F4A7C15ULL
            view.layout = (view.layout ^ <uint64_t>(strides[axis] // unit)) * 0xC2B2AE3D27D4EB4FULL
    view.layout |= 1
    return 0


cdef object ndarray_type = numpy.ndarray
# Frameworks are never imported here: these are learnt from the first array that shows up.
cdef object tensor_type = None, parameter_type = None, cupy_type = None
cdef TensorReaders torch_readers
cdef size_t tensor_offset
# Looking these up by name on each array would be a tenth of a call.
cdef object cupy_data, cupy_ptr, cupy_device, cupy_dtype, cupy_c_order, cupy_size, cupy_memory


cdef int view_ndarray(array, View* view, str name) except -1:
    cdef Py_buffer exported
    view.element = element_of_dtype(array.dtype, name)
    view.device = HOST
    # Without a format, NumPy exports the dtypes that have none, and is quicker.
    PyObject_GetBuffer(array, &exported, PyBUF_STRIDES)
    try:
        view.ptr = <char*>exported.buf
        view.readonly = exported.readonly
        if (<Element>view.element).kind == OPAQUE and frameworks.hides_fields(array):
            view.readonly = True
        return measure(
            view, exported.ndim, <int64_t*>exported.shape, <int64_t*>exported.strides,
            exported.itemsize, name,
        )
    finally:
        PyBuffer_Release(&exported)


cdef inline int view_tensor(tensor, View* view, str name) except -1:
    view.framework = TORCH
    if torch_readers.is_negative == NULL or not view_plain_tensor(tensor, view, name):
        view_found(frameworks.describe_tensor(tensor, name), view, name)
    return 0


cdef inline void* tensor_handle(PyObject* tensor) noexcept:
    return <char*>tensor + tensor_offset


cdef inline int64_t* tensor_extents(View* view) noexcept:
    """A tensor's shape by torch's C interface, or NULL."""
    cdef int64_t* extents = NULL
    if view.framework == TORCH and torch_readers.is_negative != NULL:
        torch_readers.shape(tensor_handle(view.owner), &extents)
    return extents


cdef inline bint view_plain_tensor(tensor, View* view, str name) except -1:
    """Describe a tensor by torch's C interface. False if anything about it is out of the way."""
    cdef void* handle = tensor_handle(<PyObject*>tensor)
    cdef TensorReaders* read = &torch_readers
    cdef int64_t storage_bytes, offset, ndim
    cdef int64_t* shape
    cdef int64_t* strides
    cdef int dtype, device_type
    view.device = HOST
    if (
        read.storage_bytes(handle, &storage_bytes)  # first: an opaque tensor has all the others
        or read.offset(handle, &offset) or read.address(handle, &view.ptr)
        or read.ndim(handle, &ndim) or read.shape(handle, &shape) or read.strides(handle, &strides)
        or read.dtype(handle, &dtype) or not 0 <= dtype < TORCH_DTYPES
        or read.device_type(handle, &device_type) or device_type not in (TORCH_CPU, TORCH_GPU)
        or (device_type == TORCH_GPU and read.device(handle, &view.device))
        or read.is_negative(handle)
    ):
        return False
    if elements_by_torch_code[dtype] == NULL:
        elements_by_torch_code[dtype] = element_of_dtype(frameworks.stored_dtype(tensor), name)
    view.element = elements_by_torch_code[dtype]
    measure(view, ndim, shape, strides, 1, name)
    cdef size_t itemsize = (<Element>view.element).itemsize
    view.storage = view.ptr - offset * itemsize
    return (
        view.storage != NULL
        and (offset + view.count) * itemsize <= <size_t>storage_bytes
        and not ((<Element>view.element).kind == COMPLEX and tensor.is_conj())
    )


cdef int view_cupy(array, View* view, str name) except -1:
    memory = get_by(cupy_data, array)
    view.framework = CUPY
    view.ptr = <char*><size_t>get_by(cupy_ptr, memory)
    view.device = get_by(cupy_device, memory)
    view.element = element_of_dtype(get_by(cupy_dtype, array), name)
    if get_by(cupy_c_order, array) is True:
        view.count = get_by(cupy_size, array)
        view.layout, view.ndim = 0, MAX_AXES
        return 0
    return measure_sequences(view, array.shape, array.strides, array.itemsize, name)


cdef int measure_sequences(View* view, shape, strides, int64_t unit, str name) except -1:
    cdef int64_t extents[MAX_AXES]
    cdef int64_t steps[MAX_AXES]
    cdef int axis, ndim = len(shape)
    if ndim > MAX_AXES:
        raise NcclInvalid(f"{name} has more than {<int>MAX_AXES} axes: reshape it.")
    for axis in range(ndim):
        extents[axis] = shape[axis]
        steps[axis] = 0 if strides is None else strides[axis]
    return measure(view, ndim, extents, NULL if strides is None else steps, unit, name)


cdef int learn_readers() except -1:
    """All but the last are of torch's stable C interface. If one is missing, none is used.

    torch's DLPack table takes longer, hides the storage's size, and is only in the newest releases.
    """
    cdef TensorReaders* read = &torch_readers
    try:
        bind_reader(&read.storage_bytes, "aoti_torch_get_storage_size")
        bind_reader(&read.offset, "aoti_torch_get_storage_offset")
        bind_reader(&read.address, "aoti_torch_get_data_ptr")
        bind_reader(&read.ndim, "aoti_torch_get_dim")
        bind_reader(&read.shape, "aoti_torch_get_sizes")
        bind_reader(&read.strides, "aoti_torch_get_strides")
        bind_reader(&read.dtype, "aoti_torch_get_dtype")
        bind_reader(&read.device_type, "aoti_torch_get_device_type")
        bind_reader(&read.device, "aoti_torch_get_device_index")
        bind_reader(&read.is_negative, "_ZN2at6native6is_negERKNS_6TensorE")
    except LookupError:
        return 0
    return learn_autograd()


cdef int bind_reader(void* reader, str symbol) except -1:
    if not (address := frameworks.torch_symbol(symbol)):
        raise LookupError(symbol)
    bind(reader, address)
    return 0


cdef int learn_torch(torch, tensor) except -1:
    global tensor_type, parameter_type, tensor_offset, forward_ad
    forward_ad = vars(torch.autograd.forward_ad)
    if tensor_offset := frameworks.tensor_offset(tensor):
        learn_readers()
    parameter_type = torch.nn.Parameter
    tensor_type = torch.Tensor
    return 0


cdef int learn_cupy(array, memory) except -1:
    global cupy_type, cupy_data, cupy_ptr, cupy_device, cupy_dtype, cupy_c_order, cupy_size
    global cupy_memory
    cupy_memory = memory.mem
    cupy_data, cupy_ptr, cupy_device = array.data, memory.ptr, memory.device_id
    cupy_dtype, cupy_c_order, cupy_size = array.dtype, array._c_contiguous, array.size
    cupy_type = array
    return 0


cdef object view_rare(array, View* view, str name, stream):
    if (torch := frameworks.torch_of(array, name)) is not None:
        if tensor_type is None:
            learn_torch(torch, array)
        view_tensor(array, view, name)
        return array
    if (cupy := frameworks.cupy_of(array)) is not None:
        if cupy_type is None:
            learn_cupy(cupy.ndarray, cupy.cuda.MemoryPointer)
        view_cupy(array, view, name)
        return array
    if (host_array := frameworks.as_ndarray(array, name)) is not None:
        view_ndarray(host_array, view, name)
        return host_array
    return view_found(frameworks.describe(array, name, stream), view, name)


cdef object view_found(found, View* view, str name):
    cdef Element element = element_from(found.element)
    view.element = <PyObject*>element
    view.ptr, view.storage = <char*><size_t>found.ptr, NULL
    view.device = found.place
    view.readonly = found.readonly
    measure_sequences(view, found.shape, found.strides, 1, name)
    if view.ptr == NULL and view.count:
        raise messages.no_memory(name)
    return found


cdef inline object view_of(array, View* view, str name, stream):
    """Describe an array, and return what keeps its memory alive."""
    cdef PyObject* kind = <PyObject*>(<PyObject*>array).ob_type
    view.readonly = view.pageable = False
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
    view.owner = <PyObject*>array
    return array


cdef object readable(HandleBase handle, array, View* view, str name, stream):
    owner = view_of(array, view, name, stream)
    if view.device != handle.device and view.count:
        view.pageable = frameworks.needs_copy(name, <size_t>view.ptr, view.device, handle.device)
    return owner


cdef inline object writable(HandleBase handle, array, View* view, str name, stream):
    owner = readable(handle, array, view, name, stream)
    if view.readonly:
        raise messages.read_only(name, array)
    return owner


@cython.final
cdef class Described:
    """A checked array, for Python code. With no handle, it may be anywhere."""

    cdef View view
    cdef readonly object owner
    cdef object storage  # a tensor can be given another

    def __cinit__(self, HandleBase handle, array, str name, stream=None, bint written=False):
        if handle is None:
            self.owner = view_of(array, &self.view, name, stream)
        elif written:
            self.owner = writable(handle, array, &self.view, name, stream)
        else:
            self.owner = readable(handle, array, &self.view, name, stream)
        if self.view.pageable:
            raise messages.pageable(name, handle.device)
        if self.view.framework == TORCH:
            self.storage = array.untyped_storage()

    @property
    def is_tensor(self):
        return self.view.framework == TORCH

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
