// The probes. This text is data to memattach: `probe/trampoline.rs` copies it into the target and fills in the blanks.
//
// A probe starts where its function would, so the arguments are in place and rax and r11 are spare.
// NAME_resume is the blank that receives the function's displaced instructions and the jump back.
// Nothing here touches errno, the vector registers or the signal mask, and nothing takes a lock.

.macro ENTRY name
    .balign 64, 0xcc
\name\()_entry:
.endm

.macro RESUME name
\name\()_resume:
    .fill {RESUME_SIZE}, 1, 0xcc
.endm

// rax = this thread's row of countdowns.
.macro ROW
    imul eax, dword ptr fs:[0], -0x61c88647
    shr eax, 32 - {ROW_BITS}
    shl eax, {ROW_SIZE_BITS}
    add rax, [rip + rows]
.endm

// Sets the zero flag unless a sampled block may start at the address.
.macro FILTER address32
    mov eax, \address32
    shr eax, {FILTER_SHIFT}
    and eax, [rip + filter_mask]
    add rax, [rip + filter]
    cmp byte ptr [rax], 0
.endm

// A frame lets us see the result, and shows the recorder that samples inside the call are nested.
.set COUNTDOWN, 8   // the countdown that ran out, or 0
.set REQUESTED, 16
.set FOURTH, 24
.set CLAIMED, 32    // the table entry of the block being resized, or 0
.set FIRST, 40
.set SECOND, 48
.macro OPEN_FRAME size
    push rbp
    mov rbp, rsp
    push 0
    push \size
    push rcx
    push 0
    push rdi
    push rsi
.endm

.macro CLOSE_FRAME name, address=rax
    cmp qword ptr [rbp - COUNTDOWN], 0
    je 9f
    mov r11, \address
    lea rcx, [rip + \name\()_resume]
    call report
9:  leave
    ret
.endm

// Reports a call that is no sample, by its first argument, and waits. rax = the recorder's answer, or 0.
.macro ASK name
    lea rax, [rbp - CLAIMED]
    mov [rbp - COUNTDOWN], rax
    mov r11, rdi
    lea rcx, [rip + \name\()_resume]
    call report
    mov rax, [rbp - CLAIMED]
.endm

.macro ALLOCATE name, size, counter
    OPEN_FRAME \size
    call \counter
    call \name\()_resume
    CLOSE_FRAME \name
.endm

// The old block leaves the table before the call, since its address may be reused at once.
.macro CLAIM_OLD_BLOCK address, address32
    FILTER \address32
    je 1f
    mov r11, \address
    call claim
    mov [rbp - CLAIMED], r11
1:
.endm

.macro SETTLE_OLD_BLOCK slot
    mov r11, [rbp - CLAIMED]
    test r11, r11
    jz 3f
    push rax
    call check_listening        // the table may have been unmapped during the call
    pop rax
    jz 3f
    test rax, rax
    jnz 2f
    cmp qword ptr [rbp - REQUESTED], 0
    je 2f
    mov rcx, [rbp - \slot]      // the call failed, so the block lives on
    mov [r11], rcx
    jmp 3f
2:  call retire
3:
.endm

.macro FREE name, address, address32, ends_python=0
    ENTRY \name
.if \ends_python
    mov rax, [rip + teardown]
    cmp qword ptr [rax], 0
    jne 2f
.endif
    FILTER \address32
    jne 1f
    RESUME \name
1:  mov r11, \address
    call claim
    test r11, r11
    jz \name\()_resume
    call retire
    jmp \name\()_resume
.if \ends_python
2:  mov eax, 2
    call announce_end
    jmp \name\()_resume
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
    cmp rsi, [rip + python_limit]
    ja \domain\()_malloc_resume
    ROW
    sub [rax + 8 * {PYTHON_COLUMN}], rsi
    jb 1f
    RESUME \domain\()_malloc
1:  OPEN_FRAME rsi
    add rax, 8 * {PYTHON_COLUMN}
    mov [rbp - COUNTDOWN], rax
    call \domain\()_malloc_resume
    CLOSE_FRAME \domain\()_malloc

    ENTRY \domain\()_calloc
    mov r11, rsi
    imul r11, rdx
    cmp r11, [rip + python_limit]
    jbe 1f
    RESUME \domain\()_calloc
