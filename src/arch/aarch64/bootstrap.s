// Runs on one borrowed thread to map the probes' memory; `bootstrap.rs` prepares the stack.
// It needs no tracer: if memattach dies, it finishes and returns the thread to where it was.
//
// x9 points to the list of calls and x10 to the signal frame. Nothing here changes the flags.

.pushsection .rodata.memattach_bootstrap_text, "a"
.balign 4
.globl memattach_bootstrap_text
.hidden memattach_bootstrap_text
memattach_bootstrap_text:
    svc #0                      // blocks all signals
    mov x0, sp
    mov x1, #{MEMFD_FLAGS}
    mov x8, #{SYS_MEMFD_CREATE}
    svc #0
    mov x4, x0                  // the descriptor is the fifth argument of every mmap
1:  tbnz x0, #63, 2f
    ldp x8, x0, [x9], #16
    cbz x8, 2f
    ldp x1, x2, [x9], #16
    ldp x3, x5, [x9], #16
    svc #0
    b 1b
2:  mov x0, x4
    mov x8, #{SYS_CLOSE}
    svc #0
    mov x0, #{SIG_SETMASK}
    add x1, x10, #{SIGNAL_MASK}
    mov x2, #0
    mov x3, #8
    mov x8, #{SYS_RT_SIGPROCMASK}
    svc #0
    mov sp, x10
    ldrb w9, [sp, #{RESUMES_WAIT}]
    cbnz w9, 3f
    mov x8, #{SYS_RT_SIGRETURN}
    svc #0
    // That would end a timed wait. `restart_syscall` takes no argument, so x0 is free to jump through.
3:  ldp x1, x2, [sp, #{REGISTERS} + 8 * 1]
    ldp x3, x4, [sp, #{REGISTERS} + 8 * 3]
    ldr x5, [sp, #{REGISTERS} + 8 * 5]
    ldr x9, [sp, #{REGISTERS} + 8 * 9]
    ldr x10, [sp, #{REGISTERS} + 8 * 10]
    ldr x0, [sp, #{REGISTERS} + 8 * 32]
    ldr x8, [sp, #{REGISTERS} + 8 * 31]
    mov sp, x8
    mov x8, #{SYS_RESTART_SYSCALL}
    ret x0                      // unlike `br`, it needs no landing pad
.org memattach_bootstrap_text + {SIZE}
.popsection
