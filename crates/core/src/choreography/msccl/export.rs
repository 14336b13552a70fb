//! Writes a choreography as a schedule. A rank gets a `tb` to send to each peer, one to receive from each, and one
//! for its own copies, with a dependency wherever two of them touch one chunk.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::{COLLECTIVES, StepId};
use crate::choreography::script::{Step, Viewpoint, transfers};
use crate::choreography::xml::{Attributes, Xml};
use crate::choreography::{Buffer, Choreography, Chunk, Script, Shape, Slot, scratch, verify};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum BlockRole {
    Local,
    Send(usize),
    Receive(usize),
}

struct XmlStep {
    kind: &'static str,
    /// The source and the destination.
    slots: Option<[Slot; 2]>,
    after: Option<StepId>,
    awaited: bool,
}

struct XmlBlock {
    role: BlockRole,
    steps: Vec<XmlStep>,
}

#[derive(Default)]
struct RankSchedule {
    blocks: Vec<XmlBlock>,
    by_role: FxHashMap<BlockRole, usize>,
    scratch: FxHashMap<Slot, usize>,
    /// The step that wrote a chunk, and those that have read it since.
    touches: FxHashMap<Slot, (Option<StepId>, Vec<StepId>)>,
}

impl RankSchedule {
    fn add(&mut self, role: BlockRole, kind: &'static str, reads: Option<Chunk>, writes: Option<Chunk>) {
        let block = *self.by_role.entry(role).or_insert_with(|| {
            self.blocks.push(XmlBlock { role, steps: Vec::new() });
            self.blocks.len() - 1
        });
        let (reads, writes) = (reads.map(|chunk| chunk.slot), writes.map(|chunk| chunk.slot));
        let mut earlier = Vec::new();
        for slot in reads.into_iter().chain(writes) {
            let (writer, readers) = self.touches.entry(slot).or_default();
            earlier.extend(
                writer
                    .iter()
                    .chain(readers.iter().filter(|_| Some(slot) == writes))
                    .filter(|(other, _)| *other != block),
            );
            if slot.buffer == Buffer::Scratch {
                let next = self.scratch.len();
                self.scratch.entry(slot).or_insert(next);
            }
        }
        earlier.sort_unstable();
        // It is enough to wait for each block's latest step. MSCCL gives a step only one dependency, so each of the
        // others gets a `nop`.
        let mut earlier: BTreeMap<usize, usize> = earlier.into_iter().collect();
        earlier.iter().for_each(|(other, step)| self.blocks[*other].steps[*step].awaited = true);
        let (steps, after) = (&mut self.blocks[block].steps, earlier.pop_last());
        steps.extend(earlier.into_iter().map(|place| XmlStep {
            kind: "nop",
            slots: None,
            after: Some(place),
            awaited: false,
        }));
        let place = (block, steps.len());
        steps.push(XmlStep {
            kind,
            slots: reads.or(writes).zip(writes.or(reads)).map(Into::into),
            after,
            awaited: false,
        });
        if let Some(slot) = reads {
            let (_, readers) = self.touches.entry(slot).or_default();
            readers.push(place);
        }
        self.touches.extend(writes.map(|slot| (slot, (Some(place), Vec::new()))));
    }

    fn fold(&mut self, step: &Step) {
        let (rank, mut spare) = (step.into.rank(), scratch(step.into.rank(), 0));
        spare.slot.scope = u16::MAX;
        let (first, rest) = match step.sources[..] {
            [local, remote] | [remote, local] if local.rank() == rank && remote.rank() != rank => {
                return self.add(BlockRole::Receive(remote.rank()), "rrc", Some(local), Some(step.into));
            }
            _ => step.sources.split_first().expect("a verified step has a source"),
        };
        let total = if rest.contains(&step.into) { spare } else { step.into };
        match first.rank() {
            _ if *first == total => {}
            from if from == rank => self.add(BlockRole::Local, "cpy", Some(*first), Some(total)),
            from => self.add(BlockRole::Receive(from), "r", None, Some(total)),
        }
        for &source in rest {
            match source.rank() {
                from if from == rank => self.add(BlockRole::Local, "re", Some(source), Some(total)),
                from => self.add(BlockRole::Receive(from), "rrc", Some(total), Some(total)),
            }
        }
        if total != step.into {
            self.add(BlockRole::Local, "cpy", Some(total), Some(step.into));
        }
    }

