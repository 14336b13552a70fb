//! Reads a schedule's XML, and checks that everything it names exists.

use std::ops::Range;

use quick_xml::events::{BytesStart, Event};

use super::{COLLECTIVES, FileError};
use crate::Collective;
use crate::choreography::Buffer;
use crate::limits::{CHOREOGRAPHY_STEPS, RANKS};

/// Chunks that a file may move besides one for each of its bytes. Checking takes time and memory for every chunk, and a
/// few digits could ask for millions.
const FREE_CHUNKS: usize = 1 << 16;

/// A chunk of one rank. In a schedule that works in place, input and output have one name.
pub(super) type LocalChunk = (Buffer, usize);

pub(super) struct ParsedStep {
    pub at: usize,
    pub receives: bool,
    pub sends: bool,
    /// Local chunks that it combines, after what it receives.
    pub reads: smallvec::SmallVec<[LocalChunk; 2]>,
    pub writes: Option<LocalChunk>,
    pub count: usize,
    /// A block and a step to wait for.
    pub after: Option<(usize, usize)>,
}

pub(super) struct ThreadBlock {
    pub send: Option<usize>,
    pub receive: Option<usize>,
    pub channel: usize,
    pub steps: Vec<ParsedStep>,
}

pub(super) struct ParsedGpu {
    pub at: usize,
    scratch_chunks: usize,
    pub blocks: Vec<ThreadBlock>,
}

pub(super) struct ParsedFile {
    pub at: usize,
    pub name: String,
    pub collective: Collective,
    pub root: usize,
    ranks: usize,
    /// How many chunks each block of a buffer has.
    pub chunks: usize,
    in_place: bool,
    pub gpus: Vec<ParsedGpu>,
    /// How many chunks its steps move in all.
    size: usize,
    /// The limit on `size`. All outputs together may have twice as many chunks.
    most_chunks: usize,
}

struct XmlElement {
    at: usize,
    attributes: Vec<(String, String)>,
}

impl XmlElement {
    fn new(tag: &BytesStart<'_>, at: usize) -> Result<Self, FileError> {
        /// The parser's check for repeated attributes takes time that grows with the square of their number.
        const MOST_ATTRIBUTES: usize = 64;
        let attributes = tag.attributes().take(MOST_ATTRIBUTES).map(|attribute| {
            let attribute = attribute?;
            Ok((String::from_utf8_lossy(attribute.key.as_ref()).into(), attribute.unescape_value()?.trim().into()))
        });
        let attributes = attributes.collect::<quick_xml::Result<_>>().map_err(|error| (at, error.to_string()))?;
        Ok(Self { at, attributes })
    }

    fn text(&self, name: &str) -> Result<&str, FileError> {
        let found = self.attributes.iter().find(|(key, _)| key == name);
        found.map(|(_, value)| value.as_str()).ok_or_else(|| (self.at, format!("`{name}` is missing")))
    }

    fn number(&self, name: &str, allowed: Range<usize>) -> Result<usize, FileError> {
        let text = self.text(name)?;
        text.parse().ok().filter(|number| allowed.contains(number)).ok_or_else(|| {
            let wanted = match allowed.len() {
                0 => "nothing fits here".into(),
                1 => format!("expected {}", allowed.start),
                _ => format!("expected {} to {}", allowed.start, allowed.end - 1),
            };
            (self.at, format!("`{name}` is {text:?}; {wanted}"))
        })
    }

    /// `None` for −1.
    fn optional(&self, name: &str, allowed: Range<usize>) -> Result<Option<usize>, FileError> {
        (self.text(name)? != "-1").then(|| self.number(name, allowed)).transpose()
    }

    fn or(&self, name: &str, allowed: Range<usize>, default: usize) -> Result<usize, FileError> {
        self.text(name).map_or(Ok(default), |_| self.number(name, allowed))
    }
}

