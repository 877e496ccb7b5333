//! Has a thread complete a transfer that a stop has cut short.
//!
//! No thread is stopped while it is seen to wait in a transfer, but a running one may be in the middle of one. It is
//! then sent to code in the unused end of the vDSO, which makes the rest of the call and returns the whole length.
//! That needs no tracer, so it also works if memattach dies.

use super::calls::{Descriptor, SystemCall};
use super::thread::Thread;
use crate::arch::completion::{self, CODE, SIZE};
use crate::arch::{FurtherCall, OtherRegisters, system_calls};
use crate::remote::memory::words;
use crate::remote::{Memory, Process};
use anyhow::{Context, Result, ensure};
use libc::*;

/// The kernel moves no more than this in one call.
const LONGEST_TRANSFER: u64 = 0x7fff_f000;
/// In words: `struct iovec` and `struct msghdr`.
const PIECE: usize = 2;
const MESSAGE: usize = 7;
/// One piece and two messages, which the further calls may point to.
const SCRATCH: usize = PIECE + 2 * MESSAGE;

/// How a call names its bytes.
#[derive(Clone, Copy, Debug)]
enum Buffers {
    /// By the arguments at these places.
    One {
        address: usize,
        length: usize,
    },
    /// The kernel keeps the position, and this argument is the length.
    InFile {
        length: usize,
    },
    Vector,
    Message,
}

/// Does nothing unless the thread has just left a transfer that only a signal ends early.
pub fn complete(process: &Process, thread: &mut Thread) -> Result<()> {
    let call = thread.call();
    let stopped = thread.registers();
    let moved = stopped.call_result() as u64;
    let Some(buffers) = buffers_of(call.number).filter(|_| (1..LONGEST_TRANSFER).contains(&moved)) else {
        return Ok(());
    };
    let scratch_at = completion::scratch_at(&stopped, SCRATCH);
    let mut scratch = [0; SCRATCH];
    let parts = remainder(process, &call, buffers, moved, scratch_at, &mut scratch).unwrap_or_default();
    if parts.is_empty() || !moves_everything(&call) {
        return Ok(());
    }
    if call.socket_flags() & MSG_PEEK != 0 {
        return thread.repeat_call();
    }

    let others = OtherRegisters::read(thread.tid).map_err(anyhow::Error::msg)?;
    let code_at = install_code(process)?;
    let (registers, stack) = completion::entry(&stopped, &others, code_at, &parts, &scratch);
    process.write(registers.sp(), &stack)?;
    thread.set_registers(registers)
}

#[allow(non_upper_case_globals)]
fn buffers_of(number: i64) -> Option<Buffers> {
    match number {
        SYS_read | SYS_write | SYS_sendto | SYS_recvfrom => Some(Buffers::One { address: 1, length: 2 }),
        SYS_getrandom => Some(Buffers::One { address: 0, length: 1 }),
        system_calls::SENDFILE => Some(Buffers::InFile { length: 3 }),
        SYS_copy_file_range => Some(Buffers::InFile { length: 4 }),
        SYS_readv | SYS_writev | SYS_pwritev2 => Some(Buffers::Vector),
        SYS_sendmsg | SYS_recvmsg => Some(Buffers::Message),
        _ => None,
    }
}

/// Whether the call would have gone on but for the stop. Where it has met an end or an error, the rest meets that too.
#[allow(non_upper_case_globals)]
fn moves_everything(call: &SystemCall) -> bool {
    use Descriptor::*;
    let flags = call.socket_flags();
    match call.number {
        SYS_getrandom | SYS_copy_file_range => true,
        SYS_read | SYS_readv => call.descriptor(0) == Generator,
        system_calls::SENDFILE => call.descriptor(0) != Pipe && call.is_blocking(),
        // On other sockets the rest would be the next message.
        SYS_recvfrom | SYS_recvmsg => {
            flags & (MSG_WAITALL | MSG_OOB | MSG_ERRQUEUE) == MSG_WAITALL
                && ["TCP", "TCPv6", "MPTCP", "MPTCPv6", "UNIX-STREAM"].contains(&call.protocol().as_str())
                && call.is_blocking()
        }
        // The kernel numbers zero-copy calls, and the program would be misled by a further one.
        _ => {
            matches!(call.descriptor(0), Pipe | Socket | Terminal)
                && flags & (MSG_ZEROCOPY | MSG_FASTOPEN) == 0
                && call.is_blocking()
        }
    }
}

