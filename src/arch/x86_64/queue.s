// Lets a sampled thread copy its own stacks into a slot, and go on. This is a part of `probes.s`.
//
// Only the kernel reads the target's memory, so a stale pointer cannot fault. Only registers and our own stack say where
// to write, since the channel may change at any time. At any doubt the slot is given up, and the thread waits as usual.

.set LOCALS, 48
.set MEAN, 0
.set THREAD_STATE, 8
.set DEPTH, 16          // the bytes of stack to copy
.set OWN_TID, 24
.set LACKS_OWN_CODE, 28
.set SLOT_NUMBER, 32
.set CODES_FOUND, 40
.set FRAMES_LEFT, LOCALS
.set BLOCK, LOCALS + 8

// rsi = a copy of the frame at rdx. r14 and r15 are the bounds of the last piece, and r13 is the next piece's entry.
.macro COPY_FRAME
    mov rax, rdx
    shr rax, 57
    jnz give_up_slot
    lea rax, [rdx - 16]
    sub rax, rbp
    mov rcx, [rsp + DEPTH]
    sub rcx, {FRAME_COPY}
    jb 21f
    cmp rax, rcx
    ja 21f
    lea rsi, [rbx + rax + {SLOT_DATA}]
    jmp 24f
21: cmp rdx, r14
    jb 22f
    lea rax, [rdx + {FRAME_COPY}]
    cmp rax, r15
    jbe 23f
22: lea rax, [rbx + {SLOT_PIECES} + 16 * {MOST_PIECES}]
    cmp r13, rax
    jae give_up_slot
    movzx ecx, byte ptr [r8 + {CHAIN_WORDS_BEFORE}]
    shl ecx, 3
    mov eax, edx
    and eax, 4095               // the page before may not be mapped
    cmp ecx, eax
    cmova ecx, eax
    mov r14, rdx
    sub r14, rcx
    lea r15, [rdx + {FRAME_COPY}]
    lea r9, [rcx + {FRAME_COPY}]
    mov [r13], r14
    mov [r13 + 8], r9
    mov r10, r13
    add r13, 16
    mov ecx, 1
    call copy_pieces
    jne give_up_slot
23: lea rsi, [r12 + rdx]
    sub rsi, r15
24:
.endm

.macro QUEUE
// Has the kernel copy the rcx pieces that r10 lists, of r9 bytes in all, to r12, and moves that on.
// Sets the zero flag if all of them were copied. Keeps rdx and r8.
copy_pieces:
    lea rax, [r12 + r9]
    sub rax, rbx
    cmp rax, {SLOT_DATA_END}
    ja 1f
    mov edi, [rsp + 8 + OWN_TID]
    push rdx
    push r8
    push r9
    push r12
    mov rsi, rsp
    mov edx, 1
    mov r8, rcx
    xor r9d, r9d
    mov eax, {SYS_PROCESS_VM_READV}
    syscall
    pop r12
    pop r9
    pop r8
    pop rdx
    add r12, r9
    cmp rax, r9
1:  ret

// Takes what `report` takes, and the channel in r8, and keeps those. Sets the zero flag unless the sample is queued.
queue_sample:
    mov rax, [r8 + {LOADER_EVENTS}]
    inc rax
    cmp rax, [r8 + {QUEUE_OPEN}]
    jne not_queued
    cmp r11, {FREED}
    jbe not_queued
    cmp qword ptr [rbp - REQUESTED], 0
    je not_queued
    lea rax, [rip + posix_memalign_resume]      // a tensor, whose module is looked up while the thread stands still
    cmp rax, rcx
    je not_queued
    mov rax, [rbp - COUNTDOWN]
    sub rax, [rip + rows]
    cmp rax, 1 << ({ROW_BITS} + {ROW_SIZE_BITS})
    jae not_queued
    mov rdx, [r8 + rax + {MEANS}]
    test rdx, rdx
    jz not_queued
    shr eax, {ROW_SIZE_BITS}
    imul eax, eax, {PERMIT_SIZE}
    lea r10, [r8 + rax + {PERMITS}]
    mov rax, fs:[0]
    cmp rax, [r10 + {PERMIT_THREAD_POINTER}]
    jne not_queued
    mov rsi, [r10 + {PERMIT_STACK_TOP}]
    sub rsi, rbp
    sub rsi, 16
    cmp rsi, {SLOT_DATA_END} - {SLOT_DATA} - {STATE_COPY}
    ja not_queued

    xor edi, edi
    mov r9d, {MAILBOX_CLAIMED}
