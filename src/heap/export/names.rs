//! The names of nodes and edges, each kept once.

use rustc_hash::FxHashMap;

pub type NameId = u32;

/// Keys and tensors' shapes may all differ, so only this many of them are kept.
const MOST_FROM_DATA: usize = 50_000;

#[derive(Default)]
pub struct Names {
    ids: FxHashMap<Box<str>, NameId>,
    from_data: usize,
}

impl Names {
    pub fn find(&self, name: &str) -> Option<NameId> {
        self.ids.get(name).copied()
    }

    pub fn add(&mut self, name: &str) -> NameId {
        if let Some(id) = self.find(name) {
            return id;
        }
        let id = self.ids.len() as NameId;
        self.ids.insert(name.into(), id);
        id
    }

    /// For a name that comes from the program's data, and not from its code. A new one needs room, and to be confirmed.
    pub fn add_from_data(&mut self, name: &str, is_confirmed: impl FnOnce() -> bool) -> Option<NameId> {
        if let Some(id) = self.find(name) {
            return Some(id);
        }
        (self.from_data < MOST_FROM_DATA && is_confirmed()).then(|| {
            self.from_data += 1;
            self.add(name)
        })
    }

    /// In the order of their IDs.
    pub fn list(&self) -> Vec<&str> {
        let mut list = vec![""; self.ids.len()];
        for (name, &id) in &self.ids {
            list[id as usize] = name;
        }
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_takes_no_room_from_the_names_of_code() {
        let mut names = Names::default();
        let kept =
            (0..2 * MOST_FROM_DATA).filter_map(|number| names.add_from_data(&number.to_string(), || true)).count();
        assert_eq!((kept, names.add_from_data("7", || false)), (MOST_FROM_DATA, Some(7)));
        let id = names.add("variable");
        assert_eq!(names.list()[id as usize], "variable");
    }
}