/// The calls that move what is left. They may point to `scratch`, which will be at `scratch_at`.
fn remainder(
    memory: &impl Memory,
    call: &SystemCall,
    buffers: Buffers,
    moved: u64,
    scratch_at: u64,
    scratch: &mut [u64; SCRATCH],
) -> Option<Vec<FurtherCall>> {
    let mut arguments = call.arguments;
    let (vector, count) = match buffers {
        Buffers::One { length, .. } | Buffers::InFile { length } => {
            arguments[length] = arguments[length].min(LONGEST_TRANSFER).checked_sub(moved).filter(|&left| left > 0)?;
            if let Buffers::One { address, .. } = buffers {
                arguments[address] = arguments[address].wrapping_add(moved);
            }
            return Some(vec![FurtherCall { arguments, length: arguments[length] }]);
        }
        Buffers::Vector => (arguments[1], arguments[2]),
        Buffers::Message => (memory.read_field(arguments[1], 16).ok()?, memory.read_field(arguments[1], 24).ok()?),
    };
    // Control data is sent with the first part. What came with a later part would have no place to go.
    if count > UIO_MAXIOV as u64 || (call.number == SYS_recvmsg && memory.read_field(arguments[1], 32).ok()? != 0) {
        return None;
    }
    let pieces: Vec<u64> = words(&memory.read_vec(vector, count as usize * 8 * PIECE).ok()?).collect();
    let pieces = pieces.as_chunks::<PIECE>().0;
    // Find the piece in which the transfer was cut.
    let mut cut = 0;
    let mut moved_of_cut = moved;
    while moved_of_cut >= pieces.get(cut)?[1] {
        moved_of_cut -= pieces[cut][1];
        cut += 1;
    }
    let [address, length] = pieces[cut];
    scratch[..PIECE].copy_from_slice(&[address.wrapping_add(moved_of_cut), length - moved_of_cut]);
    let later = &pieces[cut + 1..];
    let later_at = vector.wrapping_add(((cut + 1) * 8 * PIECE) as u64);
    let later_length = later.iter().map(|piece| piece[1]).fold(0, u64::saturating_add);

    let mut parts = Vec::new();
    for (vector, count, length) in
        [(scratch_at, 1, length - moved_of_cut), (later_at, later.len() as u64, later_length)]
    {
        if matches!(buffers, Buffers::Message) {
            let place = PIECE + parts.len() * MESSAGE;
            scratch[place + 2..place + 4].copy_from_slice(&[vector, count]);
            arguments[1] = scratch_at.wrapping_add(8 * place as u64);
        } else {
            arguments[1..3].copy_from_slice(&[vector, count]);
        }
        if length > 0 {
            parts.push(FurtherCall { arguments, length });
        }
    }
    Some(parts)
}

/// The code stays, since the thread may wait in it for any length of time.
fn install_code(process: &Process) -> Result<u64> {
    let header = crate::remote::subject::auxiliary_entry(&process.auxiliary_vector(), AT_SYSINFO_EHDR);
    let mappings = process.mappings()?;
    let vdso = header.and_then(|at| crate::remote::procfs::maps::find(&mappings, at)).context("it has no vDSO")?;
    let at = vdso.range.end - SIZE as u64;
    let found = process.read_array::<SIZE>(at)?;
    if found != CODE {
        ensure!(found == [0; SIZE], "its vDSO has no unused end");
        process.write(at, &CODE)?;
    }
    Ok(at)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::remote::memory::Snapshot;
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn the_further_calls_name_exactly_the_bytes_that_are_left(lengths in prop::collection::vec(0..9u64, 0..6), moved in 1..40u64) {
            const SCRATCH_AT: u64 = 0x9000;
            let as_memory = |start, words: &[u64]| Snapshot { start, bytes: words.iter().flat_map(|word| word.to_le_bytes()).collect() };
            let vector: Vec<u64> = lengths.iter().zip(1..).flat_map(|(&length, piece)| [100 * piece, length]).collect();
            let mut memory = vec![as_memory(0x1000, &vector)];
            let bytes_of = |memory: &Vec<Snapshot>, [_, at, count, ..]: [u64; 6]| -> Vec<u64> {
                (0..count).flat_map(|piece| {
                    let start = memory.peek(at, 16 * piece);
                    start..start + memory.peek(at, 16 * piece + 8)
                }).collect()
            };
            let call = SystemCall { tid: 0, number: SYS_writev, arguments: [1, 0x1000, lengths.len() as u64, 0, 0, 0] };
            let mut scratch = [0; SCRATCH];
            let parts = remainder(&memory, &call, Buffers::Vector, moved, SCRATCH_AT, &mut scratch).unwrap_or_default();
            memory.push(as_memory(SCRATCH_AT, &scratch));
            let left: Vec<u64> = parts.iter().flat_map(|part| bytes_of(&memory, part.arguments)).collect();
            prop_assert_eq!(parts.iter().map(|part| part.length).sum::<u64>(), left.len() as u64);
            prop_assert_eq!(left, bytes_of(&memory, call.arguments).into_iter().skip(moved as usize).collect::<Vec<_>>());
        }
    }
}
