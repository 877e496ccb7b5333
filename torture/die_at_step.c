/* Preloaded into memattach, kills it just before its DIE_AT_STEP-th action on the target:
 * a ptrace request, or a write to the target's memory or to the shared file.
 * Seizing, interrupting and reading, which repeat for each thread, count only now and then. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/ptrace.h>
#include <unistd.h>

#ifdef __x86_64__
#define READ_REGISTERS PTRACE_GETREGS
#else
#define READ_REGISTERS PTRACE_GETREGSET
#endif

static void step(void) {
    static atomic_int steps;
    if (++steps == atoi(getenv("DIE_AT_STEP"))) kill(getpid(), SIGKILL);
}

long ptrace(enum __ptrace_request request, ...) {
    va_list arguments;
    va_start(arguments, request);
    pid_t pid = va_arg(arguments, pid_t);
    void *address = va_arg(arguments, void *), *data = va_arg(arguments, void *);
    va_end(arguments);
    static atomic_int repeats;
    int is_per_thread = request == PTRACE_SEIZE || request == PTRACE_INTERRUPT || request == PTRACE_DETACH ||
                        request == PTRACE_PEEKDATA || request == READ_REGISTERS;
    if (!is_per_thread || repeats++ % 5 == 0) step();
    return ((long (*)(int, pid_t, void *, void *))dlsym(RTLD_NEXT, "ptrace"))(request, pid, address, data);
}

ssize_t pwrite64(int descriptor, const void *bytes, size_t length, off64_t at) {
    step();
    return ((ssize_t(*)(int, const void *, size_t, off64_t))dlsym(RTLD_NEXT, "pwrite64"))(descriptor, bytes, length, at);
}
