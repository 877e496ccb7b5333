//! A sampled block, and sums over such blocks.

use crate::recording::{Estimate, Held, StackId};
use std::ops::Range;

#[derive(Clone, Debug)]
pub struct Block {
    pub stack: StackId,
    pub range: Range<u64>,
    pub scale: f64,
    /// The resident part, from 0 to 1.
    pub share: f64,
    /// False while `share` is only presumed.
    pub is_weighed: bool,
    /// Known from a page fault, so nobody will tell us of its end.
    pub is_page: bool,
    /// A copy of a shared page, which makes this process no larger.
    pub is_copy: bool,
}

impl Block {
    /// A block from a call, all of which is known to be resident.
    pub fn whole(stack: StackId, range: Range<u64>, scale: f64) -> Self {
        Self { stack, range, scale, share: 1.0, is_weighed: true, is_page: false, is_copy: false }
    }

    pub fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Of all the blocks that it stands for.
    pub fn resident(&self) -> f64 {
        self.size() as f64 * self.share * self.scale
    }
}

/// A sum of samples. One that stands for `scale` blocks of `size` adds `size² × scale × (scale − 1)` to the variance.
#[derive(Clone, Copy, Default)]
pub struct Sum {
    pub bytes: f64,
    variance: f64,
}

impl Sum {
    pub fn add(&mut self, sign: f64, size: f64, scale: f64) {
        self.bytes += sign * size * scale;
        self.variance += sign * size * size * scale * (scale - 1.0);
    }

    /// The low end of its 95% range.
    pub fn at_least(self) -> f64 {
        (self.bytes - 2.0 * self.variance.max(0.0).sqrt()).max(0.0)
    }

    pub fn estimate(self) -> Estimate {
        Estimate { bytes: self.bytes.round() as u64, variance: self.variance.max(0.0) as f32 }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Holding {
    pub samples: i64,
    pub resident: Sum,
    pub requested: Sum,
    unweighed: f64,
    blocks: f64,
}

impl Holding {
    pub fn add(&mut self, sign: i64, block: &Block) {
        let size = block.size() as f64;
        let factor = sign as f64;
        self.samples += sign;
        self.resident.add(factor, size * block.share, block.scale);
        self.requested.add(factor, size, block.scale);
        self.unweighed += if block.is_weighed { 0.0 } else { factor * size * block.share * block.scale };
        self.blocks += factor * block.scale;
        if self.samples == 0 {
            // Rounding errors must not outlive the blocks.
            *self = Self::default();
        }
    }

    pub fn held(&self) -> Held {
        let (unweighed, blocks) = (self.unweighed.round() as u64, self.blocks.round() as u64);
        Held { resident: self.resident.estimate(), requested: self.requested.estimate(), unweighed, blocks }
    }
}
