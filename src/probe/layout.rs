//! Byte offsets that the probes (`arch::PROBE_TEXT`) and the recorder agree on.
//!
//! A later memattach finds these mappings in a target and reuses them, so moving anything needs a new `FILE_NAME`.
//! New parts may go into unused places and at the channel's end.

use crate::arch::LARGEST_PAGE;

/// The larger parts start at a multiple of this. The state and the channel start and end at one of `LARGEST_PAGE`.
pub const ALIGNMENT: u64 = 4096;

/// The name of the memory file behind the channel and the trampoline pages, as `/proc/PID/maps` shows it.
pub const FILE_NAME: &str = "memattach-1";

/// Private to the target, and wiped in a forked child, which switches the probes off there.
pub mod state {
    use super::LARGEST_PAGE;

    /// The recorder's token, or 0 for off.
    pub const SWITCH: u64 = 0;
    /// The address of a word that turns non-zero when the interpreter starts to tear down, or 0.
    pub const TEARDOWN_FLAG: u64 = 8;
    /// Pairs of start and length: code whose anonymous mappings are an allocator's own.
    pub const ALLOCATOR_CODE: u64 = 16;
    pub const ALLOCATOR_CODE_COUNT: u64 = 8;

    /// Set once the program installs a seccomp filter, in a forked child too.
    pub const FILTERED: u64 = ALLOCATOR_CODE + 16 * ALLOCATOR_CODE_COUNT;

    /// A row of countdowns for each hash of the thread pointer.
    pub const ROWS: u64 = LARGEST_PAGE;
    pub const ROW_BITS: u64 = 9;
    pub const ROW_SIZE_BITS: u64 = 7;
    pub const COLUMNS: u64 = (1 << ROW_SIZE_BITS) / 8;
    /// Column 0 is for heap blocks below 1 KiB; each next one is for blocks four times as large.
    pub const LAST_HEAP_COLUMN: u64 = 11;
    pub const PYTHON_COLUMN: u64 = 12;
    /// Two columns: below 1 MiB, and from there on.
    pub const MAPPING_COLUMN: u64 = 13;
    /// Not a countdown: the pointer of a thread that is getting an arena for pymalloc.
    pub const IN_ARENA_COLUMN: u64 = 15;

    pub const SIZE: u64 = ROWS + (1 << (ROW_BITS + ROW_SIZE_BITS));
}

/// Shared between the target and the recorder.
pub mod channel {
    use super::{ALIGNMENT, LARGEST_PAGE, mailbox, permit, slot, state};

    pub const DOORBELL: u64 = 0;
    /// Cleared by a thread that waited in vain, so that no other waits.
    pub const SAMPLING: u64 = 8;
    /// 1 from `exit` on, or 2 from the start of Python's teardown.
    pub const EXITED: u64 = 16;
    pub const LOADER_EVENTS: u64 = 24;
    /// The last freed entry of the table, plus one.
    pub const FREED_LIST: u64 = 32;
    pub const CHANGE_COUNT: u64 = 40;
    /// Samples that found no free mailbox.
    pub const MISSED: u64 = 48;
    pub const WAITED_NS: u64 = 56;
    pub const LONGEST_WAIT_NS: u64 = 64;
    /// The program is installing a seccomp filter, which may forbid what the probes do.
    pub const SANDBOXED: u64 = 72;
    /// A thread that is ending the program waits for as long as this keeps changing and is not 0.
    pub const PULSE: u64 = 80;
    /// Set when that thread has gone on.
    pub const LEFT: u64 = 88;
    /// Threads announce an `execve` while this is not 0. The recorder keeps changing it, as it does `PULSE`.
    pub const FOLLOWS_EXEC: u64 = 96;
    /// The thread that waits to make an `execve`, and the address of the path that it gives.
    pub const EXEC_TID: u64 = 104;
    pub const EXEC_PATH: u64 = 112;
    /// How much longer than `mailbox::PATIENCE_NS` a sampled thread waits.
    pub const EXTRA_PATIENCE_NS: u64 = 120;
    /// The mean gap between the stacks of device allocations, in bytes, or 0 for all of them; and what is left of one.
    pub const DEVICE_GAP: u64 = 1024;
    pub const DEVICE_COUNTDOWN: u64 = 1032;
    pub const DEVICE_EVENT_COUNT: u64 = 1040;
    /// As `PULSE`, for a thread whose request for device memory has failed.
    pub const CUDA_OOM_PULSE: u64 = 1048;
    /// Set once any but the first `FEW_MAILBOXES` has been used.
    pub const CROWDED: u64 = 1056;
    /// Samples may be queued while this is one more than `LOADER_EVENTS`.
    pub const QUEUE_OPEN: u64 = 1064;
    /// How many slots may be used, and the one whose use rings the doorbell.
    pub const USABLE_SLOTS: u64 = 1072;
    pub const RINGING_SLOT: u64 = 1080;
    pub const QUEUED_COUNT: u64 = 1088;
    /// The part of `WAITED_NS` that queued samples took.
    pub const QUEUED_NS: u64 = 1096;
    /// See [`super::frame_chain`].
    pub const FRAME_CHAIN: u64 = 1104;
    /// While this is not 0, a thread waits before it unmaps a mebibyte or more.
    pub const WEIGHS_UNMAPS: u64 = 1144;
    /// As a mailbox's state, in 32 bits for each slot.
    pub const SLOT_STATES: u64 = 1152;
    /// Waits, counted by the highest bit of their nanoseconds.
    pub const WAIT_HISTOGRAM: u64 = 128;