impl ParsedFile {
    fn new(algo: &XmlElement, bytes: usize) -> Result<Self, FileError> {
        let (coll, ranks) = (algo.text("coll")?, algo.number("ngpus", 1..RANKS + 1)?);
        let known = COLLECTIVES.iter().find(|(name, _)| coll.replace('_', "").eq_ignore_ascii_case(name));
        let (_, collective) = *known.ok_or_else(|| (algo.at, format!("there is no collective {coll:?}")))?;
        let (all, blocks) = (algo.number("nchunksperloop", 1..CHOREOGRAPHY_STEPS / ranks)?, collective.blocks(ranks));
        if !all.is_multiple_of(blocks[0].max(blocks[1])) {
            return Err((algo.at, format!("`nchunksperloop` is {all}, which {ranks} ranks cannot share evenly")));
        }
        let in_place = algo.or("inplace", 0..2, 0)? == 1 && algo.or("outofplace", 0..2, 0)? == 0;
        let (name, root) = (algo.text("name").unwrap_or("unnamed").into(), algo.or("root", 0..ranks, 0)?);
        let chunks = all / blocks[0].max(blocks[1]);
        let (gpus, most_chunks) = (Vec::new(), (FREE_CHUNKS + bytes).min(CHOREOGRAPHY_STEPS / 2));
        let file = Self { at: algo.at, name, collective, root, ranks, chunks, in_place, gpus, size: 0, most_chunks };
        let (results, most) = (file.receivers().len() * file.chunk_counts()[1], 2 * most_chunks);
        if results > most {
            return Err((algo.at, format!("the outputs have {results} chunks; a file of this size may have {most}")));
        }
        Ok(file)
    }

    /// The ranks that get a result.
    pub fn receivers(&self) -> Range<usize> {
        let is_for_root = matches!(self.collective, Collective::Reduce | Collective::Gather);
        if is_for_root { self.root..self.root + 1 } else { 0..self.ranks }
    }

    /// How many chunks the input and the output have.
    pub fn chunk_counts(&self) -> [usize; 2] {
        self.collective.blocks(self.ranks).map(|blocks| blocks * self.chunks)
    }

    /// Names a chunk. In a schedule that works in place, the smaller buffer is the rank's block of the larger.
    pub fn cell(&self, rank: usize, buffer: Buffer, index: usize) -> LocalChunk {
        let counts = self.chunk_counts();
        match counts.get(buffer as usize).filter(|_| self.in_place) {
            None => (buffer, index),
            Some(count) if *count < counts[0].max(counts[1]) => (Buffer::Input, rank * self.chunks + index),
            Some(_) => (Buffer::Input, index),
        }
    }

    fn step(&mut self, step: &XmlElement) -> Result<ParsedStep, FileError> {
        let (rank, at) = (self.gpus.len() - 1, step.at);
        let block = self.gpus[rank].blocks.last().expect("a step is inside a block");
        step.number("s", block.steps.len()..block.steps.len() + 1)?;
        let (source, destination) = (["srcbuf", "srcoff"], ["dstbuf", "dstoff"]);
        let (receives, reads, writes, sends) = match step.text("type")? {
            "nop" => (false, vec![], false, false),
            "s" => (false, vec![source], false, true),
            "r" => (true, vec![], true, false),
            "rcs" => (true, vec![], true, true),
            "rrs" => (true, vec![source], false, true),
            "rrc" => (true, vec![source], true, false),
            "rrcs" => (true, vec![source], true, true),
            "cpy" => (false, vec![source], true, false),
            "re" => (false, vec![destination, source], true, false),
            other => return Err((at, format!("there is no step type {other:?}"))),
        };
        if (receives && block.receive.is_none()) || (sends && block.send.is_none()) {
            return Err((at, "the step sends or receives, but its `tb` names no peer for that".into()));
        }
        let count = if sends || writes { step.number("cnt", 1..CHOREOGRAPHY_STEPS)? } else { 0 };
        let cell = |[buffer, offset]: [&str; 2]| {
            let (buffer, chunks) = match step.text(buffer)? {
                "i" => (Buffer::Input, self.chunk_counts()[0]),
                "o" => (Buffer::Output, self.chunk_counts()[1]),
                "s" => (Buffer::Scratch, self.gpus[rank].scratch_chunks),
                other => return Err((at, format!("there is no buffer {other:?}"))),
            };
            Ok(self.cell(rank, buffer, step.number(offset, 0..(chunks + 1).saturating_sub(count))?))
        };
        let (reads, writes) =
            (reads.into_iter().map(cell).collect::<Result<_, _>>()?, writes.then(|| cell(destination)).transpose()?);
        let after = step
            .optional("depid", 0..usize::MAX)?
            .map(|block| Ok((block, step.number("deps", 0..usize::MAX)?)))
            .transpose()?;
        self.size += count;
        if self.size > self.most_chunks {
            let most = self.most_chunks;
            return Err((at, format!("the schedule moves more than the {most} chunks that a file of this size may")));
        }
        Ok(ParsedStep { at, receives, sends, reads, writes, count, after })
    }

