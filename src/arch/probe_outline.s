// The parts of the probes' text that have no instructions, and so are the same for every processor.

// An entry of the index.
.macro ROUTE name
0:  .ascii "\name"
    .org 0b + 24
    .long \name\()_entry - memattach_probe_text, \name\()_resume - memattach_probe_text
.endm

// The blanks that the probes read, and the index of the probes.
.macro BEGIN_PROBE_TEXT
.pushsection .rodata.memattach_probe_text, "a"
.balign 64
.globl memattach_probe_text
.hidden memattach_probe_text
memattach_probe_text:
.org memattach_probe_text + {TRAMPOLINE_STATE}
state:
.org memattach_probe_text + {TRAMPOLINE_CHANNEL}
channel:
.org memattach_probe_text + {TRAMPOLINE_ROWS}
rows:
.org memattach_probe_text + {TRAMPOLINE_FILTER}
filter:
.org memattach_probe_text + {PYTHON_LIMIT}
python_limit:
.org memattach_probe_text + {NOTHROW_NEW}
nothrow_new:
.org memattach_probe_text + {TRAMPOLINE_TEARDOWN}
teardown:
.org memattach_probe_text + {TRAMPOLINE_FILTER_MASK}
filter_mask:
.org memattach_probe_text + {INDEX}
.irp name, malloc, calloc, realloc, memalign, aligned_alloc, posix_memalign, valloc, pvalloc, free
    ROUTE \name
.endr
.irp name, new, mmap, munmap, mremap, loader, exit, prctl, syscall, execve, a64l, setenv, putenv, unsetenv
    ROUTE \name
.endr
.irp name, cu_alloc, cu_managed, cu_pitched, cu_pooled, cu_pinned, cu_create, cu_free, cu_release, cu_map, cu_unmap
    ROUTE \name
.endr
.irp name, cu_destroy, cu_reset, cu_let_go, torch_trace, torch_usage, torch_oom, arena
    ROUTE \name
.endr
.irp name, mem_malloc, mem_calloc, mem_realloc, mem_free, object_malloc, object_calloc, object_realloc, object_free
    ROUTE \name
.endr
    .fill 32, 1, 0
.endm

// What the strings start with that mark a section.
.macro MARK_PREFIXES
section_prefix:
    .asciz "[memattach]"
test_prefix:
    .asciz "PYTEST_CURRENT_TEST"
.endm

.macro END_PROBE_TEXT filler
.org memattach_probe_text + {CURRENT_CONTEXT}, \filler
current_context:
.org memattach_probe_text + {CURRENT_DEVICE}
current_device:
.org memattach_probe_text + {PRIMARY_STATE}
primary_state:
.org memattach_probe_text + {TRAMPOLINE_SIZE}
.popsection
.endm
