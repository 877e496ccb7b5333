//! NumPy's arrays, and JAX's, which use its types of elements.

use super::header::small_int;
use super::{HEAD, MemberReader, Shape, Type};
use crate::pyframes::layout::Layout;
use crate::pyframes::layout::fixed::WORD;
use crate::remote::Memory;
use crate::remote::memory::word;

// In an array, from the end of the object's header.
pub const DATA: u64 = 0;
const DIMENSIONS: u64 = 8;
const SHAPE: u64 = 16;
const STRIDES: u64 = 24;
pub const BASE: u64 = 32;
const DTYPE: u64 = 40;
const FLAGS: u64 = 48;
const OWNS_DATA: u64 = 4;

// In a `dtype`, likewise.
const DTYPE_SCALAR_CLASS: u64 = 0;
const DTYPE_KIND: u64 = 8;
/// NumPy 1 has 32 bits for the size of an element, followed by its alignment. NumPy 2 has its flags there.
const ELEMENT_SIZE_IN_NUMPY_1: u64 = 16;
const ELEMENT_SIZE_IN_NUMPY_2: u64 = 24;

const MOST_DIMENSIONS: u32 = 64;
const MOST_FIELDS: u64 = 32;

#[derive(Clone, Copy, Debug)]
pub struct Array {
    pub data: u64,
    pub base: u64,
    pub owns_data: bool,
    dimensions: u32,
    shape: u64,
    strides: u64,
    dtype: u64,
}

impl Array {
    /// `body` is what follows the object's header.
    pub fn parse(body: &[u8]) -> Self {
        Self {
            data: word(body, DATA),
            base: word(body, BASE),
            owns_data: word(body, FLAGS) & OWNS_DATA != 0,
            dimensions: (word(body, DIMENSIONS) as u32).min(MOST_DIMENSIONS),
            shape: word(body, SHAPE),
            strides: word(body, STRIDES),
            dtype: word(body, DTYPE),
        }
    }

    /// The size of all its elements.
    pub fn bytes(&self, memory: &impl Memory, layout: &Layout) -> u64 {
        let lengths = (0..u64::from(self.dimensions)).map(|axis| memory.peek(self.shape, WORD * axis));
        lengths.fold(self.element_size(memory, layout), u64::saturating_mul)
    }

    pub fn element_size(&self, memory: &impl Memory, layout: &Layout) -> u64 {
        element_size(memory, layout, self.dtype)
    }

    /// The length of each, and the bytes from one element to the next. Those may be negative, and then wrap.
    pub fn axes(&self, memory: &impl Memory) -> Vec<(u64, u64)> {
        let axis = |number: u64| (memory.peek(self.shape, WORD * number), memory.peek(self.strides, WORD * number));
        (0..u64::from(self.dimensions)).map(axis).collect()
    }

    /// Such as `float32`.
    pub fn dtype_name(&self, memory: &impl Memory, layout: &Layout) -> String {
        let family = match memory.peek(self.dtype, layout.header() + DTYPE_KIND) as u8 {
            b'O' => return "object".into(),
            b'b' => return "bool".into(),
            b'i' => "int",
            b'u' => "uint",
            b'f' => "float",
            b'c' => "complex",
            b'M' => "datetime",
            b'm' => "timedelta",
            _ => return "other".into(),
        };
        format!("{family}{}", self.element_size(memory, layout).saturating_mul(8))
    }

    pub fn holds_objects(&self, memory: &impl Memory, layout: &Layout) -> bool {
        memory.peek(self.dtype, layout.header() + DTYPE_KIND) as u8 == b'O'
    }
}

fn element_size(memory: &impl Memory, layout: &Layout, dtype: u64) -> u64 {
    match memory.peek(dtype, layout.header() + ELEMENT_SIZE_IN_NUMPY_1) {
        size_and_alignment if size_and_alignment >> 32 != 0 => u64::from(size_and_alignment as u32),
        _ => memory.peek(dtype, layout.header() + ELEMENT_SIZE_IN_NUMPY_2),
    }
}

pub struct Dimensions {
    pub shape: Vec<u64>,
    /// Such as `bfloat16`.
    pub dtype: String,
    pub bytes: u64,
}

/// `None` if `dtype` is not one.
fn dimensions<M: Memory>(objects: &MemberReader<M>, shape: Vec<u64>, dtype: u64) -> Option<Dimensions> {
    let (memory, layout) = (objects.memory, objects.layout);
    let scalar = objects.class_at(memory.peek(dtype, layout.header() + DTYPE_SCALAR_CLASS))?;
    let bytes =
        shape.iter().try_fold(element_size(memory, layout, dtype), |bytes, &length| bytes.checked_mul(length))?;
    Some(Dimensions { shape, dtype: scalar.short_name().trim_end_matches('_').into(), bytes })
}

pub fn of_numpy<M: Memory>(objects: &MemberReader<M>, address: u64) -> Option<Dimensions> {
    let array = Array::parse(&objects.memory.read_up_to(address + objects.layout.header(), HEAD));
    let shape = array.axes(objects.memory).into_iter().map(|(length, _)| length).collect();
    dimensions(objects, shape, array.dtype)
}

pub fn is_of_jax(class: &Type) -> bool {
    class.short_name() == "ArrayImpl"
}

/// A JAX array points to a `ShapedArray`, which has its shape, and in the next word to its `dtype`.
pub fn of_jax<M: Memory>(objects: &MemberReader<M>, address: u64) -> Option<Dimensions> {
    let (memory, layout) = (objects.memory, objects.layout);
    let is_shaped = |object: u64| objects.class_of(object).is_some_and(|class| class.short_name() == "ShapedArray");
    let shaped = objects.references(address, MOST_FIELDS).into_iter().find(|it| is_shaped(it.target))?;
    let mut fields = objects.references(shaped.target, MOST_FIELDS).into_iter().map(|it| it.target);
    let lengths = fields.find(|&field| objects.shape_of(field) == Some(Shape::Tuple))?;
    let length =
        |object: u64| small_int(memory, layout, object).filter(|_| objects.shape_of(object) == Some(Shape::Int));
    let lengths = objects.members(lengths, MOST_DIMENSIONS.into());
    let shape = lengths.iter().map(|it| length(it.object).map(u64::from)).collect::<Option<_>>()?;
    dimensions(objects, shape, memory.peek(shaped.slot, WORD))
}
