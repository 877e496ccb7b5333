//! The stack that a thread has given for its next event on a device.

use super::sums::Block;
use crate::recording::StackId;

#[derive(Clone, Copy)]
pub struct PendingStack {
    pub stack: StackId,
    pub size: u64,
    pub scale: f64,
    /// It goes through PyTorch's allocator, which is most likely taking a segment.
    pub is_segment: bool,
    /// Its failure is one that PyTorch catches itself.
    pub is_plan_search: bool,
}

impl PendingStack {
    pub fn block_at(&self, address: u64) -> Block {
        Block::whole(self.stack, address..address.saturating_add(self.size), self.scale)
    }
}
