//! Pairs the increments of a watched object's reference count with its decrements, to see whose reference stays.

use super::process_view::{Actor, UnwoundStack};
use crate::arch::Store;
use crate::capture::sample::events::BlockId;
use crate::heap::WatchedObject;
use crate::recording::StackId;
use rustc_hash::{FxHashMap, FxHashSet};

/// No single write changes a count by more.
const LARGEST_STEP: i64 = 64;

#[derive(Default)]
pub struct ReferenceTracker {
    /// The references to each object that have not been released, oldest first. `None` once a change was not understood.
    by_object: FxHashMap<BlockId, Option<Vec<Reference>>>,
    /// Those of them that still have a watchpoint.
    watched: FxHashSet<BlockId>,
}

#[derive(Clone, Copy)]
struct Reference {
    stack: StackId,
    actor: Option<Actor>,
    is_presumed: bool,
    is_line_exact: bool,
}

impl ReferenceTracker {
    pub fn note(&mut self, object: BlockId, store: Store, stack: Option<UnwoundStack>) {
        self.watched.insert(object);
        let entry = self.by_object.entry(object).or_insert(Some(Vec::new()));
        if store == Store::Initialises {
            *entry = Some(Vec::new());
        }
        let Some(references) = entry else { return };
        if matches!(store, Store::Unknown | Store::Sets(1))
            && matches!(references[..], [Reference { is_presumed: true, .. }])
        {
            references.clear();
        }
        let step = match store {
            // A new object's count may be written together with its type. If this only cleared the block, the count is set later.
            Store::Unknown if references.is_empty() => 1,
            Store::Unknown => i64::MAX,
            Store::Sets(count) => i64::from(count) - references.len() as i64,
            Store::Initialises => 1,
            // It was for a neighbour, or has cleared a new block whose count is set later.
            Store::Masked => return,
            Store::Adds(step) => step.into(),
        };
        let Some(stack) = stack.filter(|_| step.abs() <= LARGEST_STEP && references.len() as i64 + step >= 0) else {
            *entry = None;
            return;
        };
        for _ in 0..step {
            let UnwoundStack { id, actor, is_line_exact, .. } = stack;
            references.push(Reference { stack: id, actor, is_presumed: store == Store::Unknown, is_line_exact });
        }
        for _ in step..0 {
            references.remove(released_by(references, stack.actor));
        }
    }

    pub fn forget(&mut self, object: BlockId) {
        self.by_object.remove(&object);
        self.watched.remove(&object);
    }

    pub fn note_release(&mut self, object: BlockId) {
        self.watched.remove(&object);
    }

    /// Only an object that is still watched counts. Any other was of the wrong type, or may have been given back since.
    pub fn has_extensions_reference(&self) -> bool {
        let references = self.watched.iter().filter_map(|object| self.by_object.get(object)?.as_ref());
        references.flatten().any(|reference| reference.actor.is_some())
    }

    /// Each object with its count, and the stack that took a reference which stays: an extension's, if one did.
    /// The caller knows its address.
    pub fn unreleased(&self) -> impl Iterator<Item = (BlockId, WatchedObject)> {
        self.by_object.iter().filter_map(|(&object, references)| {
            let references = references.as_ref()?;
            let taker = references.iter().rfind(|it| it.actor.is_some()).or(references.first())?;
            let count = references.len() as u64;
            Some((object, WatchedObject { address: 0, count, taker: taker.stack, is_line_exact: taker.is_line_exact }))
        })
    }
}

/// Code releases its own references first. Otherwise it was handed one, as the caller of a constructor is.
fn released_by(references: &[Reference], actor: Option<Actor>) -> usize {
    let library = |actor: Option<Actor>| actor.map(|actor| actor.module);
    let same_function = references.iter().rposition(|it| it.actor == actor);
    same_function.or_else(|| references.iter().rposition(|it| library(it.actor) == library(actor))).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each change is made by a function of an extension, or by Python where that is 0. The result is the count, and the
    /// number of the change whose reference stays.
    fn outcome(changes: &[(u64, Store)]) -> Option<(u64, StackId)> {
        tracker_after(changes).unreleased().map(|(_, object)| (object.count, object.taker)).next()
    }

    fn tracker_after(changes: &[(u64, Store)]) -> ReferenceTracker {
        let mut tracker = ReferenceTracker::default();
        for (&(function, store), id) in changes.iter().zip(0..) {
            let actor = (function != 0).then_some(Actor { module: function as u32 / 10, function });
            tracker.note(
                1,
                store,
                Some(UnwoundStack {
                    id,
                    is_in_tensor_allocator: false,
                    is_plan_search: false,
                    actor,
                    is_line_exact: true,
                }),
            );
        }
        tracker
    }

    #[test]
    fn a_block_that_is_no_longer_watched_does_not_end_the_search() {
        let mut tracker = tracker_after(&[(10, Store::Initialises)]);
        assert!(tracker.has_extensions_reference());
        tracker.note_release(1);
        assert!(!tracker.has_extensions_reference());
        assert_eq!(tracker.unreleased().count(), 1);
    }

    #[test]
    fn the_reference_that_stays_is_the_one_that_nobody_released() {
        use Store::{Adds, Masked, Sets, Unknown};
        // One extension makes an object for Python, and another takes a reference that it keeps.
        assert_eq!(outcome(&[(10, Sets(1)), (0, Adds(1)), (20, Adds(1)), (0, Adds(-1)), (0, Adds(-1))]), Some((1, 2)));
        // The second releases its own, and nobody the first.
        assert_eq!(outcome(&[(10, Unknown), (10, Sets(1)), (20, Sets(2)), (21, Sets(1))]), Some((1, 1)));
        // An object dies, and its block is used again from a free list.
        assert_eq!(outcome(&[(10, Sets(1)), (0, Adds(-1)), (20, Sets(1))]), Some((1, 2)));
        assert_eq!(outcome(&[(10, Sets(1)), (20, Unknown), (20, Adds(1))]), None);
        assert_eq!(outcome(&[(10, Masked), (0, Sets(1)), (10, Masked), (20, Adds(1))]), Some((2, 3)));
        assert_eq!(outcome(&[(10, Unknown), (20, Adds(1)), (20, Adds(-1))]), Some((1, 0)));
        assert_eq!(outcome(&[(10, Adds(-1)), (20, Sets(1))]), None);
        assert_eq!(outcome(&[(10, Adds(-1)), (20, Store::Initialises)]), Some((1, 1)));
    }
}
