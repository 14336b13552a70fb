//! Turns records into events. A rank is a process, with a track for each of its threads and groups.

use std::collections::HashMap;
use std::fmt::{Arguments, Write};

use miniserde::json::to_string as quoted;

use super::{GroupName, Record, What};
use crate::NodeId;
use crate::wire::{Header, Kind};

#[derive(PartialEq, Eq, Hash)]
enum Track {
    Thread(i32),
    Group(GroupName),
}

pub struct Renderer {
    me: NodeId,
    /// How far rank 0's clock is ahead of this rank's, in nanoseconds.
    pub offset: u64,
    tracks: HashMap<Track, u32>,
    text: String,
}

fn microseconds(nanoseconds: u64) -> String {
    format!("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000)
}

impl Renderer {
    pub fn new(me: NodeId) -> Self {
        let mut renderer = Self { me, offset: 0, tracks: HashMap::new(), text: String::new() };
        renderer.emit(format_args!(r#""ph":"M","name":"process_name","args":{{"name":"rank {}"}}"#, me.0));
        renderer
    }

    fn emit(&mut self, fields: Arguments<'_>) {
        // Viewers keep process 0 for the kernel's idle task.
        let _ = write!(self.text, ",\n{{\"pid\":{},{fields}}}", self.me.0 + 1);
    }

    fn track(&mut self, track: Track) -> u32 {
        if let Some(id) = self.tracks.get(&track) {
            return *id;
        }
        let name = match &track {
            Track::Thread(_) => quoted("thread"),
            Track::Group((_, name)) => quoted(&format!("group {name}")),
        };
        let id = self.tracks.len() as u32 + 1;
        self.emit(format_args!(r#""ph":"M","name":"thread_name","tid":{id},"args":{{"name":{name}}}"#));
        *self.tracks.entry(track).or_insert(id)
    }

    /// Each event comes after a comma.
    pub fn render(&mut self, records: &[Record]) -> String {
        for Record { what, thread, start, end } in records {
            let (track, phase) = match what {
                What::Began { group, .. } => (Track::Group(group.clone()), r#""B""#.into()),
                What::Ended { group, .. } => (Track::Group(group.clone()), r#""E""#.into()),
                _ => (Track::Thread(*thread), format!(r#""X","dur":{}"#, microseconds(end - start))),
            };
            let (track, time, fields) =
                (self.track(track), microseconds(start.wrapping_add(self.offset)), self.describe(what));
            self.emit(format_args!(r#""tid":{track},"ts":{time},"ph":{phase},{fields}"#));
        }
        std::mem::take(&mut self.text)
    }

    fn describe(&self, what: &What) -> String {
        match what {
            What::Began { collective, number, count, .. } => {
                format!(r#""cat":"collective","name":"{collective}","args":{{"call":{number},"count":{count}}}"#)
            }
            What::Ended { failure: None, .. } => r#""args":{}"#.into(),
            What::Ended { failure: Some(error), .. } => format!(r#""args":{{"error":{}}}"#, quoted(error)),
            What::Step { reduces, bytes, sources } => {
                let name = if *reduces { "reduce" } else { "copy" };
                format!(r#""cat":"step","name":"{name}","args":{{"bytes":{bytes},"sources":{sources}}}"#)
            }
            What::Handler { actor, message, from: NodeId(from) } => {
                let (actor, message) = (quoted(actor), quoted(message));
                format!(r#""cat":"handler","name":{message},"args":{{"actor":{actor},"from":{from}}}"#)
            }
            What::Frame { header: Header { kind, priority, sequence, len, .. }, peer, lane, is_sent } => {
                let (from, to, verb, end) = match is_sent {
                    true => (self.me.0, peer.0, "send", "flow_out"),
                    false => (peer.0, self.me.0, "receive", "flow_in"),
                };
                let noun = match kind {
                    Kind::Tell => "tell",
                    Kind::Ask => "ask",
                    Kind::Reply => "reply",
                    Kind::Piece => "piece",
                    Kind::WindowRequests => "window requests",
                    Kind::WindowReplies => "window replies",
                    _ => "buffer",
                };
                // The id joins a send to its receive. It keeps 30 bits of the sequence number, which count more frames
                // than are ever traced.
                let id = u64::from(from << 16 | to) << 32 | u64::from(sequence << 2 | *priority as u32);
                let way = format!(r#""from":{from},"to":{to},"bytes":{len},"lane":"{lane}","priority":"{priority}""#);
                format!(r#""cat":"message","name":"{verb} {noun}","bind_id":"{id:#x}","{end}":true,"args":{{{way}}}"#)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use miniserde::json::{Array, from_str};

    use super::*;
    use crate::selection::Lane;
    use crate::wire::Priority;

    fn render(me: u32, what: What) -> String {
        Renderer::new(NodeId(me)).render(&[Record { what, thread: 1, start: 1500, end: 2005 }])
    }

    #[test]
    fn names_are_escaped() {
        let text = render(0, What::Ended { group: (1, "a \"b\"\n".into()), failure: Some("c:\\".into()) });
        assert_eq!(from_str::<Array>(&format!("[{}]", &text[1..])).unwrap().len(), 3);
    }

    #[test]
    fn both_ends_of_a_frame_have_one_id() {
        let header = Header { sequence: 5, ..Header::new(Kind::Tell, Priority::Bulk, 0, 0, 0) };
        for (me, peer, is_sent) in [(1, 2, true), (2, 1, false)] {
            let text = render(me, What::Frame { header, peer: NodeId(peer), lane: Lane::Shm, is_sent });
            assert!(text.contains(r#""bind_id":"0x1000200000016""#) && text.contains(r#""dur":0.505"#), "{text}");
        }
    }
}
