//! Writes the trace file, which is valid JSON after every write. It has its own thread, so that a slow disk does not
//! hold up membership and make the rank look dead.

use std::cell::Cell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::mpsc::{SyncSender, TrySendError, sync_channel};

use conga_core::{Error, Result};
use tokio::sync::oneshot;

/// Reports that may wait for the disk, of under a megabyte each.
const QUEUED: usize = 1024;
const HEAD: &str = r#"{"displayTimeUnit":"ns","congaTraceVersion":1,"traceEvents":["#;
const TAIL: &str = "\n]}\n";

pub(crate) struct Timeline {
    events: SyncSender<String>,
    has_gap: Cell<bool>,
    written: oneshot::Receiver<()>,
}

impl Timeline {
    pub fn create(path: &Path) -> Result<Self> {
        let path = path.to_owned();
        let unwritable = |error| Error::setting("CONGA_TRACE", format!("cannot write {path:?}: {error}"));
        let file = File::create(&path).map_err(unwritable)?;
        file.write_all_at([HEAD, TAIL].concat().as_bytes(), 0).map_err(unwritable)?;
        let ((events, queued), (ended, written)) = (sync_channel::<String>(QUEUED), oneshot::channel());
        let write = move || {
            let (_ended, mut end): (oneshot::Sender<()>, _) = (ended, HEAD.len());
            for events in queued {
                let events = if end == HEAD.len() { events.trim_start_matches(',') } else { &events };
                if let Err(error) = file.write_all_at([events, TAIL].concat().as_bytes(), end as u64) {
                    let _ = file.write_all_at(TAIL.as_bytes(), end as u64).and(file.set_len((end + TAIL.len()) as u64));
                    return alert!("the trace ends early: cannot write {path:?}: {error}");
                }
                end += events.len();
            }
        };
        let thread = std::thread::Builder::new().name("conga-trace".into());
        thread.spawn(write).map_err(|error| Error::system("start a thread", error))?;
        Ok(Self { events, has_gap: false.into(), written })
    }

    pub fn append(&self, events: &str) {
        if matches!(self.events.try_send(events.into()), Err(TrySendError::Full(_))) && !self.has_gap.replace(true) {
            alert!("the trace will have gaps, since its file is written too slowly (CONGA_TRACE)");
        }
    }

    pub async fn finish(self) {
        drop(self.events);
        let _ = self.written.await;
    }
}
