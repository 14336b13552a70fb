//! The launcher's standard output and error. Threads write them, so that a slow reader never delays a signal.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc;
use std::time::Duration;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::protocol::OutputStream;

/// The pause between writes to a full stream that another process has made non-blocking.
const RETRY: Duration = Duration::from_millis(10);

/// Output of a rank, or a line of the launcher's own.
struct OutputChunk {
    source: Option<RankSource>,
    stream: OutputStream,
    bytes: Vec<u8>,
}

pub(super) struct RankSource {
    pub host: usize,
    pub process: u32,
    /// What goes in front of each line.
    pub tag: Option<String>,
}

pub(super) struct WriteResult {
    /// `None` for the launcher's own lines.
    pub host: Option<usize>,
    pub stream: OutputStream,
    pub outcome: io::Result<()>,
}

pub(super) struct Output {
    writers: [mpsc::Sender<OutputChunk>; 2],
    written: UnboundedReceiver<WriteResult>,
    unwritten: usize,
}

impl Output {
    pub fn new() -> io::Result<Self> {
        let (sender, written) = unbounded_channel();
        let file = |stream: BorrowedFd<'_>| rustix::fs::fstat(stream).ok().map(|file| (file.st_dev, file.st_ino));
        let out = writer(sender.clone())?;
        // On one terminal or pipe, the two streams' lines must not cut into each other.
        let err = if file(io::stdout().as_fd()) == file(io::stderr().as_fd()) { out.clone() } else { writer(sender)? };
        Ok(Self { writers: [out, err], written, unwritten: 0 })
    }

    pub fn write(&mut self, source: RankSource, stream: OutputStream, bytes: Vec<u8>) {
        self.send(OutputChunk { source: Some(source), stream, bytes });
    }

    pub fn say(&mut self, line: &str) {
        self.send(OutputChunk { source: None, stream: OutputStream::Err, bytes: format!("conga: {line}\n").into() });
    }

    /// Ends the tagged lines that ranks left unfinished.
    pub fn end_lines(&mut self) {
        for stream in [OutputStream::Out, OutputStream::Err] {
            self.send(OutputChunk { source: None, stream, bytes: Vec::new() });
        }
    }

    fn send(&mut self, piece: OutputChunk) {
        self.unwritten += usize::from(self.writers[piece.stream as usize].send(piece).is_ok());
    }

    pub async fn written(&mut self) -> Option<WriteResult> {
        let written = self.written.recv().await?;
        self.unwritten -= 1;
        Some(written)
    }

    pub fn is_idle(&self) -> bool {
        self.unwritten == 0
    }
}

fn writer(written: UnboundedSender<WriteResult>) -> io::Result<mpsc::Sender<OutputChunk>> {
    let (sender, pieces) = mpsc::channel();
    let mut cursor = Cursor::NewLine;
    std::thread::Builder::new().spawn(move || {
        for OutputChunk { source, stream, bytes } in pieces {
            let bytes = match &source {
                Some(RankSource { process, tag: Some(tag), .. }) => cursor.tag(*process, tag, &bytes),
                Some(_) => bytes,
                None => [cursor.end_line(), &bytes].concat(),
            };
            let outcome = match stream {
                OutputStream::Out => write_all(io::stdout(), &bytes),
                OutputStream::Err => write_all(io::stderr(), &bytes),
            };
            let _ = written.send(WriteResult { host: source.map(|source| source.host), stream, outcome });
        }
    })?;
    Ok(sender)
}

fn write_all(stream: impl AsFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match rustix::io::retry_on_intr(|| rustix::io::write(&stream, bytes)) {
            Ok(count) => bytes = &bytes[count..],
            Err(error) if error.kind() == ErrorKind::WouldBlock => std::thread::sleep(RETRY),
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Whether tagged output is in the middle of a line, and if so, which process wrote that line.
#[derive(Clone, Copy, PartialEq)]
enum Cursor {
    NewLine,
    Within(u32),
    /// After a `\r`, where new text covers the tag.
    Returned(u32),
}

impl Cursor {
    fn end_line(&mut self) -> &'static [u8] {
        if std::mem::replace(self, Self::NewLine) == Self::NewLine { b"" } else { b"\n" }
    }

    fn tag(&mut self, process: u32, tag: &str, bytes: &[u8]) -> Vec<u8> {
        let mut tagged = Vec::new();
        for part in bytes.split_inclusive(|byte| matches!(byte, b'\n' | b'\r')) {
            if *self == Self::Returned(process) && part != b"\n" {
                tagged.extend(tag.as_bytes());
            } else if *self != Self::Returned(process) && *self != Self::Within(process) {
                tagged.extend(self.end_line());
                tagged.extend(tag.as_bytes());
            }
            tagged.extend(part);
            *self = match part.last() {
                Some(b'\n') => Self::NewLine,
                Some(b'\r') => Self::Returned(process),
                _ => Self::Within(process),
            };
        }
        tagged
    }
}

#[test]
fn every_line_on_the_screen_has_one_rank_and_its_tag() {
    let shown = |pieces: &[(u32, &str)]| {
        let mut cursor = Cursor::NewLine;
        let tagged = pieces.iter().flat_map(|(rank, text)| cursor.tag(*rank, &format!("[{rank}] "), text.as_bytes()));
        String::from_utf8(tagged.collect()).unwrap()
    };
    assert_eq!(shown(&[(0, "a\n\nb"), (0, "c\r"), (0, "\nd\r\n")]), "[0] a\n[0] \n[0] bc\r\n[0] d\r\n");
    assert_eq!(shown(&[(0, "1%"), (0, "\r2%\r"), (0, "3%\n")]), "[0] 1%\r[0] 2%\r[0] 3%\n");
    assert_eq!(shown(&[(0, "a"), (1, "b\r"), (0, "c\n")]), "[0] a\n[1] b\r\n[0] c\n");
}