1:  ALLOCATE \domain\()_calloc, r11, count_python

    ENTRY \domain\()_realloc
    cmp rdx, [rip + python_limit]
    ja 4f
    OPEN_FRAME rdx
    CLAIM_OLD_BLOCK rsi, esi
    call count_python
    call \domain\()_realloc_resume
    SETTLE_OLD_BLOCK SECOND
    CLOSE_FRAME \domain\()_realloc
    // No frame here: the new block is malloc's to count.
4:  FILTER esi
    je \domain\()_realloc_resume
    mov r11, rsi
    call claim
    test r11, r11
    jz \domain\()_realloc_resume
    call retire
    RESUME \domain\()_realloc

    FREE \domain\()_free, rsi, esi, \ends_python
.endm

    BEGIN_PROBE_TEXT

// A countdown that runs out wraps to a huge value, and so rests until the recorder answers.
    ENTRY malloc
    cmp rdi, 1023
    ja 1f
    ROW
    sub [rax], rdi
    jb 2f
    RESUME malloc
1:  mov r11, rdi
    call heap_countdown
    sub [rax], rdi
    jae malloc_resume
2:  OPEN_FRAME rdi
    mov [rbp - COUNTDOWN], rax
    call malloc_resume
    CLOSE_FRAME malloc

    FREE free, rdi, edi

    ENTRY calloc
    mov r11, rdi
    imul r11, rsi
    ALLOCATE calloc, r11, count_heap
    RESUME calloc

    ENTRY realloc
    OPEN_FRAME rsi
    CLAIM_OLD_BLOCK rdi, edi
    call count_heap
    call realloc_resume
    SETTLE_OLD_BLOCK FIRST
    CLOSE_FRAME realloc
    RESUME realloc

    SIMPLE memalign, rsi
    SIMPLE aligned_alloc, rsi
    SIMPLE valloc, rdi
    SIMPLE pvalloc, rdi

    ENTRY posix_memalign
    OPEN_FRAME rdx
    call count_heap
    call posix_memalign_resume
    xor r11d, r11d
    test eax, eax
    jnz 1f
    mov r11, [rbp - FIRST]
    mov r11, [r11]
1:  CLOSE_FRAME posix_memalign, r11
    RESUME posix_memalign

// No exception may cross our frame, so a sampled call goes to the twin that cannot throw.
    ENTRY new
    mov r11, rdi
    shr r11, 47
    jnz new_resume              // bound to fail, and the twin may call back
    mov r11, rdi
    call heap_countdown
    sub [rax], rdi
    jb 1f
    RESUME new
1:  OPEN_FRAME rdi
    mov [rbp - COUNTDOWN], rax
    call [rip + nothrow_new]
    mov r11, rax
    lea rcx, [rip + new_resume]
    call report
    mov rdi, [rbp - FIRST]
    mov rsi, [rbp - SECOND]
    leave
    test rax, rax
    jz new_resume
    ret

    ENTRY mmap
    test ecx, {MAP_FIXED}
    jz 1f
    call note_unmap             // whatever was there is replaced
1:  OPEN_FRAME rsi
    mov eax, ecx
    and eax, {MAP_ANONYMOUS} | {MAP_STACK}
    cmp eax, {MAP_ANONYMOUS}
    jne 2f
    call check_for_allocator
    jb 3f
2:  call count_mapping
3:  call mmap_resume
    call note_result
    CLOSE_FRAME mmap
    RESUME mmap

// While a section has a large block that is not yet full, the recorder gets a last look at its pages.
    ENTRY munmap
    cmp rsi, 1 << 20
    jb 1f
    mov rax, [rip + channel]
    cmp qword ptr [rax + {WEIGHS_UNMAPS}], 0
    je 1f
    OPEN_FRAME rsi
    ASK munmap
    mov rcx, [rbp - FOURTH]
    leave
1:  call note_unmap
    RESUME munmap

    ENTRY mremap
    OPEN_FRAME rdx
    call check_for_allocator
    jb 1f
    call count_mapping
1:  call mremap_resume
    cmp rax, -1
    je 2f
    push rax
    mov rdi, [rbp - FIRST]
    mov rsi, [rbp - SECOND]
    call note_unmap
    pop rax
    call note_result
2:  CLOSE_FRAME mremap
    RESUME mremap

    PYTHON mem, 0
    PYTHON object, 1

