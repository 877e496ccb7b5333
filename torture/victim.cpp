// A program that notices being harmed. Usage: victim SEED LIBRARY [THREADS DEPTH MAPPINGS]
//
// Prints `READY <pid>`. Answers each line on standard input with `OK <n>` once every worker has made progress,
// where n counts the times that epoll_wait has failed with EINTR although no handler ran.
// Prints `BAD <reason>` and exits on any other damage.
#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <linux/futex.h>
#include <mutex>
#include <new>
#include <poll.h>
#include <shared_mutex>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

static unsigned first_seed;
static const char *library;
static std::atomic<long> stray_interruptions;
static int work_pipe[2];
// Descriptors and mappings come and go in some steps; an answer is given only between them.
static std::shared_mutex quiet;

static void require(bool holds, const char *reason) {
    if (holds) return;
    dprintf(STDOUT_FILENO, "BAD %s (errno %d)\n", reason, errno);
    _exit(1);
}

#include "registers.h"

static double now() {
    timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void churn_heap() {
    constexpr int SLOTS = 64;
    static thread_local unsigned char *blocks[SLOTS];
    static thread_local size_t sizes[SLOTS];
    static thread_local unsigned seed = first_seed;
    for (int slot = 0; slot < SLOTS; slot++) {
        for (size_t i = 0; i < sizes[slot]; i += 61) require(blocks[slot][i] == slot, "heap contents");
        size_t size = sizes[slot] = 1 + rand_r(&seed) % (slot ? 2000 : 400000);
        errno = EDOM;
        if (slot % 4) free(blocks[slot]);
        require(errno == EDOM, "errno across free");
        void *block = slot % 4 == 0   ? realloc(blocks[slot], size)
                      : slot % 4 == 1 ? malloc(size)
                      : slot % 4 == 2 ? calloc(1, size)
                                      : aligned_alloc(64, (size + 63) & ~size_t(63));
        require(block != nullptr, "allocation failed");
        blocks[slot] = (unsigned char *)memset(block, slot, size);
    }
    static volatile size_t impossible = size_t(1) << 60;
    errno = 0;
    void *volatile nothing = malloc(impossible);
    require(nothing == nullptr && errno == ENOMEM, "errno of a failed malloc");
}

// Spends nearly all its time in the first bytes of malloc and free, where a patch could cut an instruction.
static void spin_in_allocator() {
    for (int i = 0; i < 20000; i++) {
        void *volatile block = malloc(24);
        free(block);
    }
}

static void map_pages() {
    char *pages = (char *)mmap(nullptr, 1 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(pages != MAP_FAILED && pages[4096] == 0, "mmap");
    pages[0] = 7;
    pages = (char *)mremap(pages, 1 << 20, 2 << 20, MREMAP_MAYMOVE);
    require(pages != MAP_FAILED && pages[0] == 7 && munmap(pages, 2 << 20) == 0, "mremap and munmap");
    require(mmap(nullptr, 1 << 20, PROT_READ, MAP_PRIVATE, -1, 0) == MAP_FAILED && errno == EBADF, "errno of mmap");
}

static void compute() { keep_registers(100000); }

static void allocate_once() {
    void *volatile block = malloc(100000);
    free(block);
}

static void throw_through_new() {
    static volatile size_t sizes[] = {size_t(1) << 46, size_t(1) << 62};
    delete[] static_cast<char *volatile>(new char[300000]);
    for (size_t size : sizes) {
        try {
            char *volatile block = new char[size];
            delete[] block;
        } catch (const std::bad_alloc &) {
        }
    }
}

static void start_thread() { std::thread(allocate_once).join(); }

static void collect(pid_t child, const char *reason) {
    int status;
    require(child > 0 && waitpid(child, &status, 0) == child && status == 42 << 8, reason);
}

static void fork_child() {
    pid_t child = fork();
    if (child == 0) {
        for (int i = 0; i < 20; i++) allocate_once();
        _exit(42);
    }
    collect(child, "forked child");
}

static void vfork_and_exec() {
    pid_t child = vfork();
    if (child == 0) {
        execl("/bin/sh", "sh", "-c", "exit 42", nullptr);
        _exit(1);
    }
    collect(child, "vforked child");
}

static void load_library() {
    std::shared_lock lock(quiet);
    void *handle = dlopen(library, RTLD_NOW);
    require(handle != nullptr, "dlopen");
    require(((int (*)(int))dlsym(handle, "triple"))(14) == 42 && dlclose(handle) == 0, "a loaded library");
}

// The workers below block the timer signal, so only a tracer could cut their waits short.
static void sleep_undisturbed() {
    timespec length = {0, 5000000};
    double began = now();
    require(nanosleep(&length, nullptr) == 0 && now() - began >= 0.005, "nanosleep");
}

static void wait_on_futex() {
    static int word;
    timespec length = {0, 5000000};
    require(syscall(SYS_futex, &word, FUTEX_WAIT_PRIVATE, 0, &length) == -1 && errno == ETIMEDOUT, "futex");
}

static void wait_in_epoll() {
    static int descriptor = epoll_create1(EPOLL_CLOEXEC);
    epoll_event event;
    int result = epoll_wait(descriptor, &event, 1, 5);
    require(result == 0 || errno == EINTR, "epoll_wait");
    stray_interruptions += result != 0;
}

static void wait_with_other_mask() {
    sigset_t mask;
    sigfillset(&mask);
    timespec length = {0, 5000000};
    require(ppoll(nullptr, 0, &length, &mask) == 0, "ppoll");
}

static void write_pipe() {
    static long next;
    require(write(work_pipe[1], &next, sizeof next) == sizeof next, "write");
    next++;
    usleep(2000);
}

static void read_pipe() {
    static long expected;
    long number;
    require(read(work_pipe[0], &number, sizeof number) == sizeof number && number == expected++, "read");
}

static struct Worker {
    void (*step)();
    bool takes_signals;
    std::atomic<long> steps;
} workers[] = {
    {churn_heap, true, 0},     {churn_heap, true, 0},         {spin_in_allocator, true, 0}, {map_pages, true, 0},
    {compute, true, 0},        {throw_through_new, true, 0},  {start_thread, true, 0},      {fork_child, true, 0},
    {vfork_and_exec, true, 0}, {load_library, true, 0},       {sleep_undisturbed, false, 0}, {wait_on_futex, false, 0},
    {wait_in_epoll, false, 0}, {wait_with_other_mask, false, 0}, {write_pipe, false, 0},    {read_pipe, false, 0},
};

static void set_mask(bool takes_signals) {
    sigset_t alarm;
    sigemptyset(&alarm);
    if (!takes_signals) sigaddset(&alarm, SIGALRM);
    pthread_sigmask(SIG_SETMASK, &alarm, nullptr);
}

static void work(Worker *worker) {
    constexpr size_t STACK = 1 << 17;
    stack_t alternate = {mmap(nullptr, STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0, STACK};
    sigaltstack(&alternate, nullptr);
    set_mask(worker->takes_signals);
    for (;;) {
        worker->step();
        sigset_t mask;
        pthread_sigmask(SIG_BLOCK, nullptr, &mask);
        require(sigismember(&mask, SIGALRM) != worker->takes_signals && !sigismember(&mask, SIGUSR1), "signal mask");
        if (++worker->steps % 2 == 0) usleep(3000);
    }
}

// Lingers, so that threads are often stopped inside it, and goes through probes of its own.
static void on_timer(int) {
    int saved = errno;
    munmap(mmap(nullptr, 1 << 20, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 1 << 20);
    for (double until = now() + 0.0002; now() < until;) {
    }
    errno = saved;
}

// Among hundreds of threads that all churn, only one whose blocks survive is sure to be sampled.
static void reserve_more() {
    void *volatile block = malloc(16 << 20);
    require(block != nullptr, "reservation");
}

__attribute__((noipa)) static void descend(int depth, void (*at_bottom)()) {
    volatile char frame[200] = {};
    if (depth) descend(depth - 1, at_bottom);
    for (; !depth; usleep(200000)) at_bottom();
    frame[0] = frame[1];
}

static void grow_large(int threads, int depth, int mappings) {
    for (int i = 0; i < threads; i++) std::thread(descend, i ? 1 : depth, i ? allocate_once : reserve_more).detach();
    char *pages = (char *)mmap(nullptr, mappings * 4096L, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (int i = 0; i < mappings; i += 2) require(mprotect(pages + i * 4096L, 4096, PROT_NONE) == 0, "mprotect");
}

static void await_progress() {
    double deadline = now() + 30;
    for (Worker &worker : workers)
        for (long seen = worker.steps; worker.steps == seen; usleep(200)) require(now() < deadline, "a worker hangs");
}

int main(int argc, char **argv) {
    first_seed = atoi(argv[1]);
    library = argv[2];
    require(pipe(work_pipe) == 0, "pipe");
    set_mask(false);
    struct sigaction action = {};
    action.sa_handler = on_timer;
    action.sa_flags = SA_RESTART | SA_ONSTACK;
    sigaction(SIGALRM, &action, nullptr);
    itimerval often = {{0, 2000}, {0, 2000}};
    setitimer(ITIMER_REAL, &often, nullptr);
    if (argc == 6) grow_large(atoi(argv[3]), atoi(argv[4]), atoi(argv[5]));
    for (Worker &worker : workers) std::thread(work, &worker).detach();
    await_progress();
    dprintf(STDOUT_FILENO, "READY %d\n", getpid());

    for (char line[64]; fgets(line, sizeof line, stdin);) {
        std::unique_lock lock(quiet, std::defer_lock);
        await_progress();
        // After `hold`, descriptors and code stay as they are until the next line.
        if (!strcmp(line, "hold\n")) lock.lock();
        dprintf(STDOUT_FILENO, "OK %ld\n", stray_interruptions.load());
        if (lock) require(fgets(line, sizeof line, stdin), "input ended while holding");
    }
    require(feof(stdin), "read was interrupted");
    _exit(0);
}
