/* Every function of the stand-in libraries jumps here. Most go on to Python, which is started if the process has none.
   Those that come thousands of times as a library loads, or several times for each operator, are answered here. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Enough for any function of NVIDIA's. The last float's register carries the slot. */
#define EIGHT(type, x) type x##0, type x##1, type x##2, type x##3, type x##4, type x##5, type x##6, type x##7
#define ARGUMENTS(word, real) EIGHT(word, a), EIGHT(word, b), EIGHT(word, c), EIGHT(word, d), EIGHT(real, f)
#define SKIPPED ((void *)1)
#define STOPPED_AT_CONTEXT 1
#define STOPPED_AT_VALUE 4
#define MOST_NESTED_LAUNCHES 16

typedef struct { void *callbacks[2]; const char *name; int (*shortcut)(long *words, long *result); } Slot;
typedef struct Symbol { long address, binary, name; struct Symbol *earlier; } Symbol;

/* gate.py mirrors these two. */
struct { void *(*resolve)(const char *, int); void (*finish)(void); int is_faulted, captures, is_active, is_closed, calls; }
    warpglass_process;
static __thread struct { int device, last_error, is_dry, stopped; void *caller, *exception; } thread;

static __thread long configurations[MOST_NESTED_LAUNCHES][6], nested;
static Symbol *latest_symbol;

void *warpglass_thread(void) { return &thread; }

Symbol *warpglass_symbol(long address) {
    Symbol *symbol = __atomic_load_n(&latest_symbol, __ATOMIC_ACQUIRE);
    while (symbol && symbol->address != address) symbol = symbol->earlier;
    return symbol;
}

/* A shortcut gives whether it has answered. */
#define SHORTCUT(name) int warpglass_##name(long *words, long *result)

SHORTCUT(cudaGetDevice) { return words[0] && (*(int *)words[0] = thread.device, 1); }
SHORTCUT(cudaGetLastError) { return !thread.last_error && !warpglass_process.is_faulted; }
SHORTCUT(cudaPeekAtLastError) { return warpglass_cudaGetLastError(words, result); }
SHORTCUT(cudaStreamIsCapturing) { return words[1] && !warpglass_process.captures && (*(int *)words[1] = 0, 1); }
SHORTCUT(cudaStreamGetCaptureInfo) { return warpglass_cudaStreamIsCapturing(words, result); }
SHORTCUT(cuDevicePrimaryCtxGetState) {
    int is_known = warpglass_process.is_active >> (words[0] & 31) & 1 && (unsigned)words[0] < 32 && words[1] && words[2];
    return is_known && (*(int *)words[1] = 0, *(int *)words[2] = 1);
}

/* These answer only in a dry run; see dry_runs.py. Code that is about to compile a kernel heeds the first one's error,
   and code that is about to use cuBLAS does not. */
SHORTCUT(cuCtxGetCurrent) { return thread.is_dry && (thread.stopped |= STOPPED_AT_CONTEXT, *result = *(long *)words[0] = 1); }
SHORTCUT(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags) { return thread.is_dry && (*(int *)words[0] = 2); }
SHORTCUT(cudaMemcpyAsync) {
    int reads_device = (int)words[3] == 2 || (int)words[3] == 4;
    if (thread.is_dry && reads_device) thread.stopped |= STOPPED_AT_VALUE, *result = 1;
    return thread.is_dry;
}
SHORTCUT(cudaMemcpy) { return warpglass_cudaMemcpyAsync(words, result); }

/* cudaCreateChannelDesc returns a structure, so its stand-in jumps straight here. */
typedef struct { int x, y, z, w, kind; } ChannelFormat;
ChannelFormat warpglass_channel_format(int x, int y, int z, int w, int kind) { return (ChannelFormat){x, y, z, w, kind}; }

SHORTCUT(__cudaGetKernel) { return *(long *)words[0] = words[1], 1; }
SHORTCUT(__cudaInitModule) { return *result = 1; }
SHORTCUT(__cudaRegisterFatBinaryEnd) { return 1; }
SHORTCUT(__cudaUnregisterFatBinary) { return 1; }

/* Its handle points to the wrapper's address, and to whether it is relocatable. */
SHORTCUT(__cudaRegisterFatBinary) {
    long *binary = calloc(2, sizeof *binary);
    return *binary = words[0], *result = (long)binary, 1;
}