// pymalloc's arenas are counted object by object, so the mmap inside must not count.
// Smaller requests are stacks for Python frames, which do.
    ENTRY arena
    cmp rsi, 256 * 1024
    jb arena_resume
    OPEN_FRAME rsi
    ROW
    mov [rbp - FIRST], rax
    mov r11, fs:[0]
    mov [rax + 8 * {IN_ARENA_COLUMN}], r11
    call arena_resume
    mov r11, [rbp - FIRST]
    mov qword ptr [r11 + 8 * {IN_ARENA_COLUMN}], 0
    leave
    ret
    RESUME arena

// The loader's hook is an empty function, and its callers may know that it changes no register.
    ENTRY loader
    push rax
    mov rax, [rip + state]
    cmp qword ptr [rax + {SWITCH}], 0
    je 1f
    mov rax, [rip + channel]
    lock inc qword ptr [rax + {LOADER_EVENTS}]
1:  pop rax
    RESUME loader

.macro SWITCH_OFF name
    mov r11, [rip + state]
    mov qword ptr [r11 + {FILTERED}], 1
    cmp qword ptr [r11 + {SWITCH}], 0
    je \name\()_resume
    mov rax, [rip + channel]
    mov qword ptr [rax + {SANDBOXED}], 1
    mov qword ptr [r11 + {SWITCH}], 0
    RESUME \name
.endm

// What exit handlers free was still held when the program ended.
    ENTRY exit
    mov eax, 1
    call announce_end
    RESUME exit

// A new seccomp filter might kill for the calls that `report` makes.
    ENTRY prctl
    cmp edi, {PR_SET_SECCOMP}
    jne prctl_resume
    SWITCH_OFF prctl

    ENTRY syscall
    cmp edi, {SYS_PRCTL}
    jne 1f
    cmp esi, {PR_SET_SECCOMP}
    je 2f
1:  cmp edi, {SYS_SECCOMP}
    jne syscall_resume
    cmp esi, 1                  // the operations above only ask
    ja syscall_resume
2:  SWITCH_OFF syscall

.macro SAVE
.irp register, rcx, rdx, rdi, rsi, r8, r9, r10
    push \register
.endr
.endm

.macro RESTORE
.irp register, r10, r9, r8, rsi, rdi, rdx, rcx
    pop \register
.endr
.endm

// Gives the recorder the time to become this thread's tracer, so that it sees the new program start.
// A forked child does this too, although its other probes are off.
    ENTRY execve
    mov r11, [rip + state]
    cmp qword ptr [r11 + {FILTERED}], 0
    jne execve_resume
    mov r11, [rip + channel]
    cmp qword ptr [r11 + {FOLLOWS_EXEC}], 0
    je execve_resume
    SAVE
    mov r8, r11
    mov eax, {SYS_GETTID}
    syscall
    mov r9d, eax
    xor eax, eax
    lock cmpxchg [r8 + {EXEC_TID}], r9d
    jne 1f
    mov [r8 + {EXEC_PATH}], rdi
    lea rdi, [r8 + {DOORBELL}]
    lock inc dword ptr [rdi]
    mov eax, {SYS_FUTEX}
    mov esi, {FUTEX_WAKE}
    mov edx, 1
    syscall
    lea rdi, [r8 + {EXEC_TID}]
    mov edx, r9d
    push 20                     // as many more waits, if the recorder shows that it is only slow
2:  push [r8 + {FOLLOWS_EXEC}]
    call await_change
    pop rax
    cmp rax, [r8 + {FOLLOWS_EXEC}]
    je 3f
    cmp edx, [rdi]
    jne 3f
    dec qword ptr [rsp]
    jnz 2b
3:  pop rax
    mov eax, edx
    xor ecx, ecx
    lock cmpxchg [rdi], ecx
    jne 1f
    mov qword ptr [r8 + {FOLLOWS_EXEC}], 0      // nobody answered
1:  RESTORE
    RESUME execve

// Reports a call whose first argument starts with a prefix, as the start or end of a section. No byte is read beyond the
// first that differs. The row of countdowns stands in for the size, and the recorder's answer is left in rax.
.macro MARK name, prefix, returns_answer=0
    ENTRY \name
    test rdi, rdi
    jz \name\()_resume
    lea r11, [rip + \prefix]
    call starts_with
    jne \name\()_resume
    ROW
    mov rcx, rsi
    OPEN_FRAME rax
    ASK \name
    leave
.if \returns_answer
    ret
.endif
    RESUME \name
.endm

// For the Python package. `a64l` itself would stop at the bracket and return 0, as this does without an answer.
    MARK a64l, section_prefix, 1
