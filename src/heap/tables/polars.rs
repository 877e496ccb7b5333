//! polars's frames. Rust leaves no type information behind, so each step is checked against another: a column against
//! its frame's height, an array against the size in its table of methods, and a buffer against its storage.

use super::{FoundColumn, FoundTable, MOST_COLUMNS};
use crate::remote::Memory;
use crate::remote::memory::ranges::Ranges;
use crate::remote::memory::words;
use std::cell::Cell;
use std::ops::Range;

/// The Python object has the address of its columns, their number and the height in a row, within so many bytes.
const WRAPPER_SIZE: usize = 72;

// In a column. Its first byte is the type of a constant, and for any other column the number of types that there are.
const COLUMN_SIZE: u64 = 160;
const SERIES: u64 = 8;
const CONSTANT_NAME: u64 = 96;
const CONSTANT_LENGTH: u64 = 120;
/// A constant has a series too, once that has been asked for.
const CONSTANT_SERIES: [u64; 2] = [128, 136];

/// The two counts at the start of an `Arc`.
const COUNTS: u64 = 16;
/// In a table of methods.
const SIZE_OF_OBJECT: u64 = 8;
/// A type comes first in a field, and in a series that is stored as another type, as dates are.
const TYPE_SIZE: u64 = 48;

// In a series.
const SERIES_SIZE: u64 = 56;
const CHUNKS: u64 = 8;
const CHUNK_COUNT: u64 = 16;
const FIELD: u64 = 24;
const LENGTH: u64 = 32;

/// An array starts with Arrow's type, unless it is of structs.
const ARRAY_BODY: u64 = 32;
const ARROW_BOOLEAN: u8 = 1;
const MOST_FIELDS: u64 = 1 << 16;
const BUFFER_SIZE: u64 = 24;
const BITMAP_SIZE: u64 = 32;
const BOX_SIZE: u64 = 16;
const VIEW_SIZE: u64 = 16;

// In a buffer's storage.
const STORAGE_START: u64 = 32;
const STORAGE_BYTES: u64 = 40;

/// A string this long is stored in place. Its last byte is then text, or `SHORT_STRING` and its length.
const STRING_SIZE: usize = 24;
const SHORT_STRING: u8 = 0xc0;
const LONG_STRING: u8 = 0xd8;

const LONGEST_NAME: u64 = 200;
const LARGEST_SIZE: u64 = 1 << 44;
const DEEPEST_NESTING: u32 = 16;
/// One reader follows this many entries of vectors, and no more.
const MOST_ELEMENTS: u64 = 1 << 20;

/// In the order of their numbers, each with the bytes of a value if it is stored as a number.
#[rustfmt::skip]
const TYPES: [(&str, u64); 29] = [
    ("Boolean", 0), ("UInt8", 1), ("UInt16", 2), ("UInt32", 4), ("UInt64", 8), ("UInt128", 16), ("Int8", 1),
    ("Int16", 2), ("Int32", 4), ("Int64", 8), ("Int128", 16), ("Float16", 2), ("Float32", 4), ("Float64", 8),
    ("Decimal", 16), ("String", 0), ("Binary", 0), ("BinaryOffset", 0), ("Date", 4), ("Datetime", 8), ("Duration", 8),
    ("Time", 8), ("Array", 0), ("List", 0), ("Object", 0), ("Null", 0), ("Categorical", 0), ("Enum", 0), ("Struct", 0),
];

/// A release is told by how many types it has. `None` for one that is unknown.
fn type_named(number: u8, types: u8) -> Option<(&'static str, u64)> {
    let missing: &[&str] = match types {
        28 => &["UInt128", "Float16"],
        29 => &["Float16"],
        31 | 32 => &[],
        _ => return None,
    };
    TYPES.into_iter().filter(|(name, _)| !missing.contains(name)).nth(number.into())
}

/// All of a buffer's storage, and how many elements of it are shown.
struct Buffer {
    storage: Range<u64>,
    start: u64,
    length: u64,
}

pub struct PolarsReader<'a, M> {
    memory: &'a M,
    elements_left: Cell<u64>,
}

impl<'a, M: Memory> PolarsReader<'a, M> {
    pub fn new(memory: &'a M) -> Self {
        Self { memory, elements_left: Cell::new(MOST_ELEMENTS) }
    }

    /// What a `PyDataFrame` has. `None` unless every column is understood.
    pub fn read(&self, object: u64) -> Option<FoundTable> {
        let fields: Vec<u64> = words(&self.memory.read_up_to(object, WRAPPER_SIZE)).collect();
        fields.windows(4).find_map(|fields| {
            let &[capacity, start, count, rows] = fields else { return None };
            if count == 0 || count > capacity || capacity > MOST_ELEMENTS || rows > LARGEST_SIZE {
                return None;
            }
            let columns = self.elements(start, count.min(MOST_COLUMNS as u64), COLUMN_SIZE);
            let types = columns.iter().map(|&column| self.first_byte(column)).max()?;
            let columns = columns.into_iter().map(|column| self.column(column, rows, types)).collect::<Option<_>>()?;
            Some(FoundTable { rows, columns })
        })
    }

