//! Writes a recording's file as the recording grows.

use super::blind_spots::{BlindSpot, Unseen};
use super::file::{FILE_NAME, encode, header, parse};
use super::folder::Folder;
use super::model::{Record, Recording};
use super::sink::Sink;
use super::warnings::{Warning, WarningKind};
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const DRAFT_NAME: &str = "recording.draft";
/// The file is rewritten when it has grown to twice its compact size, and at least by this much.
const SLACK: u64 = 256 << 10;
const INCONSISTENT: &str = "memattach made a record that does not fit the others, and left it out. Figures and stacks \
                            may be missing or wrong. That is a bug in memattach: please report it.";

/// Appends to the file, and keeps the whole recording in memory, so that a full disk or a deleted file loses nothing.
pub struct Writer {
    folder: Arc<Folder>,
    recording: Recording,
    written: Written,
    /// False while the file lacks something, or may end in half a chunk.
    is_whole: bool,
    compact_size: u64,
    /// They get the same records as the file.
    followers: Vec<Box<dyn Sink>>,
}

/// The file as far as it is written, for readers in other threads. They never open it by name, since the name may
/// have been given to another file.
#[derive(Clone)]
pub struct Written(Arc<Mutex<(Arc<File>, u64)>>);

impl Written {
    fn file_and_size(&self) -> MutexGuard<'_, (Arc<File>, u64)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn size(&self) -> u64 {
        self.file_and_size().1
    }

    pub fn bytes(&self) -> io::Result<Vec<u8>> {
        let (file, size) = self.file_and_size().clone();
        let mut bytes = vec![0; size as usize];
        file.read_exact_at(&mut bytes, 0)?;
        Ok(bytes)
    }

    pub fn read(&self) -> anyhow::Result<Recording> {
        parse(&self.bytes()?)
    }
}

impl Writer {
    /// Fails if the folder has a recording already.
    pub fn create(folder: Arc<Folder>) -> io::Result<Self> {
        let (file, header) = (folder.create(FILE_NAME)?, header());
        file.write_all_at(&header, 0).inspect_err(|_| drop(folder.remove(FILE_NAME)))?;
        let size = header.len() as u64;
        let written = Written(Arc::new(Mutex::new((Arc::new(file), size))));
        Ok(Self {
            folder,
            recording: Recording::default(),
            written,
            is_whole: true,
            compact_size: size,
            followers: Vec::new(),
        })
    }

    /// Gives the sink the recording so far, and from then on every record that is appended.
    pub fn forward_to(&mut self, mut sink: Box<dyn Sink>) -> io::Result<()> {
        sink.append(self.recording.to_records())?;
        self.followers.push(sink);
        Ok(())
    }

    /// After an error the records are kept, and written by a later call that succeeds.
    pub fn append(&mut self, records: Vec<Record>) -> io::Result<()> {
        // A follower's trouble must not cost the file anything, so one that fails is dropped.
        self.followers.retain_mut(|follower| follower.append(records.clone()).is_ok());
        let chunk = encode(records.clone());
        for record in records {
            if self.recording.apply(record).is_err() {
                self.note_inconsistency();
            }
        }
        let was_whole = std::mem::replace(&mut self.is_whole, false);
        let chunk = chunk?;
        let (file, size) = self.written.file_and_size().clone();
        let new_size = size + chunk.len() as u64;
        let is_deleted = !file.metadata().is_ok_and(|metadata| metadata.nlink() > 0);
        if !was_whole || is_deleted || new_size >= 2 * self.compact_size + SLACK {
            return self.compact();
        }
        file.write_all_at(&chunk, size)?;
        *self.written.file_and_size() = (file, new_size);
        self.is_whole = true;
        Ok(())
    }

    fn note_inconsistency(&mut self) {
        // A reader would stop at that record, so the file is written anew without it.
        self.is_whole = false;
        self.recording.warnings.push(Warning::new(WarningKind::RecordLost, INCONSISTENT));
        if self.recording.blind_spots.iter().all(|spot| spot.unseen != Unseen::Allocations) {
            self.recording.blind_spots.push(BlindSpot::new(Unseen::Allocations, "Part of the recording was lost."));
        }
    }