    /// A doorbell for each processor. If one has never been rung, no sampler listens to it, and the common one is used.
    pub const PROCESSOR_DOORBELLS: u64 = ALIGNMENT;
    pub const PROCESSORS: u64 = 1024;

    pub const MAILBOXES: u64 = PROCESSOR_DOORBELLS + 4 * PROCESSORS;
    pub const MAILBOX_COUNT: u64 = 256;
    pub const FEW_MAILBOXES: u64 = 8;

    /// A byte for each 64 bytes of address, modulo its size: non-zero if a sampled block may start there.
    /// The recorder adds one for all of its blocks there. A probe adds one for each that it queues, until that is freed.
    /// A finer one would take more of the cache than its fewer false alarms save.
    pub const FILTER: u64 = MAILBOXES + MAILBOX_COUNT * mailbox::SIZE;
    pub const MOST_QUEUED_IN_FILTER: u64 = 128;
    pub const FILTER_SHIFT: u64 = 6;
    pub const FILTER_SIZE: u64 = 1 << 18;

    /// This much of the channel stays mapped after a recording.
    pub const KEPT: u64 = (FILTER + ALIGNMENT).next_multiple_of(LARGEST_PAGE);

    /// The sampled addresses. Each lies within `TABLE_WINDOW` entries after its hash.
    pub const TABLE: u64 = FILTER + FILTER_SIZE;
    pub const TABLE_BITS: u64 = 16;
    pub const TABLE_WINDOW: u64 = 16;
    pub const TABLE_ENTRIES: u64 = (1 << TABLE_BITS) + ALIGNMENT / 4;
    pub const TABLE_HASH: u64 = 0x9e37_79b9_7f4a_7c15;
    /// Replaces the address in the entry of a block that is being freed.
    pub const FREED: u64 = 1;
    /// For each entry, the next on the list of freed ones. As an entry is freed once, the list cannot overflow.
    pub const LINKS: u64 = TABLE + TABLE_ENTRIES * 8;
    /// Until then, the link of a queued block has this flag, and the number of its byte in the filter.
    pub const IS_IN_FILTER: u32 = 1 << 30;

    /// A slot of either ring starts with its event's number plus one, which is written last.
    /// Changes to the mappings: address, length, and 1 for mapped or 0 for unmapped.
    pub const CHANGES: u64 = LINKS + TABLE_ENTRIES * 4;
    pub const CHANGE_SLOTS: u64 = 4096;

    /// Events on a GPU: what happened, address, size, stream or context or handle, device, and thread pointer.
    pub const DEVICE_EVENTS: u64 = CHANGES + CHANGE_SLOTS * 32;
    pub const DEVICE_SLOTS: u64 = 16384;