    fn first_byte(&self, address: u64) -> u8 {
        self.memory.peek(address, 0) as u8
    }

    /// Their addresses.
    fn elements(&self, start: u64, count: u64, size: u64) -> Vec<u64> {
        let count = count.min(self.elements_left.get());
        self.elements_left.set(self.elements_left.get() - count);
        (0..count).map(|index| start.wrapping_add(index * size)).collect()
    }

    /// The address and size of the object that a pointer and the table of methods behind it stand for.
    fn boxed(&self, pointer: u64) -> (u64, u64) {
        (self.memory.peek(pointer, 0), self.memory.peek(self.memory.peek(pointer, 8), SIZE_OF_OBJECT))
    }

    fn column(&self, column: u64, rows: u64, types: u8) -> Option<FoundColumn> {
        let number = self.first_byte(column);
        let series_at = |offset: u64| self.series(column.wrapping_add(offset), rows, types);
        if number == types
            && let Some(found) = series_at(SERIES)
        {
            return Some(found);
        }
        (self.memory.peek(column, CONSTANT_LENGTH) == rows).then_some(())?;
        let name = self.string(column.wrapping_add(CONSTANT_NAME));
        let stored = CONSTANT_SERIES.into_iter().filter_map(series_at).find(|it| it.name == name);
        let dtype = type_named(number, types).map_or("unknown", |(name, _)| name).into();
        Some(FoundColumn { name, dtype, ..stored.unwrap_or_default() })
    }

    fn series(&self, pointer: u64, rows: u64, types: u8) -> Option<FoundColumn> {
        let memory = self.memory;
        let (shared, size) = self.boxed(pointer);
        let outer = shared.wrapping_add(COUNTS);
        let series = outer.wrapping_add(if size == SERIES_SIZE { 0 } else { TYPE_SIZE });
        (size >= SERIES_SIZE && memory.peek(series, LENGTH) == rows).then_some(())?;
        let field = memory.peek(series, FIELD).wrapping_add(COUNTS);
        let type_at = |address: u64| type_named(self.first_byte(address), types);
        let dtype = match (type_at(if series == outer { field } else { outer }), type_at(field)) {
            (Some((name, _)), _) => name,
            // Early releases store no type where it has no parameters.
            (None, Some(("Int32", _))) if self.first_byte(outer) == types => "Date",
            (None, Some(("Int64", _))) if self.first_byte(outer) == types => "Time",
            (None, _) => "unknown",
        };
        let mut column = FoundColumn {
            name: self.string(field.wrapping_add(TYPE_SIZE)),
            dtype: dtype.into(),
            ..FoundColumn::default()
        };
        let width = type_at(field).map_or(0, |(_, width)| width);
        for chunk in self.elements(memory.peek(series, CHUNKS), memory.peek(series, CHUNK_COUNT), BOX_SIZE) {
            let before = column.buffers.len();
            let share = self.add_array(chunk, width, DEEPEST_NESTING, &mut column.buffers);
            let bytes: f64 = column.buffers[before..].iter().map(|it| (it.end - it.start) as f64).sum();
            // What is of Python's objects or of nulls alone has no buffers.
            column.shown = column.shown.saturating_add((bytes * share.unwrap_or(1.0).min(1.0)) as u64);
        }
        // Chunks may share their buffers.
        column.shown = column.shown.min(column.buffers.iter().cloned().collect::<Ranges>().total());
        Some(column)
    }