    fn add(&mut self, depth: usize, element: &XmlElement) -> Result<(), FileError> {
        let (ranks, gpus) = (self.ranks, self.gpus.len());
        if depth == 1 {
            element.number("id", gpus..ranks.min(gpus + 1))?;
            let scratch_chunks = element.or("s_chunks", 0..u32::MAX as usize, 0)?;
            self.gpus.push(ParsedGpu { at: element.at, scratch_chunks, blocks: Vec::new() });
        } else if depth == 2 {
            let blocks = &mut self.gpus[gpus - 1].blocks;
            element.number("id", blocks.len()..blocks.len() + 1)?;
            let (send, receive) = (element.optional("send", 0..ranks)?, element.optional("recv", 0..ranks)?);
            if [send, receive].contains(&Some(gpus - 1)) {
                return Err((element.at, "a `tb` names its own rank as a peer".into()));
            }
            blocks.push(ThreadBlock {
                send,
                receive,
                channel: element.number("chan", 0..usize::MAX)?,
                steps: Vec::new(),
            });
        } else {
            let step = self.step(element)?;
            self.gpus[gpus - 1].blocks.last_mut().expect("a step is inside a block").steps.push(step);
        }
        Ok(())
    }
}

pub(super) fn file(text: &str) -> Result<ParsedFile, FileError> {
    const NESTING: [&str; 4] = ["algo", "gpu", "tb", "step"];
    let (mut reader, mut file, mut depth) = (quick_xml::Reader::from_str(text), None::<ParsedFile>, 0);
    reader.config_mut().expand_empty_elements = true;
    loop {
        let at = reader.buffer_position() as usize;
        match reader.read_event().map_err(|error| (reader.error_position() as usize, error.to_string()))? {
            Event::Start(tag) => {
                let name = String::from_utf8_lossy(tag.name().into_inner());
                if NESTING.get(depth) != Some(&&*name) || (depth == 0 && file.is_some()) {
                    return Err((at, format!("<{name}> does not belong here")));
                }
                match &mut file {
                    None => file = Some(ParsedFile::new(&XmlElement::new(&tag, at)?, text.len())?),
                    Some(file) => file.add(depth, &XmlElement::new(&tag, at)?)?,
                }
                depth += 1;
            }
            Event::End(_) => depth -= 1,
            Event::Text(words) if !words.trim_ascii().is_empty() => {
                return Err((
                    at + words.len() - words.trim_ascii_start().len(),
                    "there is text outside any tag".into(),
                ));
            }
            Event::Eof if depth > 0 => return Err((at, format!("the file ends inside <{}>", NESTING[depth - 1]))),
            Event::Eof => break,
            _ => {}
        }
    }
    let file = file.ok_or((0, "there is no <algo>".into()))?;
    if file.gpus.len() < file.ranks {
        return Err((file.at, format!("`ngpus` is {}, but there are {} <gpu>", file.ranks, file.gpus.len())));
    }
    Ok(file)
}