1:  xor eax, eax
    cmp [r8 + 4 * rdi + {SLOT_STATES}], eax
    jne 2f
    lock cmpxchg [r8 + 4 * rdi + {SLOT_STATES}], r9d
    je 3f
2:  inc edi
    cmp rdi, [r8 + {USABLE_SLOTS}]
    jae not_queued
    cmp edi, {SLOT_COUNT}
    jb 1b
not_queued:
    xor eax, eax
    ret

3:
.irp register, rbx, r12, r13, r14, r15, rcx, r11
    push \register
.endr
    push {MOST_FRAMES}
    push 0
    push rdi
    push 0
    push rsi
    push [r10 + {PERMIT_THREAD_STATE}]
    push rdx
    shl edi, {SLOT_SIZE_BITS}
    lea r9, [r8 + rdi + {SLOTS}]
    DESCRIBE_CALL
    mov [rsp + OWN_TID], eax
    mov ecx, [r10 + {PERMIT_NEEDS_OWN_CODE}]
    mov [rsp + LACKS_OWN_CODE], ecx
    cmp eax, [r10 + {PERMIT_TID}]       // a new thread may have an old one's pointer
    jne give_up_slot

    lea r10, [rbx + {SLOT_PIECES}]
    lea r13, [r10 + 16]
    lea r12, [rbx + {SLOT_DATA}]
    lea rax, [rbp + 16]
    mov r9, [rsp + DEPTH]
    mov [r10], rax
    mov [r10 + 8], r9
    mov ecx, 1
    mov rax, [rsp + THREAD_STATE]
    test rax, rax
    jz 1f
    mov [r13], rax
    mov qword ptr [r13 + 8], {STATE_COPY}
    add r13, 16
    add r9, {STATE_COPY}
    inc ecx
1:  call copy_pieces
    jne give_up_slot
    cmp qword ptr [rsp + THREAD_STATE], 0
    je watch_block

    movzx eax, byte ptr [r8 + {CHAIN_THREAD_ID}]
    mov rax, [r12 + rax - {STATE_COPY}]
    cmp rax, fs:[0]
    jne give_up_slot
    movzx eax, byte ptr [r8 + {CHAIN_THREAD_FRAME}]
    mov rdx, [r12 + rax - {STATE_COPY}]
    xor r14d, r14d
    xor r15d, r15d
    cmp byte ptr [r8 + {CHAIN_CFRAME_FRAME}], 0
    je 1f
    COPY_FRAME
    movzx eax, byte ptr [r8 + {CHAIN_CFRAME_FRAME}]
    mov rdx, [rsi + rax - 1]

1:  test rdx, rdx
    jz 3f
    dec qword ptr [rsp + FRAMES_LEFT]
    js give_up_slot
    COPY_FRAME
    movzx eax, byte ptr [r8 + {CHAIN_PREVIOUS}]
    mov rdx, [rsi + rax]
    movzx eax, byte ptr [r8 + {CHAIN_OWNER}]
    test eax, eax
    jz 2f
    cmp byte ptr [rsi + rax], {FIRST_INTERNAL_OWNER}
    jae 1b
2:  movzx eax, byte ptr [r8 + {CHAIN_CODE}]
    mov rax, [rsi + rax]
    and rax, ~{REFERENCE_TAGS}
    imul rcx, [rsp + CODES_FOUND], 16
    mov [rbx + rcx + {SLOT_CODES}], rax
    mov qword ptr [rbx + rcx + {SLOT_CODES} + 8], {CODE_COPY}
    inc qword ptr [rsp + CODES_FOUND]
    jmp 1b

    // A code object may be gone before the recorder looks, so it must have read every one already.
3:  mov rcx, [rsp + CODES_FOUND]
    test rcx, rcx
    jz give_up_slot
    imul r9, rcx, {CODE_COPY}
    lea r10, [rbx + {SLOT_CODES}]
    mov r14, r12
    call copy_pieces
    jne give_up_slot
    movabs r9, {TABLE_HASH}
