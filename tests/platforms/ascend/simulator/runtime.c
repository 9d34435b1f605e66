// The parts of CANN's runtime that have to work. Device memory is host memory, and all work is done at once.
// stubs.py adds every other function that the vendor's binaries name.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NO_CONTEXT = 107002, BAD_ALLOC = 200000, INTERNAL = 500000 };
enum { DEVICES = 2, ALIGNMENT = 512, VECTOR_CORES = 24 };
static const size_t MEMORY = (size_t)64 << 30;

// The listener is in runtime.py. It answers with a reason if the call has to fail.
enum Event { COMPUTE, COPY, WAIT };
typedef int (*Listener)(enum Event, const char *name, char *reason, size_t room);
static Listener listener;
static __thread char reason[512];

void simulator_listen(Listener new_listener) { listener = new_listener; }

static int64_t launches;

static int tell(enum Event event, const char *name) {
    launches += event != WAIT;
    reason[0] = 0;
    if (listener) return listener(event, name, reason, sizeof reason) ? INTERNAL : OK;
    if (event != COMPUTE) return OK;
    snprintf(reason, sizeof reason, "%s has no arithmetic here: start this process with tests/platforms/ascend/simulate", name);
    return INTERNAL;
}

int simulator_launch(const char *name) { return tell(COMPUTE, name); }
const char *aclGetRecentErrMsg(void) { return reason; }

// The device.

static int current = -1;

int aclrtGetDeviceCount(uint32_t *count) { *count = DEVICES; return OK; }
int aclrtSetDevice(int32_t device) { current = device; return OK; }
int aclrtGetDevice(int32_t *device) { *device = current; return current < 0 ? NO_CONTEXT : OK; }
const char *aclrtGetSocName(void) { return getenv("SIMULATED_ASCEND_SOC"); }
int aclGetDeviceCapability(uint32_t device, int what, int64_t *value) { *value = VECTOR_CORES; return OK; }
int aclrtGetSysParamOpt(int option, int64_t *value) { *value = 0; return OK; }
int aclsysGetCANNVersion(int package, char *version) { strcpy(version, getenv("SIMULATED_CANN") ?: "9.0.0"); return OK; }
int aclsysGetVersionStr(const char *package, char *version) { return aclsysGetCANNVersion(0, version); }
size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }
int aclGetCompileopt(int option, char *value, size_t room) { snprintf(value, room, "disable"); return OK; }

// Memory.

static int allocate(void **address, size_t size) { return posix_memalign(address, ALIGNMENT, size) ? BAD_ALLOC : OK; }

static int copy(const char *name, void *to, const void *from, size_t size) {
    memmove(to, from, size);
    return tell(COPY, name);
}

int aclrtMalloc(void **address, size_t size) { return allocate(address, size); }
int aclrtMallocAlign32(void **address, size_t size) { return allocate(address, size); }
int aclrtMallocHost(void **address, size_t size) { return allocate(address, size); }
int aclrtFree(void *address) { free(address); return OK; }
int aclrtFreeHost(void *address) { free(address); return OK; }
int aclrtGetMemInfo(int kind, size_t *available, size_t *total) { *available = *total = MEMORY; return OK; }
int aclrtMemcpy(void *to, size_t room, const void *from, size_t size) { return copy(__func__, to, from, size); }
int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size) { return copy(__func__, to, from, size); }
int aclrtMemset(void *to, size_t room, int byte, size_t size) { memset(to, byte, size); return tell(COPY, __func__); }
int aclrtMemsetAsync(void *to, size_t room, int byte, size_t size) { return aclrtMemset(to, room, byte, size); }

// Streams and events. Each is told from the others by its address, and has always finished.

#define CREATES(name) int name(void **handle) { return allocate(handle, sizeof launches); }
CREATES(aclrtCreateStream)
CREATES(aclrtCreateStreamWithConfig)
CREATES(aclrtCreateEvent)
CREATES(aclrtCreateEventWithFlag)
CREATES(aclrtCreateEventExWithFlag)

#define WAITS(name) int name(void) { return tell(WAIT, #name); }
WAITS(aclrtSynchronizeStream)
WAITS(aclrtSynchronizeStreamWithTimeout)
WAITS(aclrtSynchronizeDevice)
WAITS(aclrtSynchronizeDeviceWithTimeout)
WAITS(aclrtSynchronizeEvent)

// The device's clock. A launch takes a millisecond, whatever it does.
int aclrtRecordEvent(int64_t *event) { *event = launches; return OK; }
int aclrtEventElapsedTime(float *ms, const int64_t *start, const int64_t *end) { *ms = *end - *start; return OK; }

int aclrtGetCurrentContext(void **context) { *context = &current; return OK; }
int aclrtQueryEventStatus(void *event, int *recorded) { *recorded = 1; return OK; }
int aclrtQueryEvent(void *event, int *pending) { *pending = 0; return OK; }
int aclrtStreamQuery(void *stream, int *pending) { *pending = 0; return OK; }
int aclmdlRICaptureGetInfo(void *stream, int *capturing) { *capturing = 0; return OK; }

// Operators. Their descriptions are never read, since device.py works the values out from the tensors themselves.

#define DESCRIBES(name) void *name(void) { return &current; }
DESCRIBES(aclCreateTensorDesc)
DESCRIBES(aclCreateDataBuffer)
DESCRIBES(aclopCreateAttr)
DESCRIBES(aclCreateScalar)
DESCRIBES(aclCreateIntArray)
DESCRIBES(aclCreateFloatArray)
DESCRIBES(aclCreateBoolArray)
DESCRIBES(aclCreateTensorList)
DESCRIBES(aclCreateScalarList)

// A result whose size depends on the data is reported at the size that was allocated, and device.py then resizes it.

typedef struct { uint64_t rank; int64_t sizes[]; } Shape;

Shape *aclCreateTensor(const int64_t *sizes, uint64_t rank) {
    Shape *shape = malloc(sizeof *shape + rank * sizeof *sizes);
    shape->rank = rank;
    memcpy(shape->sizes, sizes, rank * sizeof *sizes);
    return shape;
}

int aclGetViewShape(const Shape *shape, int64_t **sizes, uint64_t *rank) {
    *rank = shape->rank;
    *sizes = memcpy(calloc(*rank + 1, sizeof **sizes), shape->sizes, *rank * sizeof **sizes);
    return OK;
}

int aclDestroyTensor(Shape *shape) { free(shape); return OK; }

int aclopCompileAndExecute(const char *type) {
    char name[128];
    snprintf(name, sizeof name, "aclop:%s", type);
    return simulator_launch(name);
}

int aclopCompileAndExecuteV2(const char *type) { return aclopCompileAndExecute(type); }
