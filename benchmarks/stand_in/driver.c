/* Plays libcuda.so.1 for numba-cuda: one card, on which loading and launching succeed and nothing runs.
   It keeps the latest launch, for a test to read. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS, NOT_SUPPORTED = 801 };
enum { MOST_THREADS = 1, MULTIPROCESSORS = 16, MAJOR = 75, MINOR = 76 };
typedef void *Handle;
typedef struct { unsigned grid[3], block[3], shared; Handle stream; } Configuration;

static char primary;
static int depth = 1; /* torch has made the primary context current */
static uintptr_t handles = 1 << 20;

/* The caller says how many parameters to keep, since the driver would know that from the kernel. */
int kept_count;
long launch_count;
struct { Configuration configuration; Handle kernel; unsigned char parameters[96][8]; } latest;

static int launch(Configuration *configuration, Handle kernel, void **parameters) {
    launch_count++;
    latest.configuration = *configuration;
    latest.kernel = kernel;
    for (int i = 0; i < kept_count; i++) memcpy(latest.parameters[i], parameters[i], 8);
    return SUCCESS;
}

static int succeed(void) { return SUCCESS; }
static int refuse(void) { return NOT_SUPPORTED; }
static int give_zero(int *out) { *out = 0; return SUCCESS; }
static int give_one(int *out) { *out = 1; return SUCCESS; }
static int give_handle(Handle *out) { *out = (Handle)(handles += 64); return SUCCESS; }
static int give_primary(Handle *out) { *out = &primary; return SUCCESS; }
static int give_name(char *out) { strcpy(out, "Stand-in"); return SUCCESS; }
static int give_uuid(char *out) { memset(out, 1, 16); return SUCCESS; }
static int give_memory(size_t *free, size_t *total) { *free = *total = (size_t)80 << 30; return SUCCESS; }
static int give_error(int error, const char **out) { *out = "the stand-in driver lacks this call"; return SUCCESS; }
static int current(Handle *out) { *out = depth ? &primary : NULL; return SUCCESS; }
static int push(void) { depth++; return SUCCESS; }
static int pop(Handle *out) { depth--; return out ? give_primary(out) : SUCCESS; }
static int stream_context(Handle stream, Handle *out) { return give_primary(out); }
static int kernel_attribute(int *out, int which) { *out = which ? 0 : 1024; return SUCCESS; }
static int load(Handle *out, const char *code) { return strncmp(code, "\177ELF", 4) ? refuse() : give_handle(out); }

static int device_attribute(int *out, int which) {
    *out = which == MAJOR ? 9 : which == MINOR ? 0 : which == MULTIPROCESSORS ? 132 : which == MOST_THREADS ? 1024 : 1;
    return SUCCESS;
}

int cuInit(void) { return SUCCESS; }

int cuDriverGetVersion(int *out) {
    const char *wanted = getenv("STAND_IN_CUDA");
    *out = wanted ? atoi(wanted) : 13000;
    return SUCCESS;
}

int cuGetProcAddress_v2(const char *name, void **out, int version, uint64_t flags, int *status) {
    static const struct { const char *name; void *function; } calls[] = {
        {"cuInit", cuInit}, {"cuDriverGetVersion", cuDriverGetVersion}, {"cuGetProcAddress", cuGetProcAddress_v2},
        {"cuGetErrorName", give_error}, {"cuGetErrorString", give_error}, {"cuMemGetInfo", give_memory},
        {"cuDeviceGetCount", give_one}, {"cuDeviceGet", give_zero}, {"cuDeviceGetName", give_name},
        {"cuDeviceGetUuid", give_uuid}, {"cuDeviceGetAttribute", device_attribute},
        {"cuDevicePrimaryCtxRetain", give_primary}, {"cuDevicePrimaryCtxRelease", succeed},
        {"cuCtxGetCurrent", current}, {"cuCtxSetCurrent", succeed}, {"cuCtxGetDevice", give_zero},
        {"cuCtxPushCurrent", push}, {"cuCtxPopCurrent", pop}, {"cuStreamGetCtx", stream_context},
        {"cuLibraryLoadData", load}, {"cuLibraryGetKernel", give_handle}, {"cuLibraryUnload", succeed},
        {"cuKernelGetAttribute", kernel_attribute}, {"cuLaunchKernelEx", launch},
    };
    *out = refuse;
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++)
        if (!strcmp(name, calls[i].name)) *out = calls[i].function;
    if (status) *status = 0;
    return SUCCESS;
}