SHORTCUT(__cudaRegisterFunction) {
    Symbol *symbol = malloc(sizeof *symbol);
    *symbol = (Symbol){words[1], words[0], words[3], latest_symbol};
    while (!__atomic_compare_exchange_n(&latest_symbol, &symbol->earlier, symbol, 0, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {}
    return 1;
}

SHORTCUT(__cudaRegisterVar) { return warpglass___cudaRegisterFunction(words, result); }

/* A dim3 is passed in two words. */
SHORTCUT(__cudaPushCallConfiguration) {
    return memcpy(configurations[nested++ % MOST_NESTED_LAUNCHES], words, sizeof *configurations), 1;
}

SHORTCUT(__cudaPopCallConfiguration) {
    if (!nested) return 0;
    long *pushed = configurations[--nested % MOST_NESTED_LAUNCHES];
    memcpy((void *)words[0], pushed, 12), memcpy((void *)words[1], pushed + 2, 12);
    return *(long *)words[2] = pushed[4], *(long *)words[3] = pushed[5], 1;
}

static int (*take_gil)(void), (*run_python)(const char *, void *), (*is_initialized)(void);
static void (*give_gil)(int), (*fetch_error)(void **, void **, void **), (*restore_error)(void *, void *, void *);
static int (*raise_later)(pthread_t, void *);
static pid_t owner;
static pthread_once_t once = PTHREAD_ONCE_INIT;

static void fail(const char *reason, const char *detail) {
    fflush(stdout);
    fprintf(stderr, "warpglass: %s%s\n", reason, detail);
    _exit(2);
}

static void finish(void) {
    if (getpid() == owner && warpglass_process.finish && !warpglass_process.is_closed && is_initialized())
        warpglass_process.finish();
}

/* A script may have set PYTHONPATH anew. Python joins the command through a folder in it, and has yet to read it. */
__attribute__((constructor)) static void restore_python_path(void) {
    char *startup = getenv("WARPGLASS_STARTUP"), *path = getenv("PYTHONPATH") ?: "", *both;
    if (startup && !strstr(path, startup) && asprintf(&both, "%s%s%s", startup, *path ? ":" : "", path) > 0)
        setenv("PYTHONPATH", both, 1), free(both);
}

#define PYTHON(name) dlsym(RTLD_DEFAULT, name)

static void find_python(void) {
    int is_embedded = !PYTHON("Py_IsInitialized");
    const char *library = getenv("WARPGLASS_LIBPYTHON"), *program = getenv("WARPGLASS_PYTHON");
    if (is_embedded && !(library && program))
        fail("this program is linked with Warpglass's CUDA; put `warpglass run` before it", "");
    if (is_embedded && !dlopen(library, RTLD_NOW | RTLD_GLOBAL))
        fail("an executable needs Python as a shared library; install it, or pass the sources. ", dlerror());
    take_gil = PYTHON("PyGILState_Ensure"), give_gil = PYTHON("PyGILState_Release");
    fetch_error = PYTHON("PyErr_Fetch"), restore_error = PYTHON("PyErr_Restore");
    run_python = PYTHON("PyRun_SimpleStringFlags"), is_initialized = PYTHON("Py_IsInitialized");
    raise_later = PYTHON("PyThreadState_SetAsyncExc");
    if (is_embedded) {
        void *(*widen)(const char *, void *) = PYTHON("Py_DecodeLocale");
        ((void (*)(void *))PYTHON("Py_SetProgramName"))(widen(program, 0));
        ((void (*)(int))PYTHON("Py_InitializeEx"))(0);
        ((void *(*)(void))PYTHON("PyEval_SaveThread"))();
    }
}

/* Python calls this once its own libraries are loaded, so that they are still whole when `finish` runs. */
void warpglass_finish_at_exit(void) { pthread_once(&once, find_python), owner = getpid(), atexit(finish); }

/* This is sys.excepthook while a refusal waits to be raised, which would interrupt a hook that is written in Python. */
void warpglass_uncaught(void *show, void *kind, void *error, void *frames) {
    raise_later(pthread_self(), 0);
    ((void *(*)(void *, void *))PYTHON("PyObject_CallOneArg"))(show, frames);
}

long warpglass_gate(ARGUMENTS(long, double)) {
    Slot *slot = (union { double bits; Slot *slot; }){f7}.slot;
    long words[] = {a0, a1, a2, a3, a4, a5}, result = 0;
    void **callback = &slot->callbacks[thread.is_dry], *type, *value, *traceback;
    if (slot->shortcut && slot->shortcut(words, &result)) return result;
    if (*callback == SKIPPED) return thread.stopped &= ~STOPPED_AT_CONTEXT, 0;
    pthread_once(&once, find_python);
    __atomic_add_fetch(&warpglass_process.calls, 1, __ATOMIC_SEQ_CST);
    /* A destructor may call CUDA after Python has shut down, or while an exception is on its way up. */
    if (!warpglass_process.is_closed && is_initialized()) {
        int gil = take_gil();
        fetch_error(&type, &value, &traceback);
        if (thread.exception) raise_later(pthread_self(), 0); /* it is meant for the caller, not for the callback */
        if (!warpglass_process.resolve) run_python("__import__('warpglass.programs.member').programs.member.serve()", 0);
        if (!warpglass_process.resolve) fail("this Python cannot give the GPU to a program; install Warpglass in it", "");
        if (!*callback) *callback = warpglass_process.resolve(slot->name, thread.is_dry);
        thread.caller = __builtin_return_address(0);
        if (*callback && *callback != SKIPPED) result = ((long (*)(ARGUMENTS(long, double)))*callback)(ARGUMENTS(, ));
        if (!*callback) result = 999; /* cudaErrorUnknown: an interrupt came before the function was found */
        if (thread.exception) raise_later(pthread_self(), thread.exception);
        restore_error(type, value, traceback);
        give_gil(gil);
    }
    __atomic_sub_fetch(&warpglass_process.calls, 1, __ATOMIC_SEQ_CST);
    return result;
}
