// Checks that a thread's registers survive whatever is done to it meanwhile. It needs a `require` to call.
#ifdef __aarch64__
#include <sys/auxv.h>

// Any system call clears all but the lowest 128 bits of these.
static void keep_scalable_vectors(long rounds) {
    if (!(getauxval(AT_HWCAP) & HWCAP_SVE)) return;
    long damage;
    asm volatile(".arch_extension sve; index z1.b, #1, #1; ptrue p1.b\n"
                 "1: sub %1, %1, #1; cbnz %1, 1b\n"
                 "index z2.b, #1, #1; ptrue p0.b; cmpeq p2.b, p1/z, z1.b, z2.b; cntp %0, p0, p2.b; decb %0"
                 : "=&r"(damage), "+r"(rounds)
                 :
                 : "v1", "v2", "p0", "p1", "p2", "cc");
    require(damage == 0, "scalable vector registers");
}
#endif

static void keep_registers(long rounds) {
    static volatile double step = 0.25;
    double sum = 0, each = step;
    for (int i = 0; i < 100000; i++) sum += each;
    require(sum == 25000, "vector registers");
    // The carry flag, scratch registers and the red zone must all survive being borrowed.
    long damage;
#ifdef __aarch64__
    keep_scalable_vectors(rounds);
    // x8 gets the number of restart_syscall, as in a thread that has lately been stopped in a sleep.
    asm volatile(".irp n, 0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 16, 17; mov x\\n, #\\n + 120; .endr; cmp xzr, xzr\n"
                 "1: sub %1, %1, #1; cbnz %1, 1b\n"
                 "mov %0, #-1527; adc %0, %0, xzr\n"
                 ".irp n, 0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 16, 17; add %0, %0, x\\n; .endr"
                 : "=&r"(damage), "+r"(rounds)
                 :
                 : "x0", "x1", "x2", "x3", "x4", "x5", "x8", "x9", "x10", "x11", "x16", "x17", "cc");
#else
    asm volatile("lea -256(%%rsp), %%rsp; movq $77, -8(%%rsp); movq $78, -128(%%rsp)\n"
                 "mov $1, %%r8d; mov $2, %%r9d; mov $3, %%r10d; mov $4, %%r11d; mov $5, %%esi; mov $6, %%edi\n"
                 "mov $7, %%edx; mov $8, %%ebx; mov $-192, %%rax; stc\n"
                 "1: dec %%rcx; jnz 1b\n"
                 "adc %%r8, %%rax; add %%r9, %%rax; add %%r10, %%rax; add %%r11, %%rax; add %%rsi, %%rax\n"
                 "add %%rdi, %%rax; add %%rdx, %%rax; add %%rbx, %%rax; add -8(%%rsp), %%rax; add -128(%%rsp), %%rax\n"
                 "lea 256(%%rsp), %%rsp"
                 : "=&a"(damage), "+c"(rounds)
                 :
                 : "r8", "r9", "r10", "r11", "rsi", "rdi", "rdx", "rbx", "cc", "memory");
#endif
    require(damage == 0, "registers, flags or red zone");
}
