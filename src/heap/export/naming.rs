//! Names every edge. Only names and short keys are read, never values.

use super::links::{Link, Links};
use super::names::{NameId, Names};
use crate::heap::blocks::BlockId;
use crate::heap::graph::{BlockKind, Graph};
use crate::heap::holders::{LONGEST_KEY, Retention, field_step};
use crate::heap::objects::header::small_int;
use crate::heap::objects::{Contents, Keys, Label, ObjectPart, Shape, Span, Type, locals, tensors};
use crate::pyframes::layout::fixed::{WORD, body};
use crate::pyframes::read_string;
use crate::remote::Memory;
use crate::remote::memory::Window;
use crate::torch::Class;
use rustc_hash::{FxHashMap, FxHashSet};

/// The keys of a larger dictionary are the program's data, and are not shown.
const MOST_KEYS: u64 = 1000;
const MOST_REMEMBERED: usize = 1 << 14;
/// This many entries in a row may have left a long container since the graph was read.
const MOST_REMOVED: usize = 8;

/// Which of a dictionary's keys are shown.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Shown {
    /// They are names in the program's code.
    All,
    Short,
    None,
}

/// The object whose references are being named.
#[derive(Clone, Copy)]
struct Owner<'g> {
    id: BlockId,
    class: &'g Type,
    keys: Shown,
}

/// All that a field's name depends on.
#[derive(PartialEq, Eq, Hash)]
struct Field {
    class: u64,
    /// For a frame or a generator.
    code: Option<u64>,
    offset: u64,
    target: u64,
}

struct EdgeNamer<'n, 'a> {
    graph: &'n Graph<'a>,
    links: &'n mut Links,
    names: &'n mut Names,
    /// The dictionaries of modules and classes.
    namespaces: FxHashSet<BlockId>,
    fields: FxHashMap<Field, NameId>,
    keys: FxHashMap<(u64, Shown), NameId>,
}

/// Also takes the storage that counts as a part of its object out of the blocks that are held.
pub fn name_edges(graph: &Graph, retention: &mut Retention, links: &mut Links, names: &mut Names) {
    let owners = graph.ids().filter(|&id| matches!(graph.shape_of(id), Some(Shape::Module | Shape::Type)));
    let targets = owners.flat_map(|id| links.of(id)).map(|edge| links.target(edge));
    let namespaces = targets.filter(|&id| graph.shape_of(id) == Some(Shape::Dict)).collect();
    let mut namer =
        EdgeNamer { graph, links, names, namespaces, fields: FxHashMap::default(), keys: FxHashMap::default() };
    for id in graph.ids() {
        match graph.kind(id) {
            _ if namer.links.of(id).is_empty() => {}
            BlockKind::Object(class) => namer.name_object(id, &graph.types[class.get()], retention),
            BlockKind::Torch(Class::GradientInfo) => namer.name_gradient_info(id),
            _ => {}
        }
    }
}

impl EdgeNamer<'_, '_> {
    fn name_object(&mut self, id: BlockId, class: &Type, retention: &mut Retention) {
        let graph = self.graph;
        let (mut spans, mut tables, mut keys) = (Vec::new(), Vec::new(), Shown::Short);
        graph.with_object(id, |object| {
            if class.shape == Shape::Dict && self.namespaces.contains(&id) {
                keys = Shown::All;
            } else if class.shape == Shape::Dict && object.length() > MOST_KEYS {
                keys = Shown::None;
            }
            object.each_part(graph.memory, |part| match part {
                ObjectPart::Span(span) => spans.push(span),
                ObjectPart::Storage(storage) if matches!(storage.contents, Contents::DequeBlock { .. }) => {}
                ObjectPart::Storage(storage) => {
                    tables.extend(graph.resolve(storage.address).zip(storage.entries(graph.memory, graph.layout())));
                }
            });
        });
        let owner = Owner { id, class, keys };
        for (table, entries) in &tables {
            if graph.kind(*table).is_storage() {
                self.name_block(owner, *table, std::slice::from_ref(entries));
            }
        }
        self.name_block(owner, id, &spans);
        for edge in self.links.of(id) {
            let to = self.links.target(edge);
            let kind = graph.kind(to);
            let is_own = kind == BlockKind::Bytes || (kind.is_storage() && tables.iter().any(|table| table.0 == to));
            if is_own && retention.on_paths[edge] && retention.held[to as usize] {
                retention.held.remove(to as usize);
                self.links.set(edge, Link::Storage);
            }
        }
    }