    /// Replaces the file with its shortest form. A kill leaves either the old file or the new one.
    pub fn compact(&mut self) -> io::Result<()> {
        let bytes = [header().as_slice(), &encode(self.recording.to_records())?].concat();
        let _ = self.folder.remove(DRAFT_NAME);
        let file = self.folder.create(DRAFT_NAME)?;
        file.write_all_at(&bytes, 0)
            .and_then(|()| self.folder.rename(DRAFT_NAME, FILE_NAME))
            .inspect_err(|_| drop(self.folder.remove(DRAFT_NAME)))?;
        self.compact_size = bytes.len() as u64;
        *self.written.file_and_size() = (Arc::new(file), self.compact_size);
        self.is_whole = true;
        Ok(())
    }

    /// Whether the file holds all of the recording.
    pub fn is_whole(&self) -> bool {
        self.is_whole
    }

    pub fn written(&self) -> Written {
        self.written.clone()
    }

    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    /// A change reaches the file only with the next `compact`, and no follower.
    pub fn recording_mut(&mut self) -> &mut Recording {
        &mut self.recording
    }

    pub fn into_recording(self) -> Recording {
        self.recording
    }
}

impl Sink for Writer {
    fn append(&mut self, records: Vec<Record>) -> io::Result<()> {
        Writer::append(self, records)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::{LiveRecording, Update, read};
    use crate::testing::sample_recording;
    use std::path::Path;

    fn writer_in(path: &Path) -> Writer {
        Writer::create(Arc::new(Folder::make(path, Path::new(""), Vec::new()).unwrap())).unwrap()
    }

    #[test]
    fn chunks_and_their_compact_form_are_the_same_recording() {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut writer) = (folder.path().join(FILE_NAME), writer_in(folder.path()));
        for chunk in sample_recording().to_records().chunks(7) {
            writer.append(chunk.to_vec()).unwrap();
        }
        assert_eq!(read(&path).unwrap(), sample_recording());
        writer.compact().unwrap();
        assert_eq!(read(&path).unwrap(), sample_recording());
    }

    #[test]
    fn an_inconsistent_record_costs_only_itself_and_is_told() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = writer_in(folder.path());
        let mut records = sample_recording().to_records();
        records.insert(3, Record::Process(77, Update::Stop(1)));
        let later = records.split_off(records.len() / 2);
        writer.append(records).unwrap();
        writer.append(later).unwrap();
        let found = read(&folder.path().join(FILE_NAME)).unwrap();
        assert_eq!(found.processes, sample_recording().processes);
        assert_eq!(found.warnings.typed(), [Warning::new(WarningKind::RecordLost, INCONSISTENT)]);
        assert_eq!(found.blind_spots.len(), 1);
    }

    #[test]
    fn a_live_view_that_joins_late_sees_what_the_file_holds() {
        let folder = tempfile::tempdir().unwrap();
        let mut writer = writer_in(folder.path());
        let mut records = sample_recording().to_records();
        let later = records.split_off(records.len() / 2);
        writer.append(records).unwrap();
        let live = LiveRecording::default();
        writer.forward_to(Box::new(live.clone())).unwrap();
        writer.append(later).unwrap();
        assert_eq!(live.now(), sample_recording());
    }

    #[test]
    fn a_deleted_folder_is_back_after_the_next_chunk() {
        let parent = tempfile::tempdir().unwrap();
        let path = parent.path().join("outer/inner");
        let mut writer = writer_in(&path);
        writer.append(sample_recording().to_records()).unwrap();
        std::fs::remove_dir_all(parent.path().join("outer")).unwrap();
        writer.append(vec![Record::Omitted(0)]).unwrap();
        assert_eq!(read(&path.join(FILE_NAME)).unwrap(), sample_recording());
    }
}
