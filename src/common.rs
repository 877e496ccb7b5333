//! Small helpers that several parts need.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A thread that has panicked is reported elsewhere, and must not take the rest of a recording with it.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// An error's message without its remedy.
pub fn cause(error: &anyhow::Error) -> String {
    format!("{error:#}").lines().next().unwrap_or_default().to_owned()
}
