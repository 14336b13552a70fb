//! Counts words with a counter actor on every rank.
//!
//!     CONGA_LAUNCH=4 cargo run --release --example word_count -- FILE…
//!
//! A word is a run of bytes that are not white space. Each rank reads its share of every file, and sends
//! each word to the rank that its hash picks.

use std::collections::HashMap;
use std::error::Error;
use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use clap::Parser;
use conga::prelude::*;

const BATCH_BYTES: usize = 32 << 10;
const PAGE_WORDS: usize = 10_000;

/// Words, each followed by a space.
#[conga::message]
#[derive(Default)]
struct Words(Vec<u8>);

/// Takes some of the counts, since all of them might exceed the largest reply. The reply is empty once none are left.
#[conga::message(reply = Vec<(Vec<u8>, u64)>)]
struct TakePage;

#[derive(Default)]
struct Counter {
    counts: HashMap<Vec<u8>, u64>,
    taking: Vec<(Vec<u8>, u64)>,
}

impl Actor for Counter {
    type Context = Context<Self>;
}

impl Handler<Incoming<Words>> for Counter {
    type Result = ();

    fn handle(&mut self, words: Incoming<Words>, _: &mut Context<Self>) {
        for word in words.0.split(|byte| *byte == b' ').filter(|word| !word.is_empty()) {
            match self.counts.get_mut(word) {
                Some(count) => *count += 1,
                None => _ = self.counts.insert(word.to_vec(), 1),
            }
        }
    }
}

impl Handler<Incoming<TakePage>> for Counter {
    type Result = Vec<(Vec<u8>, u64)>;

    fn handle(&mut self, _: Incoming<TakePage>, _: &mut Context<Self>) -> Self::Result {
        self.taking.extend(std::mem::take(&mut self.counts));
        self.taking.split_off(self.taking.len().saturating_sub(PAGE_WORDS))
    }
}

conga::remote!(Counter: Words, TakePage);

/// White space as `tr` has it, which includes the vertical tab.
fn is_space(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

/// The part of a file whose words this rank counts. Rank 0 takes all of a pipe.
fn share(path: &Path, rank: &Rank) -> io::Result<Box<dyn BufRead>> {
    let metadata = path.metadata()?;
    if !metadata.is_file() || metadata.len() == 0 {
        return Ok(if rank.id() == 0 { Box::new(BufReader::new(File::open(path)?)) } else { Box::new(io::empty()) });
    }
    let mut file = BufReader::new(File::open(path)?);
    let mut boundary = |part: usize| -> io::Result<u64> {
        let start = file.seek(SeekFrom::Start(metadata.len() * part as u64 / rank.size() as u64))?;
        let rest_of_word = (&mut file).bytes().take_while(|byte| byte.as_ref().is_ok_and(|byte| !is_space(*byte)));
        Ok(if part == 0 { 0 } else { start + rest_of_word.count() as u64 })
    };
    let (start, end) = (boundary(rank.id())?, boundary(rank.id() + 1)?);
    file.seek(SeekFrom::Start(start))?;
    Ok(Box::new(file.take(end - start)))
}

async fn send_words(text: impl BufRead, counters: &[Remote<Counter>]) -> Result<(), Box<dyn Error>> {
    let mut batches: Vec<_> = counters.iter().map(|_| Words::default()).collect();
    let mut word = Vec::new();
    for byte in text.bytes().chain([Ok(b' ')]) {
        match byte? {
            byte if !is_space(byte) => word.push(byte),
            _ if word.is_empty() => {}
            _ => {
                let shard = BuildHasherDefault::<DefaultHasher>::new().hash_one(&word) as usize % counters.len();
                batches[shard].0.extend(word.drain(..).chain([b' ']));
                if batches[shard].0.len() >= BATCH_BYTES {
                    counters[shard].tell(&batches[shard]).await?;
                    batches[shard].0.clear();
                }
            }
        }
    }
    for (counter, batch) in counters.iter().zip(&batches) {
        counter.tell(batch).await?;
    }
    Ok(())
}

async fn print_counts(counters: &[Remote<Counter>]) -> Result<(), Box<dyn Error>> {
    let mut counts = Vec::new();
    for counter in counters {
        while let page @ [_, ..] = &mut counter.ask(&TakePage).await?[..] {
            counts.extend(page.iter_mut().map(|(word, count)| (std::cmp::Reverse(*count), std::mem::take(word))));
        }
    }
    counts.sort_unstable();
    let mut out = BufWriter::new(io::stdout().lock());
    let mut lines = counts.iter().map(|(count, word)| [format!("{}\t", count.0).as_bytes(), word, b"\n"].concat());
    match lines.try_for_each(|line| out.write_all(&line)).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Prints `COUNT<TAB>WORD` for every word, most frequent first.
#[derive(Parser)]
struct Arguments {
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

#[conga::main]
async fn main(rank: Rank) -> Result<(), Box<dyn Error>> {
    let Arguments { files } = Arguments::parse();
    rank.spawn("counter", Counter::default())?;
    let counters = futures::future::try_join_all((0..rank.size()).map(|id| rank.lookup(id, "counter"))).await?;
    for path in &files {
        let sent = async { send_words(share(path, &rank)?, &counters).await };
        sent.await.map_err(|error| format!("{}: {error}", path.display()))?;
    }
    // A barrier does not wait for messages, so first wait until this rank's words have been counted.
    futures::future::try_join_all(counters.iter().map(Remote::flush)).await?;
    rank.world().barrier().await?;
    if rank.id() == 0 { print_counts(&counters).await } else { Ok(()) }
}
