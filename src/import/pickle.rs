//! Reads a pickle of plain data: numbers, strings, lists, tuples and dictionaries. Nothing in it is ever run.
//!
//! A snapshot refers to the same frames from every event. So values are numbered here, and never copied, which also
//! keeps a small file from unfolding into a huge one.

const DEEPEST: u8 = 100;
/// A container counts as several, so this bounds the memory to about 2 GiB.
const MOST_VALUES: u64 = 200_000_000;
const WEIGHT_OF_CONTAINER: u64 = 8;
const MOST_PENDING: usize = 10_000_000;
const MOST_MARKS: usize = 2 * DEEPEST as usize;

pub const SHORTER: &str = "Record fewer events, with torch.cuda.memory._record_memory_history(max_entries=100000).";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the pickle is cut off\nCopy it again from where it was made.")]
    Cut,
    #[error("the pickle is damaged at byte {0}\nCopy it again from where it was made.")]
    Damaged(usize),
    #[error(
        "the pickle holds Python objects, and PyTorch's snapshot has only plain data\n\
         Nothing in it was run. Give a file that torch.cuda.memory._dump_snapshot() wrote."
    )]
    HasObjects,
    #[error(
        "the pickle is nested more than {DEEPEST} deep\nGive a file that torch.cuda.memory._dump_snapshot() wrote."
    )]
    TooDeep,
    #[error("the pickle has more than {} million values\n{SHORTER}", MOST_VALUES / 1_000_000)]
    TooLarge,
}

/// Each but the first two holds an index into one of the pickle's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Value {
    /// `None`, or something that a snapshot's reader does not need, such as a float.
    Other,
    Small(i32),
    Large(u32),
    Text(u32),
    /// Also a tuple or a set.
    List(u32),
    Dict(u32),
}

struct Container {
    /// A dictionary's keys and values take turns.
    items: Vec<Value>,
    depth: u8,
}

#[derive(Default)]
pub struct Pickle<'a> {
    numbers: Vec<u64>,
    texts: Vec<&'a [u8]>,
    containers: Vec<Container>,
}

impl<'a> Pickle<'a> {
    /// With its outermost value. It must be of protocol 2 or later.
    pub fn parse(bytes: &'a [u8]) -> Result<(Self, Value), Error> {
        let mut parser = Parser { bytes, ..Parser::default() };
        loop {
            if let Some(root) = parser.step()? {
                return Ok((parser.pickle, root));
            }
        }
    }

    /// `None` if it is no number, or negative.
    pub fn number(&self, value: Value) -> Option<u64> {
        match value {
            Value::Small(number) => number.try_into().ok(),
            Value::Large(index) => Some(self.numbers[index as usize]),
            _ => None,
        }
    }

    pub fn bytes(&self, value: Value) -> &'a [u8] {
        if let Value::Text(index) = value { self.texts[index as usize] } else { &[] }
    }

    /// Empty for anything but a list.
    pub fn items(&self, value: Value) -> &[Value] {
        if let Value::List(index) = value { &self.containers[index as usize].items } else { &[] }
    }

    /// Looks only among the first entries, so that one huge dictionary cannot be searched again and again.
    pub fn get(&self, dict: Value, key: &str) -> Value {
        const MOST_SEARCHED: usize = 64;
        let Value::Dict(index) = dict else { return Value::Other };
        let mut entries = self.containers[index as usize].items.chunks_exact(2).take(MOST_SEARCHED);
        entries.find(|entry| self.bytes(entry[0]) == key.as_bytes()).map_or(Value::Other, |entry| entry[1])
    }

    fn depth(&self, value: Value) -> u8 {
        if let Value::List(index) | Value::Dict(index) = value { self.containers[index as usize].depth } else { 0 }
    }
}

#[derive(Default)]
struct Parser<'a> {
    bytes: &'a [u8],
    at: usize,
    pickle: Pickle<'a>,
    stack: Vec<Value>,
    marks: Vec<usize>,
    memo: Vec<Value>,
    weight: u64,
}

