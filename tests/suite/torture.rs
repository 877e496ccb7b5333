//! The short, seeded torture run. `scripts/torture` is the long one.

use crate::support::*;
use std::process::Command;

macro_rules! trials {
    ($($trial:ident),*) => {$(
        #[test]
        #[ignore = "needs scripts/test"]
        fn $trial() {
            let mut command = Command::new(python_with_torch());
            command.arg(root().join("torture/torture.py")).arg(memattach().get_program()).args(["--trials", stringify!($trial)]);
            command.args(["--training-steps=200", "--training-attaches=6"]);
            let outcome = run(command.args(["--cycles=25", "--kills=60", "--stride=4"]));
            assert!(outcome.starts_with(stringify!($trial)), "{outcome}");
        }
    )*};
}

trials!(
    cycles,
    random_kills,
    stepwise_kills,
    stopped_recorder,
    stopped_victim,
    large_victim,
    lone_thread,
    transfer_cycles,
    transfer_kills,
    queued_samples,
    training
);