    fn write(&self, xml: &mut Xml, in_place: bool) {
        let name = |slot: Slot| match slot.buffer {
            Buffer::Scratch => ("s", self.scratch[&slot] as i64),
            Buffer::Output if !in_place => ("o", slot.index.into()),
            _ => ("i", slot.index.into()),
        };
        for (id, XmlBlock { role, steps }) in self.blocks.iter().enumerate() {
            let (send, receive) = match *role {
                BlockRole::Local => (-1, -1),
                BlockRole::Send(to) => (to as i64, -1),
                BlockRole::Receive(from) => (-1, from as i64),
            };
            xml.element("tb", &[("id", &id), ("send", &send), ("recv", &receive), ("chan", &0)], |xml| {
                for (number, XmlStep { kind, slots, after, awaited }) in steps.iter().enumerate() {
                    let [(srcbuf, srcoff), (dstbuf, dstoff)] =
                        slots.map_or([("i", -1), ("o", -1)], |slots| slots.map(name));
                    let (block, step) = after.map_or((-1, -1), |(block, step)| (block as i64, step as i64));
                    let attributes: Attributes<'_> = &[
                        ("s", &number),
                        ("type", kind),
                        ("srcbuf", &srcbuf),
                        ("srcoff", &srcoff),
                        ("dstbuf", &dstbuf),
                        ("dstoff", &dstoff),
                        ("cnt", &u8::from(slots.is_some())),
                        ("depid", &block),
                        ("deps", &step),
                        ("hasdep", &u8::from(*awaited)),
                    ];
                    xml.empty("step", attributes);
                }
            });
        }
    }
}

/// Verifies a choreography, and writes it as MSCCL XML. That format has no barrier, scan or custom collective,
/// and no accumulator type.
pub fn to_msccl(choreography: &dyn Choreography, shape: &Shape) -> Result<String> {
    let (collective, ranks, chunks) = (choreography.collective(), shape.ranks(), choreography.chunks(shape));
    let known = COLLECTIVES.iter().find(|(_, known)| *known == collective);
    let (coll, _) = known.ok_or_else(|| Error::invalid(format!("MSCCL has no {collective}")))?;
    verify(choreography, shape)?;
    let mut gpus: Vec<_> = (0..ranks).map(|_| RankSchedule::default()).collect();
    for round in Script::record(choreography, shape, Viewpoint::Everyone).rounds {
        for (index, from) in transfers(&round, ranks) {
            gpus[from.rank()].add(BlockRole::Send(round[index].into.rank()), "s", Some(from), None);
        }
        round.iter().for_each(|step| gpus[step.into.rank()].fold(step));
    }
    let (in_place, [inputs, outputs]) =
        (collective.is_in_place(), collective.blocks(ranks).map(|blocks| blocks * chunks));
    let algo: Attributes<'_> = &[
        ("name", &choreography.name()),
        ("proto", &"Simple"),
        ("nchannels", &1),
        ("nchunksperloop", &inputs.max(outputs)),
        ("ngpus", &ranks),
        ("coll", coll),
        ("root", &shape.root()),
        ("inplace", &u8::from(in_place)),
        ("outofplace", &u8::from(!in_place)),
        ("minBytes", &0),
        ("maxBytes", &0),
    ];
    let mut xml = Xml::new();
    xml.element("algo", algo, |xml| {
        for (id, gpu) in gpus.iter().enumerate() {
            let outputs = if in_place { 0 } else { outputs };
            let counts: Attributes<'_> =
                &[("id", &id), ("i_chunks", &inputs), ("o_chunks", &outputs), ("s_chunks", &gpu.scratch.len())];
            xml.element("gpu", counts, |xml| gpu.write(xml, in_place));
        }
    });
    Ok(xml.finish())
}
