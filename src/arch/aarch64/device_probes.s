// The probes for GPU memory, which `probes.s` places in its text.
//
// Each puts what happened in w1, the address in x2, the size in x3, a stream, context or handle in x4 and the device
// in x5, and calls `device_event`. Those of PyTorch, which throws, are gone from the stack before their function runs.

// For driver calls that store a new block's address through their first argument, and take its size second.
.set OUT_OF_MEMORY, 2
.macro TAKE_BEGIN name, what
    ENTRY \name
    OPEN_FRAME x1
    bl \name\()_resume
    stur x0, [x29, #RESULT]
.if \what != {DEVICE_TAKE_PINNED} && \what != {DEVICE_TAKE_MANAGED}
    cmp w0, #OUT_OF_MEMORY
    b.eq 1f
.endif
    cbnz w0, end_take
1:  mov w11, #\what
    bl describe_take
.endm

.macro TAKE_END name
    adr x12, \name\()_resume
    b report_take
    RESUME \name
.endm

.macro TAKE name, what
    TAKE_BEGIN \name, \what
    TAKE_END \name
.endm

// Calls a routine that makes an event of the arguments, and then goes on with those as they were.
.macro OBSERVE name, describe
    adr x11, \describe
    adr x12, \name\()_resume
    b observe
    RESUME \name
.endm

.macro NOTE name, what
    ENTRY \name
    mov w13, #\what
    OBSERVE \name, describe_note
.endm

.macro DEVICE_PROBES
    TAKE cu_alloc, {DEVICE_TAKE}
    TAKE cu_managed, {DEVICE_TAKE_MANAGED}
    TAKE cu_pooled, {DEVICE_TAKE_POOLED}
    TAKE cu_pinned, {DEVICE_TAKE_PINNED}

    TAKE_BEGIN cu_pitched, {DEVICE_TAKE}
    ldur x3, [x29, #THIRD]      // the width of a row, times their number
    cmp w1, #{DEVICE_REFUSED}
    b.eq 3f
    ldur x3, [x29, #SECOND]     // as the driver has padded it
    ldr x3, [x3]
3:  ldur x9, [x29, #FOURTH]
    mul x3, x3, x9
    TAKE_END cu_pitched

    TAKE_BEGIN cu_create, {DEVICE_CREATE}
    ldur x9, [x29, #THIRD]
    ldp w9, w10, [x9, #8]
    mov w5, #{DEVICE_HOST}
    cmp w9, #1                  // whether its location is a device
    csel w5, w10, w5, eq
    TAKE_END cu_create

    NOTE cu_free, {DEVICE_GIVE_BACK}
    NOTE cu_release, {DEVICE_RELEASE}
    NOTE cu_map, {DEVICE_MAP}
    NOTE cu_unmap, {DEVICE_UNMAP}
    NOTE cu_destroy, {DEVICE_END_CONTEXT}
    NOTE cu_reset, {DEVICE_END_PRIMARY}

// Only its last release ends a device's primary context.
    ENTRY cu_let_go
    OPEN_FRAME xzr
    bl cu_let_go_resume
    stur x0, [x29, #RESULT]
    cbnz w0, end_take
    UNLESS_LISTENING end_take
    ldur w0, [x29, #FIRST]
    add x1, x29, #FOURTH        // its flags
    add x2, x29, #CLAIMED       // whether it is active
    ldr x9, primary_state
    blr x9
    ldur w9, [x29, #CLAIMED]
    orr w9, w9, w0
    cbnz w9, end_take
    mov w1, #{DEVICE_END_PRIMARY}
    ldur w2, [x29, #FIRST]
    TAKE_END cu_let_go

    ENTRY torch_trace
    cmp w1, #{DEVICE_OOM}       // later actions, such as annotations, change no memory
    b.hi torch_trace_resume
    OBSERVE torch_trace, describe_trace

// Without the symbol of `record_trace`, these two stand in. A device comes as its type, 1 for CUDA, and then its index.
    ENTRY torch_usage
    and w9, w4, #0xff
    cmp w9, #1
    b.ne torch_usage_resume
    OBSERVE torch_usage, describe_usage

    ENTRY torch_oom
    and w9, w3, #0xff
    cmp w9, #1
    b.ne torch_oom_resume
    OBSERVE torch_oom, describe_oom

describe_note:
    mov x4, x3
    mov x3, x1
    mov x2, x0
    mov w1, w13
    b device_event
describe_trace:
    cmp w1, #{DEVICE_SNAPSHOT}  // always said to be on device 0, so tell whose allocator it is
    csel x2, x0, x2, eq
    b device_event
describe_usage:
    lsr w5, w4, #8
    mov x4, #0
    mov x2, x0
    cmp x1, #0
    cneg x3, x1, lt
    cset w1, lt
    b device_event
describe_oom:
    lsr w5, w3, #8
    mov x4, #0
    mov x3, x0
    mov x2, #0
    mov w1, #{DEVICE_OOM}
    b device_event

// Calls the routine at x11 inside a frame, and then jumps to x12. A trampoline page needs no landing pads.
observe:
    OPEN_FRAME xzr
    stur x12, [x29, #RESULT]
    SAVE
    blr x11
    RESTORE
    ldur x12, [x29, #RESULT]
    LEAVE
    br x12

// Makes the event of the frame's driver call, which is w11 if it has succeeded.
// The two calls for the thread's context and device only read the thread's own state.
describe_take:
    mov x9, #{DEVICE_UNKNOWN}
    stp xzr, x9, [sp, #-32]!
    stp x11, x30, [sp, #16]
    UNLESS_LISTENING 1f
    ldr x9, current_context
    cbz x9, 1f
    mov x0, sp
    blr x9
    add x0, sp, #8
    ldr x9, current_device
    blr x9
    cbz w0, 1f
    mov x9, #{DEVICE_UNKNOWN}
    str x9, [sp, #8]
1:  ldp x1, x30, [sp, #16]
    ldp x4, x5, [sp], #32
    ldur x3, [x29, #REQUESTED]
    ldur w9, [x29, #RESULT]
    cbnz w9, 2f
    ldur x2, [x29, #FIRST]
    ldr x2, [x2]
    ret
2:  mov w1, #{DEVICE_REFUSED}
    mov x2, #0
    ret

report_take:
    bl device_event
end_take:
    ldur x0, [x29, #RESULT]
    LEAVE
    ret

// Every event is queued. The thread first waits for its stack to be taken, unless those are being thinned out.
// x12 tells the probe. Changes x0 to x8.
device_event:
    UNLESS_LISTENING 4f
    ldr x0, channel
    ldr x11, [x0, #{DEVICE_GAP}]
    add x9, x0, #{DEVICE_COUNTDOWN}
    mov w1, w1
    cbz w1, 1f
    cmp w1, #{DEVICE_TAKE_POOLED}
    b.eq 1f
    cmp w1, #{DEVICE_GIVE_BACK}
    b.hs 3f
    cmp w1, #{DEVICE_FREE_COMPLETED}
    b.eq 3f
    b.hi 2f
    cbz x11, 2f
    b 3f
1:  cbz x11, 2f
    CHARGE x3
    b.hs 3f
2:  stp x3, x9, [x29, #REQUESTED]
    stur x1, [x29, #FOURTH]
    mov x11, x2
    CALL report

3:  add x9, x0, #{DEVICE_EVENT_COUNT}
    ATOMIC_ADD x, x9, #1        // a reader that sees any of the slot overwritten sees this count too
    sub x9, x16, #1
    and x9, x9, #{DEVICE_SLOTS} - 1
    AT x11, x0, {DEVICE_EVENTS}
    add x11, x11, x9, lsl #6
    and x5, x5, #0xff
    mrs x10, tpidr_el0
    stp x1, x2, [x11, #8]
    stp x3, x4, [x11, #24]
    stp x5, x10, [x11, #40]
    stlr x16, [x11]             // the number comes after the content
    cmp w1, #{DEVICE_OOM}
    b.ne 4f
    add x13, x0, #{CUDA_OOM_PULSE}
    b await_release
4:  ret
.endm
