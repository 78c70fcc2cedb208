//! Code that `giveway` and `giveway-cluster` share. It is internal to them, and has no stable API.
#![doc(hidden)]
#![allow(missing_docs)]

pub mod amount;
pub mod backoff;
pub mod fault;
pub mod files;
pub mod lending;
pub mod manuals;
pub mod metrics;
pub mod page;
pub mod progress;
pub mod spreadsheet;
pub mod syntax;
pub mod terminal;
pub mod text;

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// Locks a mutex, even if it is poisoned.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// As `lock`, but it gives up if another thread has the mutex.
pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