/// As Python's `pickletools` names them.
mod opcode {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const GLOBAL: u8 = b'c';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const SHORT_BINUNICODE: u8 = 0x8c;
    pub const EMPTY_SET: u8 = 0x8f;
    pub const ADDITEMS: u8 = 0x90;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
}

impl<'a> Parser<'a> {
    /// Returns the outermost value at the end.
    fn step(&mut self) -> Result<Option<Value>, Error> {
        use opcode::*;
        match self.take(1)?[0] {
            STOP => return self.top().map(Some),
            PROTO => drop(self.take(1)?),
            FRAME => drop(self.take(8)?),
            MARK if self.marks.len() >= MOST_MARKS => return Err(Error::TooDeep),
            MARK => self.marks.push(self.stack.len()),
            NONE => self.push(Value::Other)?,
            code @ (NEWTRUE | NEWFALSE) => self.push(Value::Small((code == NEWTRUE).into()))?,
            BINFLOAT => self.take(8).and_then(|_| self.push(Value::Other))?,
            BININT => self.push_small(4)?,
            BININT1 => self.push_small(1)?,
            BININT2 => self.push_small(2)?,
            LONG1 => self.push_large()?,
            SHORT_BINUNICODE | SHORT_BINBYTES => self.push_text(1)?,
            BINUNICODE | BINBYTES => self.push_text(4)?,
            EMPTY_LIST | EMPTY_TUPLE | EMPTY_SET => self.push_container(Value::List, Vec::new())?,
            EMPTY_DICT => self.push_container(Value::Dict, Vec::new())?,
            code @ TUPLE1..=TUPLE3 => {
                self.pop(usize::from(code - TUPLE1) + 1).and_then(|it| self.push_container(Value::List, it))?
            }
            TUPLE => self.pop_to_mark().and_then(|items| self.push_container(Value::List, items))?,
            APPEND => self.pop(1).and_then(|items| self.extend_top(items))?,
            SETITEM => self.pop(2).and_then(|items| self.extend_top(items))?,
            APPENDS | SETITEMS | ADDITEMS => self.pop_to_mark().and_then(|items| self.extend_top(items))?,
            MEMOIZE => self.remember(self.memo.len() as u64)?,
            BINPUT => self.unsigned(1).and_then(|index| self.remember(index))?,
            LONG_BINPUT => self.unsigned(4).and_then(|index| self.remember(index))?,
            BINGET => self.recall(1)?,
            LONG_BINGET => self.recall(4)?,
            GLOBAL | STACK_GLOBAL | REDUCE | BINPERSID => return Err(Error::HasObjects),
            _ => return Err(self.damage()),
        }
        Ok(None)
    }

    fn damage(&self) -> Error {
        Error::Damaged(self.at)
    }

