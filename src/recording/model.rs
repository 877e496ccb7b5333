//! A whole recording, and the records that build it step by step.

use super::blind_spots::BlindSpot;
use super::consistency::{Inconsistent, require};
use super::process::{Process, Update};
use super::stacks::{Frame, FrameId, Node, Stack};
use super::warnings::{Warning, Warnings};
use std::collections::BTreeMap;

const DEEPEST_NODE: u32 = 1 << 16;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Recording {
    pub frames: Vec<Frame>,
    pub nodes: Vec<Node>,
    pub processes: Vec<Process>,
    pub warnings: Warnings,
    /// How many processes were too small, or too many, to be kept.
    pub omitted: u64,
    /// By file and number, the lines around those of the user's own frames.
    pub sources: BTreeMap<String, BTreeMap<u32, String>>,
    /// The latest of each kind. Accounts have their own.
    pub blind_spots: Vec<BlindSpot>,
    /// Never stored: the installed packages that count as the user's own code.
    pub own_packages: Vec<String>,
}

/// One step in the making of a recording.
#[derive(Clone, Debug, PartialEq)]
pub enum Record {
    Frames(Vec<Frame>),
    Nodes(Vec<Node>),
    Warning(Warning),
    /// For the process with this index, which may be the next unused one.
    Process(u32, Update),
    Source(String, BTreeMap<u32, String>),
    Omitted(u64),
    BlindSpot(BlindSpot),
}

impl Record {
    pub fn warning(warning: impl Into<Warning>) -> Self {
        Self::Warning(warning.into())
    }
}

impl Recording {
    /// Checks every index, so that readers of a recording need not.
    pub fn apply(&mut self, record: Record) -> Result<(), Inconsistent> {
        match record {
            Record::Frames(frames) => self.frames.extend(frames),
            Record::Nodes(nodes) => {
                for node in nodes {
                    require((node.frame as usize) < self.frames.len())?;
                    require(node.parent.is_none_or(|parent| (parent as usize) < self.nodes.len()))?;
                    self.nodes.push(node);
                }
            }
            Record::Warning(warning) => self.warnings.push(warning),
            Record::Omitted(count) => self.omitted = self.omitted.saturating_add(count),
            Record::BlindSpot(spot) => {
                self.blind_spots.retain(|other| other.unseen != spot.unseen);
                self.blind_spots.push(spot);
            }
            Record::Source(file, lines) => self.sources.entry(file).or_default().extend(lines),
            Record::Process(index, update) => {
                if index as usize == self.processes.len() {
                    self.processes.push(Process::default());
                }
                let process = self.processes.get_mut(index as usize).ok_or(Inconsistent)?;
                process.apply(update, self.frames.len(), self.nodes.len())?;
            }
        }
        Ok(())
    }

    /// The same frames and notes, for other processes.
    pub fn with_processes(&self, processes: Vec<Process>) -> Self {
        Self {
            frames: self.frames.clone(),
            nodes: self.nodes.clone(),
            processes,
            warnings: self.warnings.clone(),
            omitted: self.omitted,
            sources: self.sources.clone(),
            blind_spots: self.blind_spots.clone(),
            own_packages: self.own_packages.clone(),
        }
    }

    /// False if every process was only read.
    pub fn was_recorded(&self) -> bool {
        self.processes.iter().any(Process::was_recorded)
    }

    pub fn is_imported(&self) -> bool {
        self.processes.iter().any(Process::is_imported)
    }

    /// The fewest records that make this recording.
    pub fn to_records(&self) -> Vec<Record> {
        let mut records =
            vec![Record::Frames(self.frames.clone()), Record::Nodes(self.nodes.clone()), Record::Omitted(self.omitted)];
        records.extend(self.warnings.typed().iter().cloned().map(Record::Warning));
        records.extend(self.blind_spots.iter().cloned().map(Record::BlindSpot));
        records.extend(self.sources.clone().into_iter().map(|(file, lines)| Record::Source(file, lines)));
        for (process, index) in self.processes.iter().zip(0..) {
            records.extend(process.to_updates().into_iter().map(|update| Record::Process(index, update)));
        }
        records
    }

    /// A stack's frames, outermost first.
    pub fn frames_of(&self, stack: &Stack) -> Vec<FrameId> {
        let nodes = std::iter::successors(Some(self.nodes[stack.node as usize]), |node| {
            Some(self.nodes[node.parent? as usize])
        });
        let mut frames: Vec<FrameId> = nodes.take(DEEPEST_NODE as usize).map(|node| node.frame).collect();
        frames.reverse();
        frames
    }
}