    /// For each countdown the mean of its next one, or 0 if its samples are not to be queued.
    pub const MEANS: u64 = DEVICE_EVENTS + DEVICE_SLOTS * 64;
    /// One for each row of countdowns.
    pub const PERMITS: u64 = MEANS + (state::SIZE - state::ROWS);
    /// Exponential random numbers of 32 bits, with a mean of `1 << VARIATE_SHIFT`. Each is replaced once it is used.
    pub const VARIATES: u64 = PERMITS + (permit::SIZE << state::ROW_BITS);
    pub const VARIATE_COUNT: u64 = 1024;
    pub const VARIATE_SHIFT: u64 = 16;
    /// The fingerprints of the code objects that the recorder has read, each at its address's hash or next to that.
    /// The lowest bit is flipped for the user's own code.
    pub const KNOWN_CODE: u64 = VARIATES + 4 * VARIATE_COUNT;
    pub const KNOWN_CODE_BITS: u64 = 13;

    pub const SLOTS: u64 = KNOWN_CODE + (8 << KNOWN_CODE_BITS);
    pub const SLOT_COUNT: u64 = 64;
    pub const SIZE: u64 = (SLOTS + SLOT_COUNT * slot::SIZE).next_multiple_of(LARGEST_PAGE);
}

/// What one thread needs to know to queue its own samples.
pub mod permit {
    pub const THREAD_POINTER: u64 = 0;
    pub const TID: u64 = 8;
    /// 1 in these 32 bits if a sample needs a frame of the user's own code.
    pub const NEEDS_OWN_CODE: u64 = 12;
    pub const STACK_TOP: u64 = 16;
    /// Its Python thread state, or 0 in a program without Python.
    pub const THREAD_STATE: u64 = 24;
    pub const SIZE: u64 = 32;
}

/// How to follow Python's frames. Each of these is one byte.
pub mod frame_chain {
    /// Offsets in the thread state.
    pub const THREAD_ID: u64 = 0;
    pub const THREAD_FRAME: u64 = 1;
    /// One more than the offset of the frame in a `_PyCFrame`, or 0 if the thread state has the frame itself.
    pub const CFRAME_FRAME: u64 = 2;
    /// Offsets in a frame. That of the owner is 0 where there is none.
    pub const PREVIOUS: u64 = 3;
    pub const CODE: u64 = 4;
    pub const OWNER: u64 = 5;
    /// How many words before a frame are copied with it, because its callers' frames lie there.
    pub const WORDS_BEFORE: u64 = 6;
    /// The offsets of the words that make up a code object's fingerprint.
    pub const IDENTITY: u64 = 7;
    pub const IDENTITY_COUNT: u64 = 5;
}

/// A sample whose thread has gone on. It starts like a mailbox, with the mean in place of the next countdown.
pub mod slot {
    pub const NUMBER: u64 = super::mailbox::SIZE;
    /// The block's entry in the table.
    pub const ENTRY: u64 = NUMBER + 8;
    /// The list of freed entries as it was before this sample.
    pub const FREED_BEFORE: u64 = ENTRY + 8;
    pub const PIECE_COUNT: u64 = FREED_BEFORE + 8;
    pub const CODE_COUNT: u64 = PIECE_COUNT + 8;
    /// The address and length of each piece that was copied: the stack, the thread state, and frames.
    pub const PIECES: u64 = 192;
    pub const MOST_PIECES: u64 = 48;
    /// The same for the start of each frame's code object.
    pub const CODES: u64 = PIECES + 16 * MOST_PIECES;
    pub const MOST_FRAMES: u64 = 96;
    /// The copies, in that order.
    pub const DATA: u64 = CODES + 16 * MOST_FRAMES;
    /// The rest stays unused, so that no offset of one byte leads out of the slot.
    pub const DATA_END: u64 = SIZE - 512;
    pub const SIZE_BITS: u64 = 15;
    pub const SIZE: u64 = 1 << SIZE_BITS;

    /// How much is copied of a thread state, a frame and a code object.
    pub const STATE_COPY: u64 = 384;
    pub const FRAME_COPY: u64 = 128;
    pub const CODE_COPY: u64 = 160;
}

