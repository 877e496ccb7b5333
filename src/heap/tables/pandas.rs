//! A `DataFrame` has a manager, whose blocks each have the values of some columns and the places of those.
//! Several of these are Cython's classes, whose fields have no names, so they are told by their types.

use super::arrow::ArrowReader;
use super::{FoundColumn, FoundTable, MOST_COLUMNS, object_column};
use crate::heap::objects::header::small_int;
use crate::heap::objects::{Array, HEAD, MemberReader, Shape};
use crate::pyframes::layout::fixed::WORD;
use crate::remote::Memory;
use std::cell::Cell;
use std::ops::RangeInclusive;

const MOST_FIELDS: u64 = 64;
const MOST_ROWS: u64 = 1 << 36;
/// Of a column of objects, the most rows are looked at for as long as the samples for all frames last.
const SAMPLES_OF_COLUMN: RangeInclusive<u64> = 16..=512;
const MOST_SAMPLES: u64 = 200_000;

pub struct FrameReader<'a, M> {
    objects: &'a MemberReader<'a, M>,
    arrow: &'a ArrowReader<'a, M>,
    samples_left: Cell<u64>,
}

impl<'a, M: Memory> FrameReader<'a, M> {
    pub fn new(objects: &'a MemberReader<'a, M>, arrow: &'a ArrowReader<'a, M>) -> Self {
        Self { objects, arrow, samples_left: Cell::new(MOST_SAMPLES) }
    }

    /// `None` if it is no frame of pandas's, or if the earlier ones have taken all samples.
    pub fn read(&self, frame: u64) -> Option<FoundTable> {
        let manager = self.objects.attribute(frame, "_mgr").filter(|_| self.samples_left.get() > 0)?;
        let axes = self.objects.members(self.field_of_shape(manager, Shape::List)?, 2);
        let names = self.names(axes.first()?.object).unwrap_or_default();
        let mut placed = Vec::new();
        let mut rows = 0;
        for block in self.objects.members(self.field_of_shape(manager, Shape::Tuple)?, MOST_COLUMNS as u64) {
            let (own_rows, columns) = self.columns(self.values_of(block.object)?)?;
            rows = rows.max(own_rows);
            placed.extend(self.places(block.object)?.into_iter().zip(columns).take(MOST_COLUMNS - placed.len()));
            if placed.len() == MOST_COLUMNS {
                break;
            }
        }
        placed.sort_by_key(|&(place, _)| place);
        let named = placed.into_iter().map(|(place, column)| {
            let name = names.get(place as usize).filter(|name| !name.is_empty()).cloned();
            FoundColumn { name: name.unwrap_or_else(|| format!("[column {place}]")), ..column }
        });
        Some(FoundTable { rows, columns: named.collect() })
    }

    /// How many rows of a column of objects may be looked at.
    fn take_samples(&self, rows: u64) -> u64 {
        let left = self.samples_left.get();
        let count = left.clamp(*SAMPLES_OF_COLUMN.start(), *SAMPLES_OF_COLUMN.end()).min(rows);
        self.samples_left.set(left.saturating_sub(count));
        count
    }

    /// The first of an object's own fields whose type is wanted.
    fn field(&self, object: u64, is_wanted: impl Fn(&str, Shape) -> bool) -> Option<u64> {
        let mut targets = self.objects.references(object, MOST_FIELDS).into_iter().map(|it| it.target);
        targets.find(|&it| self.objects.class_of(it).is_some_and(|class| is_wanted(class.short_name(), class.shape)))
    }

    fn field_of_shape(&self, object: u64, shape: Shape) -> Option<u64> {
        self.field(object, |_, own| own == shape)
    }

    fn values_of(&self, block: u64) -> Option<u64> {
        self.field(block, |name, shape| shape == Shape::Array || name.ends_with("Array") || name == "Categorical")
    }

    fn array(&self, object: u64) -> Option<Array> {
        self.objects.shape_of(object).filter(|&shape| shape == Shape::Array)?;
        Some(Array::parse(&self.objects.memory.read_up_to(object + self.objects.layout.header(), HEAD)))
    }

    /// The words of an array with one dimension.
    fn elements(&self, array: Array) -> Vec<u64> {
        let memory = self.objects.memory;
        let Some(&(length, stride)) = array.axes(memory).first() else { return Vec::new() };
        (0..length).take(MOST_COLUMNS).map(|index| memory.peek(array.data, index.wrapping_mul(stride))).collect()
    }

