//! What a borrowed thread needs besides its general registers: nothing, as neither our code nor a system call changes them.

use nix::unistd::Pid;

pub struct OtherRegisters;

impl OtherRegisters {
    pub fn read(_: Pid) -> Result<Self, &'static str> {
        Ok(Self)
    }

    pub fn write(&self, _: Pid) -> nix::Result<()> {
        Ok(())
    }
}