/// What happened on a device. The numbers below these are PyTorch's own.
pub mod device {
    pub const FREE_COMPLETED: u64 = 2;
    pub const SNAPSHOT: u64 = 7;
    pub const OOM: u64 = 8;
    /// Driver calls that allocate memory, and one of those that found none.
    pub const REFUSED: u64 = 62;
    pub const TAKE_MANAGED: u64 = 63;
    pub const TAKE: u64 = 64;
    pub const TAKE_POOLED: u64 = 65;
    pub const TAKE_PINNED: u64 = 66;
    pub const CREATE: u64 = 67;
    /// Driver calls that need no stack.
    pub const GIVE_BACK: u64 = 68;
    pub const RELEASE: u64 = 69;
    pub const MAP: u64 = 70;
    pub const UNMAP: u64 = 71;
    /// In place of an address, these two have the context and the device.
    pub const END_CONTEXT: u64 = 72;
    pub const END_PRIMARY: u64 = 73;
    /// These two stand in the place of a device's index.
    pub const UNKNOWN: u64 = 255;
    pub const HOST: u64 = 254;
}

/// One waiting thread's sample.
pub mod mailbox {
    pub const STATE: u64 = 0;
    /// Which probe took the sample, as its `ProbeKind::resume`.
    pub const PROBE: u64 = 4;
    pub const COUNTDOWN_ADDRESS: u64 = 8;
    pub const ADDRESS: u64 = 16;
    pub const REQUESTED: u64 = 24;
    pub const TID: u64 = 32;
    pub const PROCESSOR: u64 = 36;
    pub const THREAD_POINTER: u64 = 40;
    /// The call's fourth argument.
    pub const MMAP_FLAGS: u64 = 48;
    /// The caller's registers, as `arch::registers_from_probe` takes them.
    pub const REGISTERS: u64 = 56;
    pub const NEXT_COUNTDOWN: u64 = 120;
    pub const SIZE: u64 = 128;

    pub const FREE: u32 = 0;
    pub const CLAIMED: u32 = 1;
    pub const READY: u32 = 2;
    pub const ANSWERED: u32 = 3;
    pub const ABANDONED: u32 = 4;

    /// How long a thread waits for the recorder.
    pub const PATIENCE_NS: u64 = 50_000_000;
    /// The same before `exit` and `execve`.
    pub const LAST_PATIENCE_NS: u64 = 90_000_000;
    /// A thread that is held for an account waits that long so many times, since a busy machine may starve the recorder.
    pub const MOST_SILENT_WAITS: u64 = 10;
}

/// One copy of the probe text, within a jump's reach of the code that it serves.
pub mod trampoline {
    pub const STATE: u64 = 0;
    pub const CHANNEL: u64 = 8;
    pub const ROWS: u64 = 16;
    pub const FILTER: u64 = 24;
    /// The largest request that Python's allocator does not pass on to `malloc`.
    pub const PYTHON_LIMIT: u64 = 32;
    /// The `operator new` that returns null instead of throwing.
    pub const NOTHROW_NEW: u64 = 40;
    /// The address of the interpreter's teardown flag, or else of `ZERO`.
    pub const TEARDOWN: u64 = 48;
    /// Selects a byte of the filter. It is set by a patch, so without that only the first byte is ever read.
    pub const FILTER_MASK: u64 = 56;
    /// Address, length, original bytes and planted bytes of each change, so that anyone can undo it.
    pub const PATCHES: u64 = 64;
    pub const PATCH_COUNT: u64 = 32;
    pub const ZERO: u64 = PATCHES + PATCH_COUNT * 32;
    /// Name, entry and way back of each probe.
    pub const INDEX: u64 = ZERO + 32;
    /// Room for the displaced instructions and the jump back.
    pub const RESUME_SIZE: u64 = 64;
    /// The driver's `cuCtxGetCurrent`, `cuCtxGetDevice` and `cuDevicePrimaryCtxGetState`, or 0.
    pub const CURRENT_CONTEXT: u64 = SIZE - 24;
    pub const CURRENT_DEVICE: u64 = SIZE - 16;
    pub const PRIMARY_STATE: u64 = SIZE - 8;
    pub const SIZE: u64 = 4 * super::ALIGNMENT;
}
