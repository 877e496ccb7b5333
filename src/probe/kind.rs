//! The kinds of probe, and where each lies in the probes' text.

use super::layout::trampoline;
use crate::arch::PROBE_TEXT;

/// A probe, named after the function whose arguments it understands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ProbeKind {
    Malloc,
    Calloc,
    Realloc,
    Memalign,
    AlignedAlloc,
    PosixMemalign,
    Valloc,
    Pvalloc,
    Free,
    New,
    Mmap,
    Munmap,
    Mremap,
    Loader,
    Exit,
    Prctl,
    Syscall,
    Execve,
    A64l,
    Setenv,
    Putenv,
    Unsetenv,
    CudaAlloc,
    CudaManaged,
    CudaPitched,
    CudaPooled,
    CudaPinned,
    CudaCreate,
    CudaFree,
    CudaRelease,
    CudaMap,
    CudaUnmap,
    CudaDestroy,
    CudaReset,
    CudaLetGo,
    TorchTrace,
    TorchUsage,
    TorchOom,
    Arena,
    MemMalloc,
    MemCalloc,
    MemRealloc,
    MemFree,
    ObjectMalloc,
    ObjectCalloc,
    ObjectRealloc,
    ObjectFree,
}

/// Each kind with its name in the text's index.
const KINDS: [(ProbeKind, &str); 47] = [
    (ProbeKind::Malloc, "malloc"),
    (ProbeKind::Calloc, "calloc"),
    (ProbeKind::Realloc, "realloc"),
    (ProbeKind::Memalign, "memalign"),
    (ProbeKind::AlignedAlloc, "aligned_alloc"),
    (ProbeKind::PosixMemalign, "posix_memalign"),
    (ProbeKind::Valloc, "valloc"),
    (ProbeKind::Pvalloc, "pvalloc"),
    (ProbeKind::Free, "free"),
    (ProbeKind::New, "new"),
    (ProbeKind::Mmap, "mmap"),
    (ProbeKind::Munmap, "munmap"),
    (ProbeKind::Mremap, "mremap"),
    (ProbeKind::Loader, "loader"),
    (ProbeKind::Exit, "exit"),
    (ProbeKind::Prctl, "prctl"),
    (ProbeKind::Syscall, "syscall"),
    (ProbeKind::Execve, "execve"),
    (ProbeKind::A64l, "a64l"),
    (ProbeKind::Setenv, "setenv"),
    (ProbeKind::Putenv, "putenv"),
    (ProbeKind::Unsetenv, "unsetenv"),
    (ProbeKind::CudaAlloc, "cu_alloc"),
    (ProbeKind::CudaManaged, "cu_managed"),
    (ProbeKind::CudaPitched, "cu_pitched"),
    (ProbeKind::CudaPooled, "cu_pooled"),
    (ProbeKind::CudaPinned, "cu_pinned"),
    (ProbeKind::CudaCreate, "cu_create"),
    (ProbeKind::CudaFree, "cu_free"),
    (ProbeKind::CudaRelease, "cu_release"),
    (ProbeKind::CudaMap, "cu_map"),
    (ProbeKind::CudaUnmap, "cu_unmap"),
    (ProbeKind::CudaDestroy, "cu_destroy"),
    (ProbeKind::CudaReset, "cu_reset"),
    (ProbeKind::CudaLetGo, "cu_let_go"),
    (ProbeKind::TorchTrace, "torch_trace"),
    (ProbeKind::TorchUsage, "torch_usage"),
    (ProbeKind::TorchOom, "torch_oom"),
    (ProbeKind::Arena, "arena"),
    (ProbeKind::MemMalloc, "mem_malloc"),
    (ProbeKind::MemCalloc, "mem_calloc"),
    (ProbeKind::MemRealloc, "mem_realloc"),
    (ProbeKind::MemFree, "mem_free"),
    (ProbeKind::ObjectMalloc, "object_malloc"),
    (ProbeKind::ObjectCalloc, "object_calloc"),
    (ProbeKind::ObjectRealloc, "object_realloc"),
    (ProbeKind::ObjectFree, "object_free"),
];

impl ProbeKind {
    /// An entry of the index is a name of 24 bytes, and then two offsets of 4 bytes.
    fn offset(self, which: usize) -> u64 {
        let entry = &PROBE_TEXT[trampoline::INDEX as usize..].as_chunks::<32>().0[self as usize];
        debug_assert!(entry.starts_with(KINDS[self as usize].1.as_bytes()));
        u32::from_le_bytes(entry[24..].as_chunks::<4>().0[which]).into()
    }

    /// Where the probe starts in a trampoline page.
    pub(super) fn entry(self) -> u64 {
        self.offset(0)
    }

    /// Where the displaced instructions and the jump back into the real function go.
    pub(super) fn resume(self) -> u64 {
        self.offset(1)
    }

    pub(super) fn from_resume(offset: u64) -> Option<Self> {
        KINDS.iter().map(|&(kind, _)| kind).find(|kind| kind.resume() == offset)
    }

    /// What reports call the allocator behind this probe.
    pub fn allocator_name(self) -> &'static str {
        match self {
            Self::New => "operator new",
            Self::CudaAlloc => "cuMemAlloc",
            Self::CudaManaged => "cuMemAllocManaged",
            Self::CudaPitched => "cuMemAllocPitch",
            Self::CudaPooled => "cuMemAllocAsync",
            Self::CudaPinned => "cuMemHostAlloc",
            Self::CudaCreate => "cuMemCreate",
            Self::TorchTrace | Self::TorchUsage | Self::TorchOom => "CUDA caching allocator",
            _ if self.is_python() => "pymalloc",
            _ => KINDS[self as usize].1,
        }
    }

    pub fn is_python(self) -> bool {
        self as usize >= Self::Arena as usize
    }

    /// Whether it reports the starts and ends of sections.
    pub fn is_mark(self) -> bool {
        matches!(self, Self::A64l | Self::Setenv | Self::Putenv | Self::Unsetenv)
    }

    pub fn is_for_gpu(self) -> bool {
        (Self::CudaAlloc as usize..Self::Arena as usize).contains(&(self as usize))
    }

    /// Whether memory is given back through it. Without such a probe, that memory would look leaked.
    pub(super) fn ends_blocks(self) -> bool {
        use ProbeKind::*;
        matches!(self, Free | Realloc | Munmap | Mremap | CudaFree | CudaRelease | CudaUnmap)
    }

    /// Where its pointer is in one of CPython's allocator tables, which start with a context.
    pub(super) fn table_offset(self) -> u64 {
        match self {
            Self::MemCalloc | Self::ObjectCalloc => 16,
            Self::MemRealloc | Self::ObjectRealloc => 24,
            Self::MemFree | Self::ObjectFree => 32,
            _ => 8,
        }
    }

    pub fn is_mapping(self) -> bool {
        matches!(self, Self::Mmap | Self::Mremap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_has_its_own_blank_in_the_text() {
        for (index, (kind, name)) in KINDS.into_iter().enumerate() {
            assert_eq!(kind as usize, index);
            assert!(PROBE_TEXT[trampoline::INDEX as usize + 32 * index..].starts_with(format!("{name}\0").as_bytes()));
            let blank = &PROBE_TEXT[kind.resume() as usize..][..trampoline::RESUME_SIZE as usize];
            assert!(blank.iter().all(|&byte| byte == blank[0]), "{name} has code in its blank");
            assert_eq!(ProbeKind::from_resume(kind.resume()), Some(kind));
        }
    }
}