// pytest keeps the name of the running test in the environment.
    MARK setenv, test_prefix
    MARK putenv, test_prefix
    MARK unsetenv, test_prefix
    MARK_PREFIXES

// Sets the zero flag if the string at rdi starts with the one at r11. Changes rax and rcx.
starts_with:
    xor eax, eax
1:  movzx ecx, byte ptr [r11 + rax]
    test ecx, ecx
    jz 2f
    inc eax
    cmp cl, [rdi + rax - 1]
    je 1b
2:  ret

// Probes for GPU memory: see `device_probes.s`.
    DEVICE_PROBES

// Switches the probes off for the reason in rax, and waits while the recorder accounts for what is in memory.
announce_end:
    mov r11, [rip + state]
    cmp qword ptr [r11 + {SWITCH}], 0
    je 3f
    SAVE
    mov r8, [rip + channel]
    mov [r8 + {EXITED}], rax
    mov qword ptr [r11 + {SWITCH}], 0
    lea rdi, [r8 + {PULSE}]
    call await_release
    mov qword ptr [r8 + {LEFT}], 1
    RESTORE
3:  ret

// Waits for as long as the word at rdi keeps changing and is not 0. Keeps r8.
await_release:
    push {MOST_SILENT_WAITS}
1:  mov edx, [rdi]
    test edx, edx
    jz 2f
    call await_change
    cmp edx, [rdi]
    je 3f
    mov qword ptr [rsp], {MOST_SILENT_WAITS}
    jmp 1b
3:  dec qword ptr [rsp]
    jnz 1b
    mov dword ptr [rdi], 0      // the recorder is gone, so no other thread is to wait
2:  pop rax
    ret

// Waits until the word at rdi is not edx, but not for long. Keeps those two and r8.
await_change:
    push rdi
    push rdx
    sub rsp, 16
    call read_clock
    add rax, {LAST_PATIENCE_NS}
    xor edx, edx
    mov ecx, 1000000000
    div rcx
    mov [rsp], rax
    mov [rsp + 8], rdx
    mov rdx, [rsp + 16]
    mov rdi, [rsp + 24]
    mov esi, {FUTEX_WAIT_BITSET}
    mov r10, rsp
    mov r9d, -1
1:  mov eax, {SYS_FUTEX}
    syscall
    test rax, rax
    jz 1b
    cmp rax, -{EINTR}
    je 1b
    add rsp, 32
    ret

// rax = the countdown for a heap block of r11 bytes.
heap_countdown:
    or r11, 512
    bsr r11, r11
    shr r11d, 1
    sub r11d, 4
    mov eax, {LAST_HEAP_COLUMN}
    cmp r11d, eax
    cmova r11d, eax
    ROW
    lea rax, [rax + 8 * r11]
    ret

// These three charge the frame's request to a countdown, and note in the frame if it ran out.
count_heap:
    mov r11, [rbp - REQUESTED]
    call heap_countdown
    jmp charge
count_mapping:
    ROW
    add rax, 8 * {MAPPING_COLUMN}
    cmp qword ptr [rbp - REQUESTED], 1 << 20
    jb charge
    add rax, 8
    jmp charge
count_python:
    ROW
    add rax, 8 * {PYTHON_COLUMN}
charge:
    mov r11, [rbp - REQUESTED]
    sub [rax], r11
    jae 1f
    mov [rbp - COUNTDOWN], rax
1:  ret

// Sets the carry flag if the frame's mapping is an allocator's own.
check_for_allocator:
    mov r11, [rbp + 8]
    push rcx
    ROW
    mov rcx, fs:[0]
    cmp [rax + 8 * {IN_ARENA_COLUMN}], rcx
    stc
    je 2f
    mov rax, [rip + state]
.set pair, {ALLOCATOR_CODE}
.rept {ALLOCATOR_CODE_COUNT}
    mov rcx, r11
    sub rcx, [rax + pair]
    cmp rcx, [rax + pair + 8]
    jb 2f
.set pair, pair + 16
.endr
2:  pop rcx
    ret

// Sets the zero flag unless a recorder listens and the program is not tearing down.
check_listening:
    mov rax, [rip + state]
    cmp qword ptr [rax + {SWITCH}], 0
    je 2f
    mov rax, [rax + {TEARDOWN_FLAG}]
    test rax, rax
    jz 1f
    cmp qword ptr [rax], 0
    je 1f
    cmp eax, eax
    ret
1:  or eax, 1
2:  ret

