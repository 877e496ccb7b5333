//! A device's figures, and the view of a recording in which they stand in the host's place.

use crate::recording::{
    Account, BlockState, DeviceAccount, DeviceBlock, DeviceIndex, Part, Process, Progress, Recording, Segment,
};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Memory {
    #[default]
    Host,
    /// One device, or all.
    Cuda(Option<DeviceIndex>),
}

fn sum<'a>(blocks: impl Iterator<Item = &'a DeviceBlock>) -> u64 {
    blocks.fold(0, |sum, block| sum.saturating_add(block.size))
}

impl Segment {
    pub fn size(&self) -> u64 {
        sum(self.blocks.iter())
    }

    pub fn bytes_that_are(&self, state: BlockState) -> u64 {
        sum(self.blocks.iter().filter(|block| block.state == state))
    }
}

impl DeviceAccount {
    /// As PyTorch counts these two.
    pub fn allocated(&self) -> u64 {
        sum(self.blocks().filter(|block| block.state == BlockState::Allocated))
    }

    pub fn reserved(&self) -> u64 {
        sum(self.blocks())
    }

    pub fn process_total(&self) -> Option<u64> {
        self.card.as_ref()?.process_total
    }

    pub fn largest_free_block(&self) -> u64 {
        self.blocks().filter(|block| block.state == BlockState::Free).map(|block| block.size).max().unwrap_or(0)
    }

    /// They add up to the process's total on the device, where that is known.
    pub fn parts(&self) -> BTreeMap<Part, u64> {
        let mut parts = BTreeMap::<Part, u64>::new();
        let mut add = |part, bytes: u64| {
            _ = parts.entry(part).and_modify(|sum| *sum = sum.saturating_add(bytes)).or_insert(bytes)
        };
        for segment in self.segments.iter().flatten() {
            let free = if segment.bytes_that_are(BlockState::Free) == segment.size() {
                Part::FreeSegments
            } else {
                Part::FreeInSegments
            };
            for block in &segment.blocks {
                match block.state {
                    BlockState::Free => add(free, block.size),
                    BlockState::Pending => add(Part::PendingFree, block.size),
                    BlockState::Allocated => {
                        // Where no objects were read, a tensor is the best guess.
                        add(
                            if block.tensor.is_some() || self.holders.is_empty() {
                                Part::TensorData
                            } else {
                                Part::Workspaces
                            },
                            block.requested,
                        );
                        add(Part::Rounding, block.size - block.requested);
                    }
                }
            }
        }
        // Released recordings have managed memory in `other`, and that need not be on the device.
        let rest = self.process_total().map(|total| total.saturating_sub(self.reserved()));
        add(Part::OtherLibraries, self.other.min(rest.unwrap_or(u64::MAX)));
        add(Part::Context, rest.unwrap_or(0).saturating_sub(self.other));
        parts.retain(|_, bytes| *bytes > 0);
        parts
    }

    pub fn part(&self, part: Part) -> u64 {
        self.parts().get(&part).copied().unwrap_or(0)
    }

    /// In the form of the host's, but for the tensors.
    pub fn as_account(&self) -> Account {
        Account { parts: self.parts(), holders: self.holders.clone(), links: self.links.clone(), ..Account::default() }
    }
}

impl Process {
    pub fn device_indexes(&self) -> BTreeSet<DeviceIndex> {
        let accounted = self.account.iter().flat_map(|account| &account.devices).map(|device| device.index);
        accounted.chain(self.devices.keys().copied()).collect()
    }

    /// The last one taken, which after a kill may be that of its last oom.
    pub fn device_account(&self, index: DeviceIndex) -> Option<&DeviceAccount> {
        let closing = self.account.iter().flat_map(|account| &account.devices).find(|device| device.index == index);
        closing.or_else(|| Some(&self.devices.get(&index)?.oom.as_ref()?.account))
    }

    /// The most that was allocated there, by PyTorch and by other libraries while recording.
    pub fn device_peak(&self, index: DeviceIndex) -> u64 {
        let at_end = self.device_account(index).map_or(0, |it| it.allocated().saturating_add(it.other));
        self.devices.get(&index).map_or(0, |device| device.history.highest()).max(at_end)
    }

    pub(super) fn on_device(&self, index: DeviceIndex) -> Self {
        let (device, name) = (self.devices.get(&index).cloned().unwrap_or_default(), format!("cuda:{index}"));
        let (levels, accounted) = (device.history.timeline.buckets(), self.device_account(index));
        // PyTorch's snapshot ends with an exact state, and its last interval may be all of its trace.
        let rss_end = levels
            .last()
            .filter(|_| !self.is_imported())
            .map(|(_, it)| it.rss.low)
            .or(accounted.map(|it| it.allocated().saturating_add(it.other)))
            .unwrap_or(0);
        let account = self.account.as_ref().zip(accounted).map(|(host, own)| Account {
            time_ms: host.time_ms,
            tensors: host.tensors.iter().filter(|tensor| tensor.device == name).cloned().collect(),
            tensor_totals: host.tensor_totals.clone().into_iter().filter(|((device, _), _)| *device == name).collect(),
            devices: vec![own.clone()],
            warnings: host.warnings.clone(),
            training: host.training.iter().filter(|it| it.device == Some(index)).cloned().collect(),
            ..own.as_account()
        });
        Self {
            identity: self.identity.clone(),
            threads: self.threads.clone(),
            stacks: self.stacks.clone(),
            progress: Progress {
                rss_start: levels.first().map_or(rss_end, |(_, it)| it.rss.low),
                rss_end,
                rss_high: 0,
                ..self.progress.clone()
            },
            history: device.history.clone(),
            devices: [(index, device)].into(),
            viewed_device: Some(index),
            gaps: self.gaps.clone(),
            ending: self.ending,
            account,
            training: self.training.iter().filter(|it| it.device == Some(index)).cloned().collect(),
            ..Self::default()
        }
    }
}

impl Recording {
    /// Each device of each process as a process of its own, with the number of the real one.
    pub fn on_devices(&self, only: Option<DeviceIndex>) -> Option<(Self, Vec<usize>)> {
        let pairs = self
            .processes
            .iter()
            .enumerate()
            .flat_map(|(number, it)| it.device_indexes().into_iter().map(move |index| (number, index)));
        let wanted = pairs.filter(|&(_, index)| only.is_none_or(|only| only == index));
        let (processes, numbers): (Vec<_>, _) =
            wanted.map(|(number, index)| (self.processes[number].on_device(index), number)).unzip();
        (!processes.is_empty()).then(|| (Self { blind_spots: Vec::new(), ..self.with_processes(processes) }, numbers))
    }
}
