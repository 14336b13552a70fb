//! A rank's latest operations. When a collective stalls, the log shows them for the ranks that have not entered it.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::{Collective, NodeId};

const ENTRIES: usize = 4;

#[derive(Clone, Copy)]
pub enum JournalEntry {
    /// With the rank's own number for the group, and the call's.
    Called(Collective, u32, u64),
    SentBuffer(NodeId),
    PostedReceive(Option<NodeId>),
    SentMessage(NodeId),
    BeganHandler(NodeId),
}

/// Each entry is one word, written without a lock. Threads that race may lose an entry, which is acceptable in a
/// diagnostic.
#[derive(Default)]
pub struct Journal {
    /// The latest first.
    entries: [AtomicU64; ENTRIES],
}

impl Journal {
    /// Adds an entry, unless it is the same as the latest one.
    #[inline(always)]
    pub fn note(&self, entry: JournalEntry) {
        let (kind, subject, number) = match entry {
            JournalEntry::SentBuffer(to) => (1, to.0, 0),
            JournalEntry::PostedReceive(from) => (2, from.map_or(0, |from| from.0), from.is_some().into()),
            JournalEntry::SentMessage(to) => (3, to.0, 0),
            JournalEntry::BeganHandler(from) => (4, from.0, 0),
            JournalEntry::Called(collective, group, number) => (16 + collective as u64, group, number),
        };
        let word = kind | u64::from(subject & 0xff_ffff) << 8 | number << 32;
        if self.entries[0].load(Relaxed) != word {
            for age in (1..ENTRIES).rev() {
                self.entries[age].store(self.entries[age - 1].load(Relaxed), Relaxed);
            }
            self.entries[0].store(word, Relaxed);
        }
    }

    /// Describes the entries, the latest first.
    pub fn recall(&self, group_name: impl Fn(u32) -> Option<String>) -> Vec<String> {
        let words = self.entries.iter().map(|entry| entry.load(Relaxed));
        let tell = |word: u64| {
            let (subject, number) = (word as u32 >> 8, word >> 32);
            Some(match word as u8 {
                1 => format!("sent a buffer to rank {subject}"),
                2 if number == 0 => "began a receive from any rank".into(),
                2 => format!("began a receive from rank {subject}"),
                3 => format!("sent a message to rank {subject}"),
                4 => format!("began to handle a message from rank {subject}"),
                kind => {
                    let collective = Collective::from_repr(kind.checked_sub(16)?)?;
                    let group =
                        group_name(subject).map_or("a group that is gone".into(), |name| format!("group {name:?}"));
                    format!("called {collective} #{number} on {group}")
                }
            })
        };
        words.filter_map(tell).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_recalls_the_latest_distinct_entries() {
        let journal = Journal::default();
        assert!(journal.recall(|_| None).is_empty());
        journal.note(JournalEntry::SentBuffer(NodeId(1)));
        journal.note(JournalEntry::PostedReceive(None));
        journal.note(JournalEntry::Called(Collective::Barrier, 3, 11));
        journal.note(JournalEntry::Called(Collective::Barrier, 0, 12));
        (0..10).for_each(|_| journal.note(JournalEntry::SentMessage(NodeId(2))));
        let expected = [
            "sent a message to rank 2",
            "called barrier #12 on group \"world\"",
            "called barrier #11 on a group that is gone",
            "began a receive from any rank",
        ];
        assert_eq!(journal.recall(|id| (id == 0).then(|| "world".into())), expected);
    }
}
