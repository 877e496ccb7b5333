//! The tree of a job's `nn.Module`s, with the tensors that last from step to step.

use super::tensor_objects::{Place, TensorData, gradient_and_node};
use crate::heap::objects::header::small_int;
use crate::heap::objects::{Member, MemberReader, Shape};
use crate::pyframes::layout::Layout;
use crate::recording::{DeviceIndex, Layer, Purposes, Training};
use crate::remote::Memory;
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::Arc;

const MOST_LAYERS: usize = 50_000;
const DEEPEST: usize = 32;
const MOST_ATTRIBUTES: u64 = 256;
const MOST_ENTRIES: u64 = 1 << 16;
/// A smaller part of a layer's activations is a statistic or a mask, and not its result.
const SMALLEST_OUTPUT_PART: u64 = 64;

/// Where to start reading. One model may be a part of another.
#[derive(Default)]
pub struct Owners {
    pub models: Vec<Member>,
    pub optimizers: Vec<u64>,
}

pub struct Parameter {
    pub data: TensorData,
    pub layer: u32,
    /// The address of its `TensorImpl`.
    pub tensor: u64,
}

#[derive(Default)]
pub struct Model {
    /// Without figures.
    layers: Vec<Layer>,
    layers_by_object: FxHashMap<u64, u32>,
    pub parameters: Vec<Parameter>,
    /// The sizes of their storages.
    pub gradients: FxHashMap<Place, u64>,
    pub optimizer_state: FxHashMap<Place, u64>,
    optimizer: Option<String>,
    is_in_training_mode: bool,
}

/// The entries of one of an object's attributes.
fn table<M: Memory>(reader: &MemberReader<M>, attributes: &[Member], name: &str) -> Vec<Member> {
    let found = attributes.iter().find(|attribute| attribute.name == name);
    found.map(|table| reader.members(table.object, MOST_ENTRIES)).unwrap_or_default()
}

/// Whether `eval()` is in force for a module, as far as its first `most_attributes` tell.
pub fn is_evaluating(memory: &impl Memory, layout: &Layout, module: u64, most_attributes: u64) -> bool {
    let is_off = |it: &Member| it.name == "training" && small_int(memory, layout, it.object) == Some(0);
    MemberReader::new(memory, layout).members(module, most_attributes).iter().any(is_off)
}

/// By a module's object or a parameter's `TensorImpl`, the module's name and those of the modules around it, innermost first.
#[derive(Default)]
pub struct LayerNames(FxHashMap<u64, Vec<Arc<str>>>);

impl LayerNames {
    pub fn of_parameter(&self, tensor: u64) -> &[Arc<str>] {
        self.0.get(&tensor).map_or(&[], Vec::as_slice)
    }

    /// The two must agree, since another model may have come to lie where a known one was.
    pub fn running(&self, [innermost, outermost]: [u64; 2]) -> &[Arc<str>] {
        let Some(outer) = self.0.get(&outermost) else { return &[] };
        self.0.get(&innermost).filter(|inner| inner.ends_with(outer)).unwrap_or(outer)
    }
}

impl Model {
    pub fn read(memory: &impl Memory, layout: &Layout, owners: &Owners) -> Self {
        let reader = MemberReader::new(memory, layout);
        let mut model = Self::default();
        let mut seen = FxHashSet::default();
        for root in outermost(&reader, &owners.models) {
            let before = model.parameters.len();
            model.add_layer(&reader, root.name.clone(), root.object, None, &mut seen);
            model.is_in_training_mode |=
                model.parameters.len() > before && !is_evaluating(memory, layout, root.object, MOST_ATTRIBUTES);
        }
        let with_state = owners.optimizers.iter().filter_map(|&optimizer| model.add_optimizer(&reader, optimizer));
        model.optimizer = with_state.max().map(|(_, class)| class);
        model
    }

    /// `seen` has the parameters so far, since layers may share them.
    fn add_layer<M: Memory>(
        &mut self,
        reader: &MemberReader<M>,
        name: String,
        object: u64,
        parent: Option<u32>,
        seen: &mut FxHashSet<u64>,
    ) {
        let Some(class) = reader.class_of(object).filter(|class| class.shape == Shape::TorchModule) else { return };
        let is_too_much = self.layers.len() >= MOST_LAYERS || self.ancestry(parent).count() >= DEEPEST;
        if is_too_much || self.layers_by_object.contains_key(&object) {
            return;
        }
        let layer = self.layers.len() as u32;
        self.layers_by_object.insert(object, layer);
        self.layers.push(Layer { name: name.clone(), class: class.name.clone(), parent, ..Layer::default() });
        let attributes = reader.members(object, MOST_ATTRIBUTES);
        for Member { object, .. } in table(reader, &attributes, "_parameters") {
            if let (Some(tensor), Some(data)) = (reader.tensor_of(object), reader.data_of(object))
                && seen.insert(tensor)
            {
                self.parameters.push(Parameter { data, layer, tensor });
                let gradient = TensorData::read(reader.memory, gradient_and_node(reader.memory, tensor).0);
                self.gradients.extend(gradient.map(|it| (it.place, it.storage_bytes)));
            }
        }
        for child in table(reader, &attributes, "_modules") {
            let path = match child.name.parse::<u32>() {
                Ok(index) => format!("{name}[{index}]"),
                Err(_) => format!("{name}.{}", child.name),
            };
            self.add_layer(reader, path, child.object, Some(layer), seen);
        }
    }

