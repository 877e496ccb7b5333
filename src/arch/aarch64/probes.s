// The probes. This text is data to memattach: `probe/trampoline.rs` copies it into the target and fills in the blanks.
//
// A probe starts where its function would, so the arguments are in x0 to x8, and x9 to x17 are spare. Unless its
// comment says otherwise, a routine here changes only the spare ones. A system call changes only x0.
// NAME_resume is the blank that receives the function's displaced instruction and the jump back.
// Nothing here touches errno, the vector registers or the signal mask, and nothing takes a lock.

// A function that has signed its return address enters one instruction earlier. NAME_resume then signs it anew.
.macro ENTRY name
    hint #29                    // autiasp
\name\()_entry:
.endm

.macro RESUME name
\name\()_resume:
    .fill {RESUME_SIZE}, 1, 0
.endm

// For a probe that has no frame.
.macro CALL routine
    str x30, [sp, #-16]!
    bl \routine
    ldr x30, [sp], #16
.endm

.macro SYSTEM_CALL number
    mov x8, #\number
    svc #0
.endm

// The top byte of a pointer may hold a tag, which is no part of the address.
.macro UNTAG to, pointer
    and \to, \pointer, #(1 << 56) - 1
.endm

// x9 = this thread's row of countdowns. Changes x10.
.macro ROW
    mrs x9, tpidr_el0
    CONSTANT x10, 0x9e3779b9
    mul w9, w9, w10
    lsr w9, w9, #32 - {ROW_BITS}
    ldr x10, rows
    add x9, x10, x9, lsl #{ROW_SIZE_BITS}
.endm

// x9 = the countdown for a heap block of this size. Changes x10 and x11.
.macro HEAP_COUNTDOWN size
    orr x11, \size, #512
    clz x11, x11
    mov x10, #63 - 8
    sub x11, x10, x11
    lsr x11, x11, #1
    mov x10, #{LAST_HEAP_COLUMN}
    cmp x11, x10
    csel x11, x10, x11, hi
    ROW
    add x9, x9, x11, lsl #3
.endm

// Takes the size off the countdown at x9. The condition `lo` holds if it ran out. Changes x10.
// It needs no barrier: the row is the thread's own, and a lost update only moves a sample.
.macro CHARGE size
    ldr x10, [x9]
    subs x10, x10, \size
    str x10, [x9]
.endm

// w9 is 0 unless a sampled block may start at the address. Changes x10.
// The byte was set before the block was returned, and the program's own hand-over of the block orders this load.
.macro FILTER address32
    ldr w10, filter_mask
    and w9, w10, \address32, lsr #{FILTER_SHIFT}
    ldr x10, filter
    ldrb w9, [x10, x9]
.endm

// Goes to the label unless a recorder listens and the program is not tearing down. Changes x9 and x10.
// A stale switch does no harm, since the tables are unmapped only in a stop that finds no thread in a probe.
.macro UNLESS_LISTENING label
    ldr x9, state
    ldr x10, [x9, #{SWITCH}]
    cbz x10, \label
    ldr x9, [x9, #{TEARDOWN_FLAG}]
    cbz x9, 91f
    ldr x9, [x9]
    cbnz x9, \label
91:
.endm

// A frame lets us see the result, and shows the recorder that samples inside the call are nested.
.set COUNTDOWN, -8  // the countdown that ran out, or 0
.set REQUESTED, -16
.set FOURTH, -24
.set CLAIMED, -32   // the table entry of the block being resized, or 0
.set FIRST, -40
.set SECOND, -48
.set THIRD, -56
.set RESULT, -64
.macro OPEN_FRAME size
    stp x29, x30, [sp, #-16]!
    mov x29, sp
    stp xzr, x2, [sp, #RESULT]!
    stp x1, x0, [x29, #SECOND]
    stp xzr, x3, [x29, #CLAIMED]
    stp \size, xzr, [x29, #REQUESTED]
.endm

.macro LEAVE
    mov sp, x29
    ldp x29, x30, [sp], #16
.endm

.macro CLOSE_FRAME name, address=x0
    mov x11, \address
    adr x12, \name\()_resume
    b close_frame
.endm

// Reports a call that is no sample, by its first argument, and waits. The recorder's answer is left in CLAIMED.
.macro ASK name
    adr x12, \name\()_resume
    bl ask
.endm

.macro ALLOCATE name, size, counter
    OPEN_FRAME \size
    bl \counter
    bl \name\()_resume
    CLOSE_FRAME \name
.endm

// The old block leaves the table before the call, since its address may be reused at once.
.macro RESIZE name, address, address32, slot, size, counter
    OPEN_FRAME \size
    FILTER \address32
    cbz w9, 1f
    mov x11, \address
    bl claim
    stur x11, [x29, #CLAIMED]
1:  bl \counter
    bl \name\()_resume
    ldur x12, [x29, #\slot]
    bl settle_old_block
    CLOSE_FRAME \name
.endm

.macro FREE name, address, address32, ends_python=0
    ENTRY \name
.if \ends_python
    ldr x9, teardown
    ldr x9, [x9]
    cbnz x9, 2f
.endif
    FILTER \address32
    cbnz w9, 1f
    RESUME \name
1:  mov x11, \address
    CALL note_free
    b \name\()_resume
.if \ends_python
2:  mov x11, #2
    CALL announce_end
    b \name\()_resume
.endif
.endm

// For functions that only differ in which argument is the size.
.macro SIMPLE name, size
    ENTRY \name
    ALLOCATE \name, \size, count_heap
    RESUME \name
.endm

// One of CPython's allocator tables. Its functions take a context first, and pass large requests to malloc.
.macro PYTHON domain, ends_python
    ENTRY \domain\()_malloc
    ldr x9, python_limit
    cmp x1, x9
    b.hi \domain\()_malloc_resume
    ROW
    add x9, x9, #8 * {PYTHON_COLUMN}
    CHARGE x1
    b.lo 1f
    RESUME \domain\()_malloc
1:  OPEN_FRAME x1
    stur x9, [x29, #COUNTDOWN]
    bl \domain\()_malloc_resume
    CLOSE_FRAME \domain\()_malloc

    ENTRY \domain\()_calloc
    mul x11, x1, x2
    ldr x9, python_limit
    cmp x11, x9
    b.ls 1f
    RESUME \domain\()_calloc
1:  ALLOCATE \domain\()_calloc, x11, count_python

    ENTRY \domain\()_realloc
    ldr x9, python_limit
    cmp x2, x9
    b.hi 4f
    RESIZE \domain\()_realloc, x1, w1, SECOND, x2, count_python
    // No frame here: the new block is malloc's to count.
4:  FILTER w1
    cbz w9, \domain\()_realloc_resume
    mov x11, x1
    CALL note_free
    RESUME \domain\()_realloc

    FREE \domain\()_free, x1, w1, \ends_python
.endm

.macro SWITCH_OFF name
    ldr x9, state
    mov x11, #1
    str x11, [x9, #{FILTERED}]
    ldr x10, [x9, #{SWITCH}]
    cbz x10, \name\()_resume
    ldr x10, channel
    str x11, [x10, #{SANDBOXED}]
    dmb ish                     // the recorder must find the reason once it finds the switch off
    str xzr, [x9, #{SWITCH}]
    RESUME \name
.endm

.macro SAVE
    stp x0, x1, [sp, #-80]!
    stp x2, x3, [sp, #16]
    stp x4, x5, [sp, #32]
    stp x6, x7, [sp, #48]
    stp x8, x30, [sp, #64]
.endm

.macro RESTORE
    ldp x8, x30, [sp, #64]
    ldp x6, x7, [sp, #48]
    ldp x4, x5, [sp, #32]
    ldp x2, x3, [sp, #16]
    ldp x0, x1, [sp], #80
.endm

// Reports a call whose first argument starts with a prefix, as the start or end of a section.
// The row of countdowns stands in for the size.
.macro MARK name, prefix, returns_answer=0
    ENTRY \name
    cbz x0, \name\()_resume
    adr x11, \prefix
    CALL compare_with_prefix
    cbnz w9, \name\()_resume
    ROW
    OPEN_FRAME x9
    stur x1, [x29, #FOURTH]
    ASK \name
.if \returns_answer
    ldur x0, [x29, #CLAIMED]
    LEAVE
    ret
.else
    LEAVE
.endif
    RESUME \name
.endm

    BEGIN_PROBE_TEXT
    .balign 64

// A countdown that runs out wraps to a huge value, and so rests until the recorder answers.
    ENTRY malloc
    cmp x0, #1023
    b.hi 1f
    ROW
    CHARGE x0
    b.lo 2f
    RESUME malloc
1:  HEAP_COUNTDOWN x0
    CHARGE x0
    b.hs malloc_resume
2:  OPEN_FRAME x0
    stur x9, [x29, #COUNTDOWN]
    bl malloc_resume
    CLOSE_FRAME malloc

    FREE free, x0, w0

    ENTRY calloc
    mul x11, x0, x1
    ALLOCATE calloc, x11, count_heap
    RESUME calloc

    ENTRY realloc
    RESIZE realloc, x0, w0, FIRST, x1, count_heap
    RESUME realloc

    SIMPLE memalign, x1
    SIMPLE aligned_alloc, x1
    SIMPLE valloc, x0
    SIMPLE pvalloc, x0

    ENTRY posix_memalign
    OPEN_FRAME x2
    bl count_heap
    bl posix_memalign_resume
    mov x11, #0
    cbnz w0, 1f
    ldur x11, [x29, #FIRST]
    ldr x11, [x11]
1:  CLOSE_FRAME posix_memalign, x11
    RESUME posix_memalign

// No exception may cross our frame, so a sampled call goes to the twin that cannot throw.
    ENTRY new
    lsr x9, x0, #47
    cbnz x9, new_resume         // bound to fail, and the twin may call back
    HEAP_COUNTDOWN x0
    CHARGE x0
    b.lo 1f
    RESUME new
1:  OPEN_FRAME x0
    stur x9, [x29, #COUNTDOWN]
    ldr x9, nothrow_new
    blr x9
    mov x11, x0
    adr x12, new_resume
    bl report
    ldp x1, x9, [x29, #SECOND]
    LEAVE
    cbz x0, 2f
    ret
2:  mov x0, x9
    b new_resume

    ENTRY mmap
    OPEN_FRAME x1
    tst w3, #{MAP_FIXED}
    b.eq 1f
    bl note_unmap               // whatever was there is replaced
1:  tst w3, #{MAP_ANONYMOUS}
    b.eq 2f
    tst w3, #{MAP_STACK}
    b.ne 2f
    bl check_for_allocator
    b.lo 3f
2:  bl count_mapping
3:  bl mmap_resume
    bl note_result
    CLOSE_FRAME mmap
    RESUME mmap

// While a section has a large block that is not yet full, the recorder gets a last look at its pages.
    ENTRY munmap
    lsr x9, x1, #20
    cbz x9, 1f
    ldr x9, channel
    ldr x9, [x9, #{WEIGHS_UNMAPS}]
    cbz x9, 1f
    OPEN_FRAME x1
    ASK munmap
    LEAVE
1:  CALL note_unmap
    RESUME munmap

    ENTRY mremap
    OPEN_FRAME x2
    bl check_for_allocator
    b.lo 1f
    bl count_mapping
1:  bl mremap_resume
    cmn x0, #1
    b.eq 2f
    ldp x13, x12, [x29, #SECOND]
    mov x11, #0
    bl note_change
    bl note_result
2:  CLOSE_FRAME mremap
    RESUME mremap

    PYTHON mem, 0
    PYTHON object, 1

// pymalloc's arenas are counted object by object, so the mmap inside must not count.
// Smaller requests are stacks for Python frames, which do.
    ENTRY arena
    cmp x1, #256 * 1024
    b.lo arena_resume
    OPEN_FRAME x1
    ROW
    stur x9, [x29, #FIRST]
    mrs x10, tpidr_el0
    str x10, [x9, #8 * {IN_ARENA_COLUMN}]
    bl arena_resume
    ldur x9, [x29, #FIRST]
    str xzr, [x9, #8 * {IN_ARENA_COLUMN}]
    LEAVE
    ret
    RESUME arena

// The loader's hook is an empty function, and its callers may know that it changes no register but x16 and x17.
    ENTRY loader
    ldr x16, state
    ldr x16, [x16, #{SWITCH}]
    cbz x16, loader_resume
    str x9, [sp, #-16]!
    ldr x9, channel
    add x9, x9, #{LOADER_EVENTS}
    ATOMIC_ADD x, x9, #1
    ldr x9, [sp], #16
    RESUME loader

// What exit handlers free was still held when the program ended.
    ENTRY exit
    mov x11, #1
    CALL announce_end
    RESUME exit

// A new seccomp filter might kill for the calls that `report` makes.
    ENTRY prctl
    cmp w0, #{PR_SET_SECCOMP}
    b.ne prctl_resume
    SWITCH_OFF prctl

    ENTRY syscall
    cmp w0, #{SYS_PRCTL}
    b.ne 1f
    cmp w1, #{PR_SET_SECCOMP}
    b.eq 2f
1:  cmp w0, #{SYS_SECCOMP}
    b.ne syscall_resume
    cmp w1, #1                  // the operations above only ask
    b.hi syscall_resume
2:  SWITCH_OFF syscall

// Gives the recorder the time to become this thread's tracer, so that it sees the new program start.
// A forked child does this too, although its other probes are off.
    ENTRY execve
    ldr x9, state
    ldr x9, [x9, #{FILTERED}]
    cbnz x9, execve_resume
    ldr x12, channel
    ldr x9, [x12, #{FOLLOWS_EXEC}]
    cbz x9, execve_resume
    SAVE
    mov x11, x0
    SYSTEM_CALL {SYS_GETTID}
    mov w14, w0
    add x13, x12, #{EXEC_TID}
    EXCHANGE_IF w, x13, wzr, w14, 1f
    str x11, [x12, #{EXEC_PATH}]    // the recorder reads this first, and the barrier has put it after the ID
    add x0, x12, #{DOORBELL}
    bl ring
    mov x15, #20                // as many more waits, if the recorder shows that it is only slow
2:  ldr x11, [x12, #{FOLLOWS_EXEC}]
    bl await_change
    ldr x9, [x12, #{FOLLOWS_EXEC}]
    cmp x9, x11
    b.eq 3f
    ldr w9, [x13]
    cmp w9, w14
    b.ne 3f
    subs x15, x15, #1
    b.ne 2b
3:  EXCHANGE_IF w, x13, w14, wzr, 1f
    str xzr, [x12, #{FOLLOWS_EXEC}] // nobody answered
1:  RESTORE
    RESUME execve

// For the Python package. `a64l` itself would stop at the bracket and return 0, as this does without an answer.
    MARK a64l, section_prefix, 1
// pytest keeps the name of the running test in the environment.
    MARK setenv, test_prefix
    MARK putenv, test_prefix
    MARK unsetenv, test_prefix
    MARK_PREFIXES
    .balign 4

// w9 is 0 if the string at x0 starts with the one at x11. No byte is read beyond the first that differs.
compare_with_prefix:
    mov x12, x0
1:  ldrb w9, [x11], #1
    cbz w9, 2f
    ldrb w10, [x12], #1
    cmp w9, w10
    b.eq 1b
2:  ret

// Probes for GPU memory: see `device_probes.s`.
    DEVICE_PROBES

// Switches the probes off for the reason in x11, and waits while the recorder accounts for what is in memory.
announce_end:
    ldr x9, state
    ldr x10, [x9, #{SWITCH}]
    cbz x10, 1f
    SAVE
    ldr x12, channel
    str x11, [x12, #{EXITED}]
    dmb ish                     // the recorder must find the reason once it finds the switch off
    str xzr, [x9, #{SWITCH}]
    add x13, x12, #{PULSE}
    bl await_release
    mov x9, #1
    str x9, [x12, #{LEFT}]
    dmb ish                     // and it must find that we have left before it finds anything torn down
    RESTORE
1:  ret

// Waits for as long as the word at x13 keeps changing and is not 0. Changes x0 to x8, and keeps x12.
await_release:
    mov x11, x30
1:  mov x15, #{MOST_SILENT_WAITS}
2:  ldar w14, [x13]             // what the program does next comes after the recorder's reading
    cbz w14, 3f
    bl await_change
    ldr w9, [x13]
    cmp w9, w14
    b.ne 1b
    subs x15, x15, #1
    b.ne 2b
    str wzr, [x13]              // the recorder is gone, so no other thread is to wait
3:  ret x11

// Waits until the word at x13 is not w14, but not for long. Changes x0 to x10.
await_change:
    CALL read_clock
    CONSTANT x10, {LAST_PATIENCE_NS}
    add x9, x9, x10
// The same, until the time in x9. That is absolute, so that signals cannot prolong the wait.
await_change_until:
    CONSTANT x0, 1000000000
    udiv x10, x9, x0
    msub x9, x10, x0, x9
    stp x10, x9, [sp, #-16]!
1:  ldr w9, [x13]
    cmp w9, w14
    b.ne 2f
    mov x0, x13
    mov x1, #{FUTEX_WAIT_BITSET}
    mov w2, w14
    mov x3, sp
    mov w5, #-1
    SYSTEM_CALL {SYS_FUTEX}
    cbz x0, 1b
    cmn x0, #{EINTR}
    b.eq 1b
2:  add sp, sp, #16
    ret

// Rings the doorbell at x0. Changes x0 to x8, x16 and x17.
ring:
    ATOMIC_ADD w, x0, #1
    mov x1, #{FUTEX_WAKE}
    mov x2, #1
    SYSTEM_CALL {SYS_FUTEX}
    ret

// x9 = the monotonic clock in nanoseconds. Changes x0 to x10.
read_clock:
    sub sp, sp, #16
    mov x0, #{CLOCK_MONOTONIC}
    mov x1, sp
    SYSTEM_CALL {SYS_CLOCK_GETTIME}
    ldp x9, x10, [sp], #16
    CONSTANT x0, 1000000000
    madd x9, x9, x0, x10
    ret

// These three charge the frame's request to a countdown, and note in the frame if it ran out.
count_heap:
    ldur x12, [x29, #REQUESTED]
    HEAP_COUNTDOWN x12
    b charge
count_mapping:
    ldur x12, [x29, #REQUESTED]
    ROW
    add x9, x9, #8 * {MAPPING_COLUMN}
    lsr x10, x12, #20
    cbz x10, charge
    add x9, x9, #8
    b charge
count_python:
    ldur x12, [x29, #REQUESTED]
    ROW
    add x9, x9, #8 * {PYTHON_COLUMN}
charge:
    CHARGE x12
    b.hs 1f
    stur x9, [x29, #COUNTDOWN]
1:  ret

// The condition `lo` holds if the frame's mapping is an allocator's own.
check_for_allocator:
    ROW
    ldr x9, [x9, #8 * {IN_ARENA_COLUMN}]
    mrs x10, tpidr_el0
    sub x9, x9, x10
    cmp x9, #1
    b.lo 2f
    ldr x11, [x29, #8]
    ldr x12, state
    add x12, x12, #{ALLOCATOR_CODE}
    mov x13, #{ALLOCATOR_CODE_COUNT}
1:  ldp x9, x10, [x12], #16
    sub x9, x11, x9
    cmp x9, x10
    b.lo 2f
    sub x13, x13, #1
    cbnz x13, 1b
2:  ret

// Takes the block at x11 out of the table. x11 = its entry, or 0 if it was not sampled.
claim:
    UNTAG x12, x11
    cmp x12, #{FREED}
    b.ls 2f
    UNLESS_LISTENING 2f
    CONSTANT x9, {TABLE_HASH}
    mul x9, x9, x12
    lsr x9, x9, #64 - {TABLE_BITS}
    ldr x11, channel
    AT x11, x11, {TABLE}
    add x11, x11, x9, lsl #3
    add x10, x11, #8 * {TABLE_WINDOW}
1:  ldr x9, [x11]               // ordered as the filter's byte is
    cmp x9, x12
    b.eq 3f
    add x11, x11, #8
    cmp x11, x10
    b.lo 1b
2:  mov x11, #0
    ret
3:  mov x9, #{FREED}
    EXCHANGE_IF x, x11, x12, x9, 2b
    ret

// Tells the recorder that the block at x11 is being freed, if it was sampled.
note_free:
    CALL claim
    cbnz x11, retire
    ret

// After a resizing call that has returned x0, decides what becomes of the frame's claimed block at x12.
settle_old_block:
    ldur x11, [x29, #CLAIMED]
    cbz x11, 1f
    UNLESS_LISTENING 1f         // the table may have been unmapped during the call
    cbnz x0, retire
    ldur x9, [x29, #REQUESTED]
    cbz x9, retire
    UNTAG x12, x12
    str x12, [x11]              // the call failed, so the block lives on
1:  ret

// Pushes the entry at x11 onto the list of freed ones.
retire:
    ldr x12, channel
    AT x9, x12, {TABLE}
    sub x11, x11, x9
    lsr x11, x11, #3
    AT x13, x12, {LINKS}
    add x13, x13, x11, lsl #2
    // An address is soon reused, and each free of it would take the slow way until the recorder had looked.
    ldr w14, [x13]
    tst w14, #{IS_IN_FILTER}
    b.eq 1f
    and w14, w14, #{FILTER_SIZE} - 1
    AT x9, x12, {FILTER}
    add x9, x9, x14
    ATOMIC_ADD w, x9, #0xff, b
1:  add w11, w11, #1
    add x9, x12, #{FREED_LIST}
2:  ldr w14, [x9]
    str w14, [x13]
    EXCHANGE_IF w, x9, w14, w11, 2b     // this publishes the link
    ret

// Queues the frame's new mapping at x0, unless the call failed.
note_result:
    cmn x0, #1
    b.eq 1f
    mov x11, #1
    mov x12, x0
    ldur x13, [x29, #REQUESTED]
    b note_change
// Queues the end of the x1 bytes mapped at x0.
note_unmap:
    mov x11, #0
    mov x12, x0
    mov x13, x1
// Queues the end of the x13 bytes mapped at x12, or with x11 = 1 their beginning.
note_change:
    UNLESS_LISTENING 1f
    ldr x10, channel
    add x9, x10, #{CHANGE_COUNT}
    ATOMIC_ADD x, x9, #1        // a reader that sees any of the slot overwritten sees this count too
    sub x9, x16, #1
    and x9, x9, #{CHANGE_SLOTS} - 1
    AT x10, x10, {CHANGES}
    add x10, x10, x9, lsl #5
    UNTAG x12, x12
    stp x12, x13, [x10, #8]
    str x11, [x10, #24]
    stlr x16, [x10]             // the number comes after the content
1:  ret

// Ends a probe that has a frame, and first reports the block at x11 for the probe at x12 if it is a sample.
close_frame:
    ldur x9, [x29, #COUNTDOWN]
    cbz x9, 1f
    bl report
1:  LEAVE
    ret

// Fills the mailbox or slot at x23 from what `report` is given. w0 = the thread's ID. Changes x8 to x10.
describe_call:
    adr x9, state - {TRAMPOLINE_STATE}
    sub x9, x21, x9
    str w9, [x23, #{PROBE}]
    str x20, [x23, #{ADDRESS}]
    ldp x9, x10, [x29, #REQUESTED]
    str x9, [x23, #{REQUESTED}]
    str x10, [x23, #{COUNTDOWN_ADDRESS}]
    ldur x9, [x29, #FOURTH]
    str x9, [x23, #{MMAP_FLAGS}]
    mrs x9, tpidr_el0
    str x9, [x23, #{THREAD_POINTER}]
    ldp x9, x10, [x29]
    add x0, x29, #16
    stp x10, x0, [x23, #{REGISTERS}]
    str x9, [x23, #{REGISTERS} + 16]
    SYSTEM_CALL {SYS_GETTID}
    str w0, [x23, #{TID}]
    ret

// Samples that do not wait: see `queue.s`.
    QUEUE

ask:
    add x9, x29, #CLAIMED
    stur x9, [x29, #COUNTDOWN]
    mov x11, x0
// Queues the frame's sample, or else hands it to the recorder and waits until that has copied the stack.
// x11 is the block, and x12 tells the probe. Inside, those are x20 and x21, x19 is the channel, and x22 is the time.
report:
    UNLESS_LISTENING 9f
    ldr x10, channel
    ldr x9, [x10, #{SAMPLING}]
    cbz x9, 9f
    SAVE
    stp x19, x20, [sp, #-80]!
    stp x21, x22, [sp, #16]
    stp x23, x24, [sp, #32]
    stp x25, x26, [sp, #48]
    stp x27, x28, [sp, #64]
    mov x19, x10
    UNTAG x20, x11
    mov x21, x12
    bl read_clock
    mov x22, x9
    bl queue_sample
    mov x24, x0
    cbnz x24, 5f

    AT x11, x19, {MAILBOXES}
    mov x12, #0
    mov w9, #{MAILBOX_CLAIMED}
1:  mov x10, #{MAILBOX_SIZE}
    madd x23, x12, x10, x11
    EXCHANGE_IF w, x23, wzr, w9, 2f     // our writes come after the last user's reads
    b 3f
2:  add x12, x12, #1
    cmp x12, #{MAILBOX_COUNT}
    b.lo 1b
    add x9, x19, #{MISSED}
    ATOMIC_ADD x, x9, #1
    b 8f

3:  cmp x12, #{FEW_MAILBOXES}
    b.lo 3f
    mov x9, #1
    str x9, [x19, #{CROWDED}]
3:  bl describe_call

    // A wrong processor only costs time.
    add x0, x23, #{PROCESSOR}
    mov x1, #0
    SYSTEM_CALL {SYS_GETCPU}
    ldr w9, [x23, #{PROCESSOR}]
    and w9, w9, #{PROCESSORS} - 1
    str w9, [x23, #{PROCESSOR}]
    AT x0, x19, {PROCESSOR_DOORBELLS}
    add x0, x0, x9, lsl #2
    ldr w9, [x0]
    cbnz w9, 3f
    add x0, x19, #{DOORBELL}
3:  mov w14, #{READY}
    stlr w14, [x23]             // after the mailbox's content, and after the stack and frames that will be read
    bl ring

    CONSTANT x9, {PATIENCE_NS}
    ldr x10, [x19, #{EXTRA_PATIENCE_NS}]
    add x9, x9, x10
    add x9, x9, x22
    mov x13, x23
    bl await_change_until
    mov w9, #{ABANDONED}
    EXCHANGE_IF w, x23, w14, w9, 4f
    str xzr, [x19, #{SAMPLING}]
    b 5f

4:  ldar w9, [x23]              // before the answer is read, and before the block can be freed
    cmp w9, #{ANSWERED}
    b.ne 8f                     // a new recorder has replaced the channel
    ldr x9, [x23, #{NEXT_COUNTDOWN}]
    ldur x10, [x29, #COUNTDOWN]
    str x9, [x10]
    mov w9, #{MAILBOX_FREE}
    stlr w9, [x23]              // after the answer is read

5:  bl read_clock
    subs x11, x9, x22
    b.ls 8f
    add x9, x19, #{WAITED_NS}
    ATOMIC_ADD x, x9, x11
    cbz x24, 6f
    add x9, x19, #{QUEUED_NS}
    ATOMIC_ADD x, x9, x11
6:  clz x10, x11
    add x9, x19, #{WAIT_HISTOGRAM} + 8 * 63
    sub x9, x9, x10, lsl #3
    ATOMIC_ADD x, x9, #1
    ldr x9, [x19, #{LONGEST_WAIT_NS}]
    cmp x11, x9
    b.ls 8f
    str x11, [x19, #{LONGEST_WAIT_NS}]

8:  ldp x27, x28, [sp, #64]
    ldp x25, x26, [sp, #48]
    ldp x23, x24, [sp, #32]
    ldp x21, x22, [sp, #16]
    ldp x19, x20, [sp], #80
    RESTORE
9:  ret

    END_PROBE_TEXT 0