// Takes the block at r11 out of the table. r11 = its entry, or 0 if it was not sampled.
claim:
    push rcx
    push rdx
    cmp r11, {FREED}
    jbe 2f
    call check_listening
    jz 2f
    movabs rcx, {TABLE_HASH}
    imul rcx, r11
    shr rcx, 64 - {TABLE_BITS}
    mov rax, [rip + channel]
    lea rcx, [rax + 8 * rcx + {TABLE}]
    lea rdx, [rcx + 8 * {TABLE_WINDOW}]
1:  cmp [rcx], r11
    je 3f
    add rcx, 8
    cmp rcx, rdx
    jb 1b
2:  xor ecx, ecx
    jmp 4f
3:  mov rax, r11
    mov edx, {FREED}
    lock cmpxchg [rcx], rdx
    jne 2b
4:  mov r11, rcx
    pop rdx
    pop rcx
    ret

// Pushes the entry at r11 onto the list of freed ones. Changes only r11.
retire:
    push rax
    push rcx
    mov rcx, [rip + channel]
    sub r11, rcx
    sub r11, {TABLE} - 8
    shr r11, 3
    // An address is soon reused, and each free of it would take the slow way until the recorder had looked.
    mov eax, [rcx + 4 * r11 + {LINKS} - 4]
    test eax, {IS_IN_FILTER}
    jz 2f
    and eax, {FILTER_SIZE} - 1
    lock dec byte ptr [rcx + rax + {FILTER}]
2:  mov eax, [rcx + {FREED_LIST}]
1:  mov [rcx + 4 * r11 + {LINKS} - 4], eax
    lock cmpxchg [rcx + {FREED_LIST}], r11d
    jne 1b
    pop rcx
    pop rax
    ret

// Queues the frame's new mapping at rax, unless the call failed. Changes only r11.
note_result:
    cmp rax, -1
    je 1f
.irp register, rax, rdi, rsi
    push \register
.endr
    mov rdi, rax
    mov rsi, [rbp - REQUESTED]
    mov r11d, 1
    call note_change
.irp register, rsi, rdi, rax
    pop \register
.endr
1:  ret

// Queues the end of the rsi bytes mapped at rdi, or with r11 = 1 their beginning.
note_unmap:
    xor r11d, r11d
note_change:
    call check_listening
    jz 1f
    push rcx
    mov rcx, [rip + channel]
    mov eax, 1
    lock xadd [rcx + {CHANGE_COUNT}], rax
    push rax
    and eax, {CHANGE_SLOTS} - 1
    shl eax, 5
    add rcx, rax
    pop rax
    mov [rcx + {CHANGES} + 8], rdi
    mov [rcx + {CHANGES} + 16], rsi
    mov [rcx + {CHANGES} + 24], r11
    inc rax
    mov [rcx + {CHANGES}], rax
    pop rcx
1:  ret

// rax = the monotonic clock in nanoseconds; the 16 bytes above the return address get its two parts.
read_clock:
    mov eax, {SYS_CLOCK_GETTIME}
    mov edi, {CLOCK_MONOTONIC}
    lea rsi, [rsp + 8]
    syscall
    imul rax, [rsi], 1000000000
    add rax, [rsi + 8]
    ret

.macro COPY to, from
    mov rax, \from
    mov [r9 + \to], rax
.endm

// Fills the mailbox or slot at r9 from what `report` is given. Then rbx is that, and rax the thread's ID.
.macro DESCRIBE_CALL
    lea rax, [rip + state - {TRAMPOLINE_STATE}]
    sub rcx, rax
    mov [r9 + {PROBE}], ecx
    mov [r9 + {ADDRESS}], r11
    COPY {COUNTDOWN_ADDRESS}, "[rbp - COUNTDOWN]"
    COPY {REQUESTED}, "[rbp - REQUESTED]"
    COPY {MMAP_FLAGS}, "[rbp - FOURTH]"
    COPY {THREAD_POINTER}, "fs:[0]"
    COPY {REGISTERS}, "[rbp + 8]"
    lea rax, [rbp + 16]
    mov [r9 + {REGISTERS} + 8], rax
    COPY {REGISTERS}+16, "[rbp]"
    mov [r9 + {REGISTERS} + 24], rbx
    mov [r9 + {REGISTERS} + 32], r12
    mov [r9 + {REGISTERS} + 40], r13
    mov [r9 + {REGISTERS} + 48], r14
    mov [r9 + {REGISTERS} + 56], r15
    mov rbx, r9
    mov eax, {SYS_GETTID}
    syscall
    mov [rbx + {TID}], eax
