//! Gives each node an ID of 32 bits, by which DevTools finds it again in another save of the process.
//!
//! An ID is a hash of the node's identity. Of those that collide, the first keeps it, and the others hash again.

use rustc_hash::FxHashSet;

/// 2⁶⁴ over the golden ratio, which spreads addresses at equal distances better than chance would.
const SPREADER: u64 = 0x9e37_79b9_7f4a_7c15;

fn hash(identity: u64, attempt: u64) -> u32 {
    (identity.wrapping_add(attempt.reverse_bits() >> 1).wrapping_mul(SPREADER) >> 32) as u32
}

pub struct NodeIds {
    /// Each node's first hash, sorted.
    first_choices: Vec<u32>,
    /// The hashes that several nodes have, until one of them is given it.
    contested: FxHashSet<u32>,
    /// Those of them that are given, and all later choices.
    taken: FxHashSet<u32>,
}

impl NodeIds {
    pub fn new(identities: impl Iterator<Item = u64>, count: usize) -> Self {
        let mut first_choices = Vec::with_capacity(count);
        first_choices.extend(identities.map(|identity| hash(identity, 0)));
        first_choices.sort_unstable();
        let contested = first_choices.windows(2).filter(|pair| pair[0] == pair[1]).map(|pair| pair[0]).collect();
        Self { first_choices, contested, taken: FxHashSet::default() }
    }

    /// To be called once for each of the identities.
    pub fn assign(&mut self, identity: u64) -> u32 {
        let mut id = hash(identity, 0);
        if self.contested.remove(&id) {
            self.taken.insert(id);
        } else if self.taken.contains(&id) {
            let mut attempt = 0;
            while self.first_choices.binary_search(&id).is_ok() || !self.taken.insert(id) {
                attempt += 1;
                id = hash(identity, attempt);
            }
        }
        id
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(identities: &[u64]) -> Vec<u32> {
        let mut ids = NodeIds::new(identities.iter().copied(), identities.len());
        identities.iter().map(|&identity| ids.assign(identity)).collect()
    }

    #[test]
    fn ids_are_unique_and_nearly_all_outlast_the_growth_of_the_heap() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut identities: Vec<u64> = (0..400_000).map(|_| 16 * random.u64(..1 << 43)).collect();
        identities.extend([7; 20]);
        let after = ids(&identities);
        assert_eq!(after.iter().collect::<FxHashSet<_>>().len(), identities.len());
        let before = ids(&identities[200_000..]);
        let changed = before.iter().zip(&after[200_000..]).filter(|(old, new)| old != new).count();
        assert!((1..40).contains(&changed), "{changed}");
    }
}