    fn take(&mut self, length: u64) -> Result<&'a [u8], Error> {
        let taken = self.bytes[self.at..].get(..length as usize).ok_or(Error::Cut)?;
        self.at += taken.len();
        Ok(taken)
    }

    fn unsigned(&mut self, length: u64) -> Result<u64, Error> {
        Ok(self.take(length)?.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn add_weight(&mut self, weight: u64) -> Result<(), Error> {
        self.weight += weight;
        if self.weight > MOST_VALUES { Err(Error::TooLarge) } else { Ok(()) }
    }

    fn push(&mut self, value: Value) -> Result<(), Error> {
        // Python's pickler leaves few values waiting for their container, unless containers are nested.
        if self.stack.len() >= MOST_PENDING {
            return Err(Error::TooDeep);
        }
        self.stack.push(value);
        self.add_weight(1)
    }

    fn push_small(&mut self, length: u64) -> Result<(), Error> {
        let number = self.unsigned(length)?;
        self.push(Value::Small(number as u32 as i32))
    }

    /// PyTorch may give a high address as a negative number, so all that fits 64 bits is kept as its bits.
    fn push_large(&mut self) -> Result<(), Error> {
        let length = self.unsigned(1)?;
        let bytes = self.take(length)?;
        let filling = if bytes.last().is_some_and(|&byte| byte >= 0x80) { u64::MAX } else { 0 };
        self.pickle.numbers.push(bytes.iter().rev().fold(filling, |number, &byte| number << 8 | u64::from(byte)));
        self.add_weight(1)?;
        self.push(Value::Large(self.pickle.numbers.len() as u32 - 1))
    }

    fn push_text(&mut self, size_of_length: u64) -> Result<(), Error> {
        let length = self.unsigned(size_of_length)?;
        let text = self.take(length)?;
        self.pickle.texts.push(text);
        self.add_weight(2)?;
        self.push(Value::Text(self.pickle.texts.len() as u32 - 1))
    }

    fn push_container(&mut self, kind: fn(u32) -> Value, items: Vec<Value>) -> Result<(), Error> {
        self.pickle.containers.push(Container { items: Vec::new(), depth: 1 });
        self.add_weight(WEIGHT_OF_CONTAINER)?;
        self.push(kind(self.pickle.containers.len() as u32 - 1))?;
        self.extend_top(items)
    }

    fn top(&self) -> Result<Value, Error> {
        self.stack.last().copied().ok_or(self.damage())
    }

    fn pop(&mut self, count: usize) -> Result<Vec<Value>, Error> {
        let start = self.stack.len().checked_sub(count).ok_or(self.damage())?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Value>, Error> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark)).ok_or(self.damage())?;
        self.pop(count)
    }

    fn extend_top(&mut self, items: Vec<Value>) -> Result<(), Error> {
        let (Value::List(index) | Value::Dict(index)) = self.top()? else { return Err(self.damage()) };
        let below = items.iter().map(|&item| self.pickle.depth(item)).max().unwrap_or(0);
        if below >= DEEPEST {
            return Err(Error::TooDeep);
        }
        let container = &mut self.pickle.containers[index as usize];
        container.depth = container.depth.max(below + 1);
        if container.items.is_empty() {
            container.items = items
        } else {
            container.items.extend(items)
        }
        Ok(())
    }

    /// Picklers number their values in turn, from 0 or 1.
    fn remember(&mut self, index: u64) -> Result<(), Error> {
        let (value, index) = (self.top()?, index as usize);
        if index > self.memo.len() + 1 {
            return Err(self.damage());
        }
        self.memo.resize(self.memo.len().max(index + 1), Value::Other);
        self.memo[index] = value;
        self.add_weight(1)
    }

    fn recall(&mut self, size_of_index: u64) -> Result<(), Error> {
        let index = self.unsigned(size_of_index)?;
        let value = *self.memo.get(index as usize).ok_or(self.damage())?;
        self.push(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    #[test]
    fn nesting_and_objects_are_refused() {
        let nested = |depth| [b"\x80\x04".to_vec(), b"]".repeat(depth), b"a".repeat(depth - 1), b".".to_vec()].concat();
        assert!(Pickle::parse(&nested(DEEPEST.into())).is_ok());
        assert_eq!(Pickle::parse(&nested(100_000)).err(), Some(Error::TooDeep));
        assert_eq!(Pickle::parse(b"\x80\x02cbuiltins\nlen\n.").err(), Some(Error::HasObjects));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn what_another_library_writes_is_read_back_and_every_cut_is_noticed(
            entries in prop::collection::btree_map(".{0,9}", prop::collection::vec(any::<u64>(), 0..5), 0..9),
            cut in any::<prop::sample::Index>(),
        ) {
            let bytes = serde_pickle::to_vec(&entries, Default::default()).unwrap();
            let (pickle, root) = Pickle::parse(&bytes).unwrap();
            for (key, numbers) in &entries {
                let read: Option<Vec<u64>> = pickle.items(pickle.get(root, key)).iter().map(|&it| pickle.number(it)).collect();
                prop_assert_eq!(read.as_ref(), Some(numbers));
            }
            prop_assert_eq!(Pickle::parse(&bytes[..cut.index(bytes.len())]).err(), Some(Error::Cut));
        }
    }
}