    /// `block` is the owner's own or its storage, and `spans` are the references in it.
    fn name_block(&mut self, owner: Owner, block: BlockId, spans: &[Span]) {
        self.find_far_words(block);
        let start = self.graph.blocks.usable(block).start;
        for edge in self.graph.cancellation.cut(self.links.of(block)) {
            let (Link::Word(word), to) = (self.links.get(edge), self.links.target(edge)) else { continue };
            let link = match word.map(|word| start + WORD * word) {
                _ if self.graph.kind(to).is_data() => Some(self.named("[data]")),
                _ if self.graph.type_of(to).is_none() => None,
                Some(slot) => {
                    let described =
                        spans.iter().find(|span| span.range.contains(&slot)).and_then(|it| it.describe(slot));
                    described.and_then(|(label, _)| self.link(owner, label, slot, to))
                }
                // The graph does not note where a deque has its entries.
                None => Some(self.named("[*]")),
            };
            if let Some(link) = link {
                self.links.set(edge, link);
            }
        }
    }

    /// The graph notes only where the first pointers of a long block are. Its edges are in the order of the words.
    fn find_far_words(&mut self, block: BlockId) {
        let (graph, links) = (self.graph, &mut *self.links);
        let (far, edges) = (graph.beyond_slots(block), links.of(block));
        if far.is_empty() {
            return;
        }
        let Some(mut next) = edges.clone().find(|&edge| links.get(edge) == Link::Word(None)) else { return };
        let start = graph.blocks.usable(block).start;
        Window::new(graph.reader(), graph.cancellation).scan(far, &graph.footprint().present, |slot, pointer| {
            let mut candidates = (next..edges.end).take(MOST_REMOVED + 1);
            if let Some(edge) = graph.resolve(pointer).and_then(|to| candidates.find(|&edge| links.target(edge) == to))
            {
                links.set(edge, Link::Word(Some((slot - start) / WORD)));
                next = edge + 1;
            }
        });
    }

    fn named(&mut self, name: &str) -> Link {
        Link::Name(self.names.add(name))
    }

    /// For the pointer at `slot`, which leads to the object `to`.
    fn link(&mut self, owner: Owner, label: Label, slot: u64, to: BlockId) -> Option<Link> {
        let graph = self.graph;
        let (memory, layout) = (graph.memory, graph.layout());
        Some(match label {
            Label::Index(index) | Label::FlatIndex(index) => Link::Index(index),
            Label::Field(offset) => Link::Name(self.field(owner, offset, graph.type_of(to)?)),
            Label::Attribute(index) => {
                let keys = Keys::of_class(memory, layout, owner.class.address);
                self.key(Keys::key(memory, layout, keys, index)?, Shown::All, |_| true)
            }
            Label::ValueOfSharedKey { keys, index } => {
                self.key(Keys::key(memory, layout, keys, index)?, Shown::All, |_| true)
            }
            Label::Value => {
                let [key, value] = [slot - WORD, slot].map(|at| memory.peek(at, 0));
                // The entry may have been replaced since the graph was read.
                graph.resolve(value).filter(|&id| id == to)?;
                // A key that is its own value, as an interned string is, would give the value away.
                let shown = if key == value { Shown::None } else { owner.keys };
                self.key(key, shown, |text| is_key_now(graph, owner.id, slot - WORD, text))
            }
            Label::Dict => self.named("__dict__"),
            Label::Key => self.named("[key]"),
            Label::SetElement => self.named("{*}"),
            Label::CellContents => self.named("cell_contents"),
            Label::Base => self.named("base"),
            _ => return None,
        })
    }

