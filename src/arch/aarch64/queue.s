// Lets a sampled thread copy its own stacks into a slot, and go on. This is a part of `probes.s`.
//
// Only the kernel reads the target's memory, so a stale pointer cannot fault. Only registers and our own stack say where
// to write, since the channel may change at any time. At any doubt the slot is given up, and the thread waits as usual.
//
// x6   the bytes of stack to copy        x14  the thread state, or 0       x25  the next piece's entry
// w7   the thread's ID                   x15  its permit, and then whether x26  the start of the last piece
// x11  the slot's number                      it still lacks its own code  x27  the end of that
// x12  the code objects found            x23  the slot                     x28  the next frame
// x13  the frames that may still come    x24  where the next copy goes

.set MEAN, 8            // on the stack, beside the return address

// x9 = the word at the offset that this field of the channel has.
.macro LOAD_FIELD base, field
    ldrb w9, [x19, #\field]
    ldr x9, [\base, x9]
.endm

// x1 = a copy of the frame at x28.
.macro COPY_FRAME
    lsr x9, x28, #57
    cbnz x9, give_up_slot
    sub x9, x28, x29
    sub x9, x9, #16
    subs x10, x6, #{FRAME_COPY}
    b.lo 21f
    cmp x9, x10
    b.hi 21f
    add x1, x23, x9
    add x1, x1, #{SLOT_DATA}
    b 24f
21: cmp x28, x26
    b.lo 22f
    add x9, x28, #{FRAME_COPY}
    cmp x9, x27
    b.ls 23f
22: add x9, x23, #{SLOT_PIECES} + 16 * {MOST_PIECES}
    cmp x25, x9
    b.hs give_up_slot
    ldrb w10, [x19, #{CHAIN_WORDS_BEFORE}]
    lsl x10, x10, #3
    and x9, x28, #4095          // the page before may not be mapped
    cmp x10, x9
    csel x10, x9, x10, hi
    sub x26, x28, x10
    add x27, x28, #{FRAME_COPY}
    add x9, x10, #{FRAME_COPY}
    mov x3, x25
    stp x26, x9, [x25], #16
    mov x4, #1
    bl copy_pieces
    b.ne give_up_slot
23: add x1, x24, x28
    sub x1, x1, x27
24:
.endm

.macro QUEUE
// Has the kernel copy the x4 pieces that x3 lists, of x9 bytes in all, to x24, and moves that on.
// The condition `eq` holds if all of them were copied. Changes x0 to x2, x5, x8 and x10.
copy_pieces:
    add x10, x24, x9
    sub x10, x10, x23
    mov x0, #{SLOT_DATA_END}
    cmp x10, x0
    b.hi 1f
    stp x24, x9, [sp, #-16]!
    mov w0, w7
    mov x1, sp
    mov x2, #1
    mov x5, #0
    SYSTEM_CALL {SYS_PROCESS_VM_READV}
    add sp, sp, #16
    add x24, x24, x9
    cmp x0, x9
1:  ret

// Takes what `report` has in x19 to x22, and keeps only those. x0 is 0 unless the sample is queued.
queue_sample:
    add x9, x19, #{QUEUE_OPEN}
    ldar x9, [x9]               // before the variates and the offsets of the frame chain
    ldr x10, [x19, #{LOADER_EVENTS}]
    add x10, x10, #1
    cmp x9, x10
    b.ne not_queued
    cmp x20, #{FREED}
    b.ls not_queued
    ldp x9, x11, [x29, #REQUESTED]
    cbz x9, not_queued
    adr x9, posix_memalign_resume       // a tensor, whose module is looked up while the thread stands still
    cmp x9, x21
    b.eq not_queued
    ldr x9, rows
    sub x11, x11, x9
    lsr x9, x11, #{ROW_BITS} + {ROW_SIZE_BITS}
    cbnz x9, not_queued
    AT x9, x19, {MEANS}
    ldr x12, [x9, x11]
    cbz x12, not_queued
    lsr x11, x11, #{ROW_SIZE_BITS}
    AT x15, x19, {PERMITS}
    mov x9, #{PERMIT_SIZE}
    madd x15, x11, x9, x15
    add x9, x15, #{PERMIT_THREAD_POINTER}
    ldar x9, [x9]               // before the rest of the permit
    mrs x10, tpidr_el0
    cmp x9, x10
    b.ne not_queued
    ldr x6, [x15, #{PERMIT_STACK_TOP}]
    sub x6, x6, x29
    sub x6, x6, #16
    mov x9, #{SLOT_DATA_END} - {SLOT_DATA} - {STATE_COPY}
    cmp x6, x9
    b.hi not_queued

    mov x11, #0
    add x9, x19, #{SLOT_STATES}
    mov w10, #{MAILBOX_CLAIMED}
1:  EXCHANGE_IF w, x9, wzr, w10, 2f     // our writes come after the recorder's reads of the last sample
    b 3f
2:  add x9, x9, #4
    add x11, x11, #1
    ldr x13, [x19, #{USABLE_SLOTS}]
    cmp x11, x13
    b.hs not_queued
    cmp x11, #{SLOT_COUNT}
    b.lo 1b
not_queued:
    mov x0, #0
    ret

3:  stp x30, x12, [sp, #-16]!
    AT x23, x19, {SLOTS}
    add x23, x23, x11, lsl #{SLOT_SIZE_BITS}
    bl describe_call
    mov w7, w0
    ldr w9, [x15, #{PERMIT_TID}]        // a new thread may have an old one's pointer
    cmp w7, w9
    b.ne give_up_slot
    ldr x14, [x15, #{PERMIT_THREAD_STATE}]
    ldr w15, [x15, #{PERMIT_NEEDS_OWN_CODE}]
    mov x12, #0
    mov x13, #{MOST_FRAMES}

    add x3, x23, #{SLOT_PIECES}
    add x24, x23, #{SLOT_DATA}
    mov x25, x3
    add x9, x29, #16
    stp x9, x6, [x25], #16
    mov x9, x6
    mov x4, #1
    cbz x14, 1f
    mov x10, #{STATE_COPY}
    stp x14, x10, [x25], #16
    add x9, x9, x10
    mov x4, #2
1:  bl copy_pieces
    b.ne give_up_slot
    cbz x14, watch_block

    // Python knows a thread by its `pthread_t`, which lies less than a page below the thread pointer.
    sub x1, x24, #{STATE_COPY}
    LOAD_FIELD x1, {CHAIN_THREAD_ID}
    mrs x10, tpidr_el0
    sub x9, x10, x9
    lsr x9, x9, #12
    cbnz x9, give_up_slot
    LOAD_FIELD x1, {CHAIN_THREAD_FRAME}
    mov x28, x9
    mov x26, #0
    mov x27, #0
    ldrb w9, [x19, #{CHAIN_CFRAME_FRAME}]
    cbz w9, 1f
    COPY_FRAME
    sub x1, x1, #1
    LOAD_FIELD x1, {CHAIN_CFRAME_FRAME}
    mov x28, x9

1:  cbz x28, 3f
    subs x13, x13, #1
    b.mi give_up_slot
    COPY_FRAME
    LOAD_FIELD x1, {CHAIN_PREVIOUS}
    mov x28, x9
    ldrb w9, [x19, #{CHAIN_OWNER}]
    cbz w9, 2f
    ldrb w9, [x1, x9]
    cmp w9, #{FIRST_INTERNAL_OWNER}
    b.hs 1b
2:  LOAD_FIELD x1, {CHAIN_CODE}
    and x9, x9, #~{REFERENCE_TAGS}
    add x0, x23, x12, lsl #4
    str x9, [x0, #{SLOT_CODES}]
    mov x9, #{CODE_COPY}
    str x9, [x0, #{SLOT_CODES} + 8]
    add x12, x12, #1
    b 1b

    // A code object may be gone before the recorder looks, so it must have read every one already.
3:  cbz x12, give_up_slot
    mov x9, #{CODE_COPY}
    mul x9, x9, x12
    add x3, x23, #{SLOT_CODES}
    mov x4, x12
    mov x26, x24
    bl copy_pieces
    b.ne give_up_slot
    CONSTANT x5, {TABLE_HASH}
    AT x4, x19, {KNOWN_CODE}
1:  ldr x2, [x3], #16
    mul x2, x2, x5
    lsr x10, x2, #64 - {KNOWN_CODE_BITS}
.set field, {CHAIN_IDENTITY}
.rept {IDENTITY_COUNT}
    LOAD_FIELD x26, field
    eor x2, x2, x9
    mul x2, x2, x5
.set field, field + 1
.endr
    ldr x9, [x4, x10, lsl #3]   // a single word, and nothing else is read on the strength of it
    eor x9, x9, x2
    cmp x9, #1
    b.ls 2f
    eor x10, x10, #1
    ldr x9, [x4, x10, lsl #3]
    eor x9, x9, x2
    cmp x9, #1
    b.hi give_up_slot
2:  bic w15, w15, w9
    add x26, x26, #{CODE_COPY}
    cmp x26, x24
    b.lo 1b
    cbnz w15, give_up_slot

// The block may be freed at once, so it enters the table now. If it is there already, the recorder must sort that out.
watch_block:
    lsr w5, w20, #{FILTER_SHIFT}
    and w5, w5, #{FILTER_SIZE} - 1
    AT x4, x19, {FILTER}
    add x4, x4, x5
    ldrb w9, [x4]
    cmp w9, #{MOST_QUEUED_IN_FILTER}
    b.hs give_up_slot
    CONSTANT x9, {TABLE_HASH}
    mul x9, x9, x20
    lsr x2, x9, #64 - {TABLE_BITS}
    add x3, x2, #{TABLE_WINDOW}
    AT x1, x19, {TABLE}
    mov x10, x2
1:  ldr x9, [x1, x10, lsl #3]
    cmp x9, x20
    b.eq give_up_slot
    add x10, x10, #1
    cmp x10, x3
    b.lo 1b
1:  add x9, x1, x2, lsl #3
    EXCHANGE_IF x, x9, xzr, x20, 2f
    b 3f
2:  add x2, x2, #1
    cmp x2, x3
    b.lo 1b
give_up_slot:
    add x9, x19, #{SLOT_STATES}
    add x9, x9, x11, lsl #2
    mov w10, #{MAILBOX_FREE}
    stlr w10, [x9]              // after our writes, which could otherwise land in the next user's sample
    mov x0, #0
    b 9f
3:  ATOMIC_ADD w, x4, #1, b
    orr w5, w5, #{IS_IN_FILTER}
    AT x9, x19, {LINKS}
    str w5, [x9, x2, lsl #2]
    str x2, [x23, #{SLOT_ENTRY}]
    sub x9, x25, x23
    sub x9, x9, #{SLOT_PIECES}
    lsr x9, x9, #4
    str x9, [x23, #{SLOT_PIECE_COUNT}]
    str x12, [x23, #{SLOT_CODE_COUNT}]

    add x9, x19, #{QUEUED_COUNT}
    ATOMIC_ADD x, x9, #1
    sub x10, x16, #1
    str x10, [x23, #{SLOT_NUMBER}]
    and x10, x10, #{VARIATE_COUNT} - 1
    AT x9, x19, {VARIATES}
    ldr w9, [x9, x10, lsl #2]
    ldr x10, [sp, #MEAN]
    str x10, [x23, #{NEXT_COUNTDOWN}]
    mul x9, x9, x10
    lsr x9, x9, #{VARIATE_SHIFT}
    ldur x10, [x29, #COUNTDOWN]
    str x9, [x10]

    // The frees so far go with the sample, so that the recorder counts both in their order.
    add x9, x19, #{FREED_LIST}
1:  ldr w10, [x9]
    EXCHANGE_IF w, x9, w10, wzr, 1b
    str x10, [x23, #{SLOT_FREED_BEFORE}]
    add x9, x19, #{SLOT_STATES}
    add x9, x9, x11, lsl #2
    mov w10, #{READY}
    EXCHANGE_IF w, x9, #{MAILBOX_CLAIMED}, w10, 1f      // this publishes the slot, with what the kernel has copied
1:  ldr x9, [x19, #{RINGING_SLOT}]
    cmp x11, x9
    b.ne 4f
    add x0, x19, #{DOORBELL}
    bl ring
4:  mov x0, #1
9:  ldr x30, [sp], #16
    ret
.endm