    /// Returns the bytes of its state, and its class.
    fn add_optimizer<M: Memory>(&mut self, reader: &MemberReader<M>, optimizer: u64) -> Option<(u64, String)> {
        let class = reader.class_of(optimizer).filter(|class| class.shape == Shape::TorchOptimizer)?;
        let by_parameter = table(reader, &reader.members(optimizer, MOST_ATTRIBUTES), "state");
        let mut bytes = 0u64;
        for data in by_parameter.into_iter().flat_map(|state| reader.tensors_in(state.object, 2)) {
            bytes = bytes.saturating_add(data.storage_bytes);
            self.optimizer_state.insert(data.place, data.storage_bytes);
        }
        Some((bytes, class.name.clone()))
    }

    pub fn names(&self) -> LayerNames {
        let names: Vec<Arc<str>> = self.layers.iter().map(|layer| layer.name.as_str().into()).collect();
        let path = |layer| self.ancestry(Some(layer)).map(|it| names[it as usize].clone()).collect();
        let modules = self.layers_by_object.iter().map(|(&object, &layer)| (object, path(layer)));
        LayerNames(modules.chain(self.parameters.iter().map(|it| (it.tensor, path(it.layer)))).collect())
    }

    pub fn layer_of(&self, object: u64) -> Option<u32> {
        self.layers_by_object.get(&object).copied()
    }

    /// A layer, its parent, and so on.
    fn ancestry(&self, layer: Option<u32>) -> impl Iterator<Item = u32> {
        std::iter::successors(layer, |&layer| self.layers[layer as usize].parent)
    }

    /// The smallest layer that has both of these in it.
    pub fn around(&self, one: u32, other: u32) -> Option<u32> {
        self.ancestry(Some(one)).find(|&outer| self.ancestry(Some(other)).any(|it| it == outer))
    }

    /// The sizes of the parameters' storages.
    pub fn parameter_storages(&self) -> FxHashMap<Place, u64> {
        self.parameters.iter().map(|it| (it.data.place, it.data.storage_bytes)).collect()
    }

    /// Each storage counts once. Two may seem to be in one place, since FSDP frees a layer's parameters and allocates the
    /// next layer's there while we read.
    fn parameter_bytes(&self, device: Option<DeviceIndex>) -> u64 {
        let on_device = self.parameters.iter().map(|it| it.data).filter(|data| data.place.0 == device);
        let storages: FxHashMap<u64, u64> = on_device.map(|data| (data.storage, data.storage_bytes)).collect();
        storages.into_values().fold(0, u64::saturating_add)
    }

    /// What it has on one device, with these activations in their layers. They come in the order of their making.
    pub fn training(&self, device: Option<DeviceIndex>, activations: impl IntoIterator<Item = (u32, u64)>) -> Training {
        let sum = |storages: &FxHashMap<Place, u64>| {
            storages.iter().filter(|(place, _)| place.0 == device).fold(0u64, |sum, (_, it)| sum.saturating_add(*it))
        };
        let peak = Purposes {
            parameters: self.parameter_bytes(device),
            gradients: sum(&self.gradients),
            optimizer: sum(&self.optimizer_state),
            ..Purposes::default()
        };
        let mut layers = self.layers.clone();
        for parameter in self.parameters.iter().filter(|it| it.data.place.0 == device) {
            for index in self.ancestry(Some(parameter.layer)) {
                let layer = &mut layers[index as usize];
                layer.parameters = layer.parameters.saturating_add(parameter.data.bytes);
            }
        }
        for (own, bytes) in activations {
            for index in self.ancestry(Some(own)) {
                let layer = &mut layers[index as usize];
                layer.activations = layer.activations.saturating_add(bytes);
                if bytes >= layer.activations / SMALLEST_OUTPUT_PART {
                    layer.output = bytes;
                }
            }
        }
        Training {
            device,
            peak,
            layers: without_empty(layers),
            optimizer: self.optimizer.clone(),
            is_evaluating: !self.is_in_training_mode,
            ..Training::default()
        }
    }
}

/// Leaves out the models that are parts of others.
fn outermost<'a, M: Memory>(reader: &MemberReader<M>, models: &'a [Member]) -> impl Iterator<Item = &'a Member> {
    let mut parts = FxHashSet::default();
    let mut pending: Vec<u64> = models.iter().map(|model| model.object).collect();
    while let Some(object) = pending.pop().filter(|_| parts.len() < MOST_LAYERS) {
        let children = table(reader, &reader.members(object, MOST_ATTRIBUTES), "_modules");
        pending.extend(children.into_iter().map(|child| child.object).filter(|&child| parts.insert(child)));
    }
    models.iter().filter(move |model| !parts.contains(&model.object))
}

fn without_empty(layers: Vec<Layer>) -> Vec<Layer> {
    let mut kept = Vec::new();
    let mut new_indexes = Vec::new();
    for layer in layers {
        new_indexes.push(kept.len() as u32);
        if layer.parameters > 0 || layer.activations > 0 {
            kept.push(Layer { parent: layer.parent.map(|parent| new_indexes[parent as usize]), ..layer });
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn views_share_a_storage_but_storages_that_were_seen_in_one_place_do_not() {
        let bytes_in = |storages: [u64; 2]| {
            let data = |storage| TensorData { place: (None, 0x1000), storage, storage_bytes: 100, bytes: 100 };
            let parameters = storages.map(|storage| Parameter { data: data(storage), layer: 0, tensor: 0 }).into();
            Model { parameters, layers: vec![Layer::default()], ..Model::default() }.training(None, []).peak.parameters
        };
        assert_eq!(bytes_in([8, 8]), 100);
        assert_eq!(bytes_in([8, 16]), 200);
    }
}