    /// A label that is no string has an empty name.
    fn names(&self, index: u64) -> Option<Vec<String>> {
        let data = self.objects.attribute(index, "_data")?;
        if let Some(in_arrow) = self.objects.attribute(data, "_pa_array") {
            return Some(self.arrow.names(in_arrow));
        }
        let array = self.array(data).or_else(|| self.array(self.field_of_shape(data, Shape::Array)?))?;
        let labels = array.holds_objects(self.objects.memory, self.objects.layout).then(|| self.elements(array))?;
        Some(labels.into_iter().map(|label| self.objects.text(label)).collect())
    }

    /// Which of the frame's columns a block has. pandas keeps that as an array, as a slice, or as both.
    fn places(&self, block: u64) -> Option<Vec<u64>> {
        let (memory, layout) = (self.objects.memory, self.objects.layout);
        let placement = self.field(block, |name, _| name == "BlockPlacement")?;
        if let Some(array) = self.field_of_shape(placement, Shape::Array) {
            return Some(self.elements(self.array(array)?));
        }
        let slice = self.field(placement, |name, _| name == "slice")?;
        let number = |field: u64| {
            let object = memory.peek(slice, layout.header() + WORD * field);
            (self.objects.shape_of(object) == Some(Shape::Int)).then(|| small_int(memory, layout, object))
        };
        // A negative step is not followed.
        let (start, step) = (number(0)??, number(2).unwrap_or(Some(1))?);
        Some((0..MOST_COLUMNS as u64).map(|index| u64::from(start) + index * u64::from(step)).collect())
    }

    /// The rows and the columns of a block's values.
    fn columns(&self, values: u64) -> Option<(u64, Vec<FoundColumn>)> {
        if let Some(array) = self.array(values) {
            return self.numpy_columns(array);
        }
        if let Some(in_arrow) = self.objects.attribute(values, "_pa_array") {
            let FoundTable { rows, mut columns } = self.arrow.read(in_arrow)?;
            columns.iter_mut().for_each(|column| column.dtype += "[pyarrow]");
            return Some((rows, columns));
        }
        // The other kinds have one or two of NumPy's arrays inside.
        let data = self.objects.attribute(values, "_data").or_else(|| self.field_of_shape(values, Shape::Array));
        let class = self.objects.class_of(values)?;
        let kind = class.short_name().trim_end_matches("Array").to_lowercase();
        let Some((rows, mut columns)) = data.and_then(|data| self.numpy_columns(self.array(data)?)) else {
            return Some((0, vec![FoundColumn { dtype: format!("{kind}, not read"), ..FoundColumn::default() }]));
        };
        let categories = self.field(values, |name, _| name == "CategoricalDtype").and_then(|dtype| {
            let data = self.objects.attribute(self.objects.attribute(dtype, "_categories")?, "_data")?;
            let in_arrow = self.objects.attribute(data, "_pa_array").and_then(|array| self.arrow.read(array));
            in_arrow.map(|table| table.columns).or_else(|| Some(self.numpy_columns(self.array(data)?)?.1))
        });
        let mask =
            self.objects.attribute(values, "_mask").and_then(|mask| Some(self.numpy_columns(self.array(mask)?)?.1));
        for column in &mut columns {
            column.dtype = format!("{kind} ({})", column.dtype);
            for part in categories.iter().chain(&mask).flatten() {
                column.buffers.extend(part.buffers.iter().cloned());
                column.shown = column.shown.saturating_add(part.shown);
                column.in_objects = column.in_objects.saturating_add(part.in_objects);
            }
        }
        Some((rows, columns))
    }

    /// A block's array has one row for each of its columns.
    fn numpy_columns(&self, array: Array) -> Option<(u64, Vec<FoundColumn>)> {
        let (memory, layout) = (self.objects.memory, self.objects.layout);
        let ((count, distance), (rows, stride)) = match array.axes(memory)[..] {
            [rows] => ((1, 0), rows),
            [columns, rows] => (columns, rows),
            _ => return None,
        };
        let size = array.element_size(memory, layout);
        let bytes = rows.checked_mul(size).filter(|_| rows < MOST_ROWS && size < 1 << 16 && array.data < 1 << 57)?;
        let column = |number: u64| {
            let first = array.data.wrapping_add(number.wrapping_mul(distance));
            let mut objects = object_column::Estimate::default();
            if array.holds_objects(memory, layout) {
                objects = object_column::estimate(self.objects, first, stride, rows, self.take_samples(rows));
            }
            // Columns whose values alternate are given a stretch of the array each.
            let start =
                if stride == size && first < 1 << 57 { first } else { array.data + number * bytes.min(1 << 44) };
            FoundColumn {
                name: String::new(),
                dtype: array.dtype_name(memory, layout),
                buffers: Vec::from_iter(Some(start..start + bytes)),
                shown: bytes,
                in_objects: objects.bytes,
                smaller_as: objects.smaller_as,
            }
        };
        Some((rows, (0..count).take(MOST_COLUMNS).map(column).collect()))
    }
}