    /// Returns the share of its buffers that the array shows, if that is known. `width` is that of a number, or zero.
    fn add_array(&self, pointer: u64, width: u64, depth: u32, buffers: &mut Vec<Range<u64>>) -> Option<f64> {
        let memory = self.memory;
        let (array, size) = self.boxed(pointer);
        let (depth, body) = (depth.checked_sub(1)?, array.wrapping_add(ARRAY_BODY));
        let in_body = |offset: u64| body.wrapping_add(offset);
        let share = |buffer: &Buffer, width: u64| {
            let whole = buffer.storage.end - buffer.storage.start;
            (width > 0 && whole > 0).then(|| buffer.length as f64 * width as f64 / whole as f64)
        };
        let (validity, shown) = match size.checked_sub(ARRAY_BODY + BITMAP_SIZE)? {
            // Numbers.
            BUFFER_SIZE => {
                let values = self.buffer(body)?;
                buffers.push(values.storage.clone());
                (in_body(BUFFER_SIZE), share(&values, width))
            }
            // Three kinds have this size. Structs have the number of their fields where the others have a pointer.
            BITMAP_SIZE => {
                if memory.peek(body, 0) <= MOST_FIELDS {
                    for child in self.elements(memory.peek(array, 8), memory.peek(array, 16), BOX_SIZE) {
                        self.add_array(child, 0, depth, buffers);
                    }
                } else if self.first_byte(array) == ARROW_BOOLEAN {
                    buffers.extend(self.storage(body));
                } else {
                    // Lists of a fixed length.
                    self.add_array(body, 0, depth, buffers);
                }
                (in_body(BITMAP_SIZE), None)
            }
            // Lists: their offsets, and the array of all their entries.
            40 => {
                let offsets = self.buffer(body)?;
                buffers.push(offsets.storage.clone());
                self.add_array(in_body(BUFFER_SIZE), 0, depth, buffers);
                (in_body(BUFFER_SIZE + BOX_SIZE), share(&offsets, 8))
            }
            // Strings: a view for each, and the buffers of those that are too long for it.
            rest @ (56 | 64) => {
                let views = self.buffer(body)?;
                buffers.push(views.storage.clone());
                // The buffers are listed in an `Arc` or, in later releases, in a buffer.
                let list = in_body(BUFFER_SIZE);
                let (start, count, list_size) = match rest {
                    56 => (memory.peek(list, 0).wrapping_add(COUNTS), memory.peek(list, 8), BOX_SIZE),
                    _ => self.buffer(list).map(|it| (it.start, it.length, BUFFER_SIZE))?,
                };
                buffers.extend(self.elements(start, count, BUFFER_SIZE).into_iter().filter_map(|it| self.storage(it)));
                (list.wrapping_add(list_size), share(&views, VIEW_SIZE))
            }
            _ => return None,
        };
        buffers.extend(self.storage(validity));
        shown
    }

    /// Of the buffer or bitmap at this address. One that is absent has none.
    fn storage(&self, address: u64) -> Option<Range<u64>> {
        let storage = Some(self.memory.peek(address, 0)).filter(|&it| it != 0)?;
        let [start, bytes] = [STORAGE_START, STORAGE_BYTES].map(|field| self.memory.peek(storage, field));
        (start > 0 && start < 1 << 57 && bytes < LARGEST_SIZE).then(|| start..start + bytes)
    }

    fn buffer(&self, address: u64) -> Option<Buffer> {
        let (storage, start) = (self.storage(address)?, self.memory.peek(address, 8));
        let length = self.memory.peek(address, 16);
        (storage.start..=storage.end).contains(&start).then_some(Buffer { storage, start, length })
    }

    fn string(&self, address: u64) -> String {
        let memory = self.memory;
        let Ok(inline) = memory.read_array::<STRING_SIZE>(address) else { return String::new() };
        let text = match inline[STRING_SIZE - 1] {
            LONG_STRING.. => memory.read_up_to(memory.peek(address, 0), memory.peek(address, 8).min(LONGEST_NAME) as _),
            last @ SHORT_STRING.. => inline[..usize::from(last - SHORT_STRING)].to_vec(),
            _ => inline.to_vec(),
        };
        String::from_utf8_lossy(&text).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::MadeUpMemory;
    use proptest::prelude::*;

    const WRAPPER: u64 = 0x10000;

    /// A frame that shows 10 of the 100 rows of its column `x`.
    fn frame() -> MadeUpMemory {
        let mut memory = MadeUpMemory::default();
        let at = |number: u64| WRAPPER + 0x100 * number;
        let objects: [&[u64]; 9] = [
            &[1, 0, 0, 4, at(1), 1, 10],
            &[32, at(2), at(3)],
            &[1, 1, 1, at(4), 1, at(5), 10],
            &[0, SERIES_SIZE],
            &[at(6), at(7)],
            &[1, 1, 9, 0, 0, 0, 0, 0, b'x'.into(), 0, 0xc1 << 56],
            &[5, 0, 0, 0, at(8), 0x90000, 10, 0],
            &[0, 88],
            &[0, 0, 0, 1, 0x90000, 800],
        ];
        for (object, number) in objects.into_iter().zip(0..) {
            memory.put(at(number), object);
        }
        memory
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_damaged_frame_ends_within_the_bound(damaged in frame().damaged()) {
            let table = PolarsReader::new(&&frame()).read(WRAPPER).unwrap();
            let FoundColumn { name, dtype, buffers, shown, .. } = &table.columns[0];
            prop_assert_eq!((&**name, &**dtype, buffers[0].clone(), *shown), ("x", "Int64", 0x90000..0x90320, 80));

            let memory = &damaged;
            let reader = PolarsReader { elements_left: Cell::new(100), memory: &memory };
            let columns = reader.read(WRAPPER).unwrap_or_default().columns;
            prop_assert!(columns.iter().map(|column| column.buffers.len()).sum::<usize>() <= 100 * 50);
        }
    }
}
