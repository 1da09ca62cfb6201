//! Bounds the bytes that all connections read before their calls run.
//!
//! h2 allocates a stream for every request that it reads, and reads until the socket is empty. Without this
//! bound, a burst would take its memory before admission could reject any call.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    task::{Context, Poll, Waker},
};

use crate::admission::request_resident_size_check;

/// About 500 small requests.
const QUOTA_BYTES: usize = 32 << 10;

static READ_BYTES: AtomicUsize = AtomicUsize::new(0);
static BLOCKED_READERS: Mutex<Vec<Waker>> = Mutex::new(Vec::new());

pub fn poll_read_quota(cx: &Context<'_>) -> Poll<()> {
    if READ_BYTES.load(Ordering::Relaxed) < QUOTA_BYTES {
        return Poll::Ready(());
    }
    let mut readers = BLOCKED_READERS.lock().expect("a panic ends the process");
    if !readers.last().is_some_and(|reader| reader.will_wake(cx.waker())) {
        readers.push(cx.waker().clone());
    }
    Poll::Pending
}

pub fn record_read(byte_count: usize) {
    let previous_bytes = READ_BYTES.fetch_add(byte_count, Ordering::Relaxed);
    if previous_bytes < QUOTA_BYTES && previous_bytes + byte_count >= QUOTA_BYTES {
        // The runtime has one thread and a FIFO queue, so the calls that were read run before the next read.
        tokio::spawn(async { reset_quota() });
    }
}

fn reset_quota() {
    request_resident_size_check();
    READ_BYTES.store(0, Ordering::Relaxed);
    let mut readers = BLOCKED_READERS.lock().expect("a panic ends the process");
    // The first reader exhausted the quota, so it goes last.
    let first_count = readers.len().min(1);
    readers.rotate_left(first_count);
    readers.drain(..).for_each(Waker::wake);
}