    fn field(&mut self, owner: Owner, offset: u64, target: &Type) -> NameId {
        let (graph, class) = (self.graph, owner.class);
        let find_code =
            || locals::code_in_object(graph.memory, graph.runtime, graph.address(owner.id), class.basic_size);
        let code = matches!(class.shape, Shape::Frame | Shape::Generator).then(find_code).flatten();
        let field = Field { class: class.address, code: code.map(|(_, code)| code), offset, target: target.address };
        if self.fields.len() >= MOST_REMEMBERED {
            self.fields.clear();
        }
        *self.fields.entry(field).or_insert_with(|| {
            let step = field_step(graph, owner.id, offset, target);
            self.names.add(step.unwrap_or_else(|| format!("<{}>", target.short_name())).trim_start_matches('.'))
        })
    }

    /// For the value under the object at `key`. A key that is not shown is given by its type.
    /// `is_confirmed` is asked before a new text is kept.
    fn key(&mut self, key: u64, shown: Shown, is_confirmed: impl FnOnce(&str) -> bool) -> Link {
        let graph = self.graph;
        if let Some(&known) = self.keys.get(&(key, shown)) {
            return Link::Name(known);
        }
        let Some(class) = graph.type_at(key) else { return self.named("[<key>]") };
        let text = if shown == Shown::None { None } else { text_of_key(graph, graph.memory, key) };
        let name = text.and_then(|text| match shown {
            Shown::All if class.shape == Shape::Str => {
                self.names.find(&text).or_else(|| is_confirmed(&text).then(|| self.names.add(&text)))
            }
            Shown::Short if text.chars().count() <= LONGEST_KEY => {
                self.names.add_from_data(&text, || is_confirmed(&text))
            }
            _ => None,
        });
        let name = name.unwrap_or_else(|| self.names.add(&format!("[<{}>]", class.name)));
        if self.keys.len() >= MOST_REMEMBERED {
            self.keys.clear();
        }
        self.keys.insert((key, shown), name);
        Link::Name(name)
    }

    fn name_gradient_info(&mut self, id: BlockId) {
        let graph = self.graph;
        let block = graph.blocks.usable(id);
        let gradient =
            (tensors::of_gradient_info(graph.memory, block.start, block.end).range.start - block.start) / WORD;
        for edge in self.links.of(id) {
            let link = match graph.kind(self.links.target(edge)) {
                BlockKind::Torch(Class::Tensor) if self.links.get(edge) == Link::Word(Some(gradient)) => {
                    self.named("grad")
                }
                BlockKind::Torch(Class::Tensor) => self.named("_base"),
                BlockKind::Torch(Class::Node) => self.named("grad_fn"),
                _ => continue,
            };
            self.links.set(edge, link);
        }
    }
}

/// `None` unless it is a string or a small integer.
fn text_of_key(graph: &Graph, memory: &impl Memory, key: u64) -> Option<String> {
    match graph.type_at(key)? {
        class if class.shape == Shape::Str => read_string(memory, graph.layout(), key),
        class if class.name == "int" => small_int(memory, graph.layout(), key).map(|number| number.to_string()),
        _ => None,
    }
}

/// Whether the dictionary lives, and has a key with this text at `slot`. In a running process, a value may have taken
/// the place of a freed key, so this reads past the cache.
fn is_key_now(graph: &Graph, dict: BlockId, slot: u64, text: &str) -> bool {
    let memory = graph.reader();
    let is_alive = || graph.count_in(memory, dict).is_some();
    let table = || graph.resolve(memory.peek(graph.address(dict), graph.layout().header() + body::DICT_KEYS));
    is_alive()
        && table().is_some_and(|table| graph.blocks.usable(table).contains(&slot))
        && text_of_key(graph, memory, memory.peek(slot, 0)).as_deref() == Some(text)
        && is_alive()
}
