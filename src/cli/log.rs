//! The agent's log. A thread of its own writes it, so a reader that stalls holds up nothing else.

use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use crate::kernel::worker::{DISK_TIMEOUT, Worker};

const LINES_WAITING_MAX: usize = 4096;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static WRITER: LazyLock<io::Result<Worker>> =
    LazyLock::new(|| Worker::start("giveway-log", LINES_WAITING_MAX, DISK_TIMEOUT));
static LINES_LOST: AtomicU64 = AtomicU64::new(0);

/// Each write is one line of stderr.
pub struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line = bytes.to_vec();
        let print = move || {
            if let lost @ 1.. = LINES_LOST.swap(0, Ordering::Relaxed) {
                let _ =
                    writeln!(io::stderr(), "{lost} lines were lost while the log's reader stalled");
            }
            let _ = io::stderr().write_all(&line);
        };
        if !WRITER.as_ref().is_ok_and(|writer| writer.try_submit(print)) {
            LINES_LOST.fetch_add(1, Ordering::Relaxed);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        WRITER.iter().for_each(|writer| _ = writer.wait_idle(FLUSH_TIMEOUT));
        Ok(())
    }
}
