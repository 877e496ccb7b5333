//! What a job's cgroup is charged for. That is a container's figure, and more than its processes' RSS.

/// One reading. The four parts and `other()` add up to `total`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CgroupUsage {
    /// Since the recording of the process began.
    pub time_ms: u64,
    pub name: String,
    /// The user has asked for this cgroup or container. Otherwise it is the one whose limit is nearest.
    pub is_chosen: bool,
    /// Its own, or else the lowest of its ancestors'.
    pub limit: Option<u64>,
    pub total: u64,
    /// The anonymous pages of all its processes.
    pub processes: u64,
    /// Files in a tmpfs, and other shared memory.
    pub shared_memory: u64,
    pub page_cache: u64,
    pub kernel: u64,
    /// The part of the page cache that has not been used lately.
    pub inactive_cache: u64,
    /// The part of the kernel's memory that only caches, such as the names of files.
    pub kernel_cache: u64,
    /// The fullest tmpfs that could account for `shared_memory`, with its bytes.
    pub fullest_tmpfs: Option<(String, u64)>,
}

impl CgroupUsage {
    /// What Kubernetes shows, and evicts pods by.
    pub fn working_set(&self) -> u64 {
        self.total.saturating_sub(self.inactive_cache)
    }

    /// What the kernel cannot drop to make room.
    pub fn needed(&self) -> u64 {
        self.total.saturating_sub(self.page_cache).saturating_sub(self.kernel_cache)
    }

    /// Such as the pages that the kernel has charged in advance.
    pub fn other(&self) -> u64 {
        [self.processes, self.shared_memory, self.page_cache, self.kernel]
            .into_iter()
            .fold(self.total, u64::saturating_sub)
    }
}