.endm

// Samples that do not wait: see `queue.s`.
    QUEUE

// Queues the frame's sample, or else hands it to the recorder and waits until that has copied the stack.
// r11 is the block, and rcx tells the probe. Changes only those two.
report:
.irp register, rax, rbx, rdx, rdi, rsi, r8, r9, r10
    push \register
.endr
    push 0      // the time at which the wait began
    push 0      // a timespec
    push 0
    call check_listening
    jz 8f
    mov r8, [rip + channel]
    cmp qword ptr [r8 + {SAMPLING}], 0
    je 8f
    mov r9, rcx
    mov r10, r11
    call read_clock
    mov [rsp + 16], rax
    mov rcx, r9
    mov r11, r10
    call queue_sample
    mov r10d, 0                 // from here on, r10 is 0 only for a queued sample
    jnz 5f

    mov r10, rsp
    lea r9, [r8 + {MAILBOXES}]
    lea rsi, [r9 + {MAILBOX_COUNT} * {MAILBOX_SIZE}]
    mov edx, {MAILBOX_CLAIMED}
1:  xor eax, eax
    lock cmpxchg [r9], edx
    je 2f
    add r9, {MAILBOX_SIZE}
    cmp r9, rsi
    jb 1b
    lock inc qword ptr [r8 + {MISSED}]
    jmp 8f

2:  lea rax, [r8 + {MAILBOXES} + {FEW_MAILBOXES} * {MAILBOX_SIZE}]
    cmp r9, rax
    jb 2f
    mov qword ptr [r8 + {CROWDED}], 1
2:  DESCRIBE_CALL

    // The deadline is absolute, so that signals cannot prolong the wait.
    mov rax, [rsp + 16]
    add rax, {PATIENCE_NS}
    add rax, [r8 + {EXTRA_PATIENCE_NS}]
    xor edx, edx
    mov ecx, 1000000000
    div rcx
    mov [rsp], rax
    mov [rsp + 8], rdx

    // Linux keeps the processor's number in a segment's limit. Reading it cannot fault, and a wrong one only costs time.
    mov eax, 0x7b
    lsl eax, eax
    and eax, {PROCESSORS} - 1
    mov [rbx + {PROCESSOR}], eax
    lea rdi, [r8 + 4 * rax + {PROCESSOR_DOORBELLS}]
    lea rax, [r8 + {DOORBELL}]
    cmp dword ptr [rdi], 0
    cmove rdi, rax

    mov dword ptr [rbx], {READY}
    lock inc dword ptr [rdi]
    mov eax, {SYS_FUTEX}
    mov esi, {FUTEX_WAKE}
    mov edx, 1
    syscall

3:  cmp dword ptr [rbx], {READY}
    jne 4f
    mov eax, {SYS_FUTEX}
    mov rdi, rbx
    mov esi, {FUTEX_WAIT_BITSET}
    mov edx, {READY}
    mov r9d, -1
    syscall
    test rax, rax
    jz 3b
    cmp rax, -{EINTR}
    je 3b
    mov eax, {READY}
    mov edx, {ABANDONED}
    lock cmpxchg [rbx], edx
    jne 4f
    mov qword ptr [r8 + {SAMPLING}], 0
    jmp 5f

4:  cmp dword ptr [rbx], {ANSWERED}
    jne 8f                      // a new recorder has replaced the channel
    mov rax, [rbx + {NEXT_COUNTDOWN}]
    mov rdx, [rbp - COUNTDOWN]
    mov [rdx], rax
    mov dword ptr [rbx], {MAILBOX_FREE}

5:  call read_clock
    sub rax, [rsp + 16]
    jbe 8f
    lock add [r8 + {WAITED_NS}], rax
    test r10, r10
    jnz 6f
    lock add [r8 + {QUEUED_NS}], rax
6:  bsr rdx, rax
    lock inc qword ptr [r8 + 8 * rdx + {WAIT_HISTOGRAM}]
    cmp rax, [r8 + {LONGEST_WAIT_NS}]
    jbe 8f
    mov [r8 + {LONGEST_WAIT_NS}], rax

8:  add rsp, 24
.irp register, r10, r9, r8, rsi, rdi, rdx, rbx, rax
    pop \register
.endr
    ret

    END_PROBE_TEXT 0xcc
