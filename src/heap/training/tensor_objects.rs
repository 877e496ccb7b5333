//! From a tensor's Python object to its data.

use crate::heap::objects::{Label, MemberReader, Shape};
use crate::pyframes::layout::fixed::WORD;
use crate::recording::DeviceIndex;
use crate::remote::Memory;
use crate::torch::{Class, Tensor, TensorStorage, class_at, gradient_and_maker};

/// Of a container, or of a tensor's own fields.
const MOST_MEMBERS: u64 = 64;

/// A device, or `None` for the host, and an address there.
pub type Place = (Option<DeviceIndex>, u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorData {
    pub place: Place,
    /// The address of its `StorageImpl`.
    pub storage: u64,
    pub storage_bytes: u64,
    /// Less than that for a view.
    pub bytes: u64,
}

impl TensorData {
    /// `None` unless the `TensorImpl` at this address has data on the host or on a GPU.
    pub fn read(memory: &impl Memory, address: u64) -> Option<Self> {
        class_at(memory, address).filter(|&class| class == Class::Tensor)?;
        let tensor = Tensor::read(memory, address)?;
        let storage = TensorStorage::read(memory, tensor.storage).filter(|storage| storage.data != 0)?;
        let device = if storage.is_on_host() { None } else { Some(storage.cuda_device()?) };
        let bytes = tensor.bytes().min(storage.bytes);
        Some(Self { place: (device, storage.data), storage: tensor.storage, storage_bytes: storage.bytes, bytes })
    }
}

/// The gradient of the `TensorImpl` at this address, and the node that made that tensor. Either may be 0.
pub fn gradient_and_node(memory: &impl Memory, address: u64) -> (u64, u64) {
    let info = Tensor::read(memory, address).map(|it| it.gradient_info).filter(|&info| info != 0);
    info.map_or((0, 0), |info| gradient_and_maker(memory, info))
}

impl<M: Memory> MemberReader<'_, M> {
    /// The `TensorImpl` of a tensor's Python object. Older releases keep a flag before that pointer.
    pub(super) fn tensor_of(&self, object: u64) -> Option<u64> {
        self.shape_of(object).filter(|shape| matches!(shape, Shape::Other | Shape::TorchParameter))?;
        let pointers = [0, WORD].map(|offset| self.memory.peek(object, self.layout.header() + offset));
        pointers.into_iter().find(|&pointer| class_at(self.memory, pointer) == Some(Class::Tensor))
    }

    /// A tensor that only wraps another, as a `DTensor` does, has that one's data.
    pub(super) fn data_of(&self, object: u64) -> Option<TensorData> {
        let own = |object| TensorData::read(self.memory, self.tensor_of(object)?);
        self.tensor_of(object)?;
        own(object).or_else(|| {
            let fields = self.references(object, MOST_MEMBERS).into_iter();
            fields.filter(|it| matches!(it.label, Label::Field(_))).find_map(|it| own(it.target))
        })
    }

    /// The tensors in an object, or in the lists, tuples and dictionaries up to so many levels below it.
    pub(super) fn tensors_in(&self, object: u64, levels: u32) -> Vec<TensorData> {
        match self.shape_of(object) {
            Some(Shape::List | Shape::Tuple | Shape::Dict) if levels > 0 => {
                let members = self.members(object, MOST_MEMBERS).into_iter();
                members.flat_map(|member| self.tensors_in(member.object, levels - 1)).collect()
            }
            _ => Vec::from_iter(self.data_of(object)),
        }
    }
}