1:  mov rdx, [r10]
    imul rdx, r9
    mov rcx, rdx
    shr rcx, 64 - {KNOWN_CODE_BITS}
.set field, {CHAIN_IDENTITY}
.rept {IDENTITY_COUNT}
    movzx eax, byte ptr [r8 + field]
    xor rdx, [r14 + rax]
    imul rdx, r9
.set field, field + 1
.endr
    mov rax, [r8 + 8 * rcx + {KNOWN_CODE}]
    xor rax, rdx
    cmp rax, 1
    jbe 2f
    xor ecx, 1
    mov rax, [r8 + 8 * rcx + {KNOWN_CODE}]
    xor rax, rdx
    cmp rax, 1
    ja give_up_slot
2:  not eax
    and [rsp + LACKS_OWN_CODE], eax
    add r10, 16
    add r14, {CODE_COPY}
    cmp r14, r12
    jb 1b
    cmp dword ptr [rsp + LACKS_OWN_CODE], 0
    jne give_up_slot

// The block may be freed at once, so it enters the table now. If it is there already, the recorder must sort that out.
watch_block:
    mov rdx, [rsp + BLOCK]
    mov r9d, edx
    shr r9d, {FILTER_SHIFT}
    and r9d, {FILTER_SIZE} - 1
    cmp byte ptr [r8 + r9 + {FILTER}], {MOST_QUEUED_IN_FILTER}
    jae give_up_slot
    movabs rcx, {TABLE_HASH}
    imul rcx, rdx
    shr rcx, 64 - {TABLE_BITS}
    lea rdi, [rcx + {TABLE_WINDOW}]
    mov rsi, rcx
1:  cmp [r8 + 8 * rsi + {TABLE}], rdx
    je give_up_slot
    inc rsi
    cmp rsi, rdi
    jb 1b
2:  xor eax, eax
    lock cmpxchg [r8 + 8 * rcx + {TABLE}], rdx
    je 3f
    inc rcx
    cmp rcx, rdi
    jb 2b
give_up_slot:
    mov rdi, [rsp + SLOT_NUMBER]
    mov dword ptr [r8 + 4 * rdi + {SLOT_STATES}], {MAILBOX_FREE}
    xor eax, eax
    jmp 9f
3:  lock inc byte ptr [r8 + r9 + {FILTER}]
    or r9d, {IS_IN_FILTER}
    mov [r8 + 4 * rcx + {LINKS}], r9d
    mov [rbx + {SLOT_ENTRY}], rcx
    sub r13, rbx
    sub r13, {SLOT_PIECES}
    shr r13, 4
    mov [rbx + {SLOT_PIECE_COUNT}], r13
    mov rax, [rsp + CODES_FOUND]
    mov [rbx + {SLOT_CODE_COUNT}], rax

    mov eax, 1
    lock xadd [r8 + {QUEUED_COUNT}], rax
    mov [rbx + {SLOT_NUMBER}], rax
    and eax, {VARIATE_COUNT} - 1
    mov eax, [r8 + 4 * rax + {VARIATES}]
    mov rdx, [rsp + MEAN]
    mov [rbx + {NEXT_COUNTDOWN}], rdx
    imul rax, rdx
    shr rax, {VARIATE_SHIFT}
    mov rdx, [rbp - COUNTDOWN]
    mov [rdx], rax

    // The frees so far go with the sample, so that the recorder counts both in their order.
    xor eax, eax
    xchg [r8 + {FREED_LIST}], eax
    mov [rbx + {SLOT_FREED_BEFORE}], rax
    mov rdi, [rsp + SLOT_NUMBER]
    mov eax, {MAILBOX_CLAIMED}
    mov edx, {READY}
    lock cmpxchg [r8 + 4 * rdi + {SLOT_STATES}], edx
    cmp rdi, [r8 + {RINGING_SLOT}]
    jne 4f
    lea rdi, [r8 + {DOORBELL}]
    lock inc dword ptr [rdi]
    mov eax, {SYS_FUTEX}
    mov esi, {FUTEX_WAKE}
    mov edx, 1
    syscall
4:  mov eax, 1
9:  add rsp, BLOCK
.irp register, r11, rcx, r15, r14, r13, r12, rbx
    pop \register
.endr
    test eax, eax
    ret
.endm
