//! The least time that the suite's calls can take: bare loops on two pinned threads, which move the same bytes by the
//! same means as a lane, and do nothing else. `benches/compare.py --floors` runs it.
//!
//! It takes `shm`, `shared`, `quic`, `tcp` or `tls`, and prints `test,bytes,microseconds` for the fastest way that
//! setup has.

mod in_place;
mod memory;
mod quic;
mod socket;

use std::collections::BTreeMap;
use std::time::Instant;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// The length of a message that only signals.
const NOTE: usize = 8;
const ROUNDS: usize = 7;
const ROUND_SECONDS: f64 = 0.02;

/// One end of a way between the two threads.
trait Pipe: Send {
    /// Sends `out` while it fills `into`. Either may be empty, and the other end passes the same lengths, swapped.
    fn exchange(&mut self, out: &[u8], into: &mut [u8]);

    /// As `exchange`, but it adds what it receives to `sums`. That may pass through `room`.
    fn exchange_terms(&mut self, out: &[u8], sums: &mut [u8], room: &mut [u8]) {
        self.exchange(out, &mut room[..sums.len()]);
        add(sums, room);
    }

    /// The most bytes that a collective moves in one step.
    fn piece_bytes(&self) -> usize;
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
#[strum(serialize_all = "lowercase")]
enum Test {
    PingPong,
    SendRecv,
    AllReduce,
    /// Each rank sends all of its buffer.
    #[strum(to_string = "allreduce")]
    AllReduceInOneStep,
    Broadcast,
    AllGather,
    AllToAll,
    Put,
}

struct Rank {
    me: usize,
    pipe: Box<dyn Pipe>,
    /// What the input is rewritten from, the input, the output, and room for a piece that is to be reduced.
    buffers: [Vec<f32>; 4],
}

impl Rank {
    fn send(&mut self, from: usize, bytes: usize) {
        let buffer = &mut bytemuck::cast_slice_mut(&mut self.buffers[2])[..bytes];
        if from == self.me { self.pipe.exchange(buffer, &mut []) } else { self.pipe.exchange(&[], buffer) }
    }

    fn call(&mut self, test: Test, bytes: usize) {
        let (me, half, piece) = (self.me, bytes / 2, self.pipe.piece_bytes());
        let [source, input, output, room] = self.buffers.each_mut().map(|each| bytemuck::cast_slice_mut::<_, u8>(each));
        let (source, input, output) = (&source[..bytes], &mut input[..bytes], &mut output[..bytes]);
        match test {
            Test::PingPong => (0..2).for_each(|from| self.send(from, bytes)),
            // A long send waits for its receive and hears that it has arrived: an offer, a pull, the data, an answer.
            Test::SendRecv => {
                for from in 0..2 {
                    for (by, bytes) in [(from, NOTE), (1 - from, NOTE), (from, bytes), (1 - from, NOTE)] {
                        self.send(by, bytes);
                    }
                }
            }
            Test::AllReduceInOneStep => {
                input.copy_from_slice(source);
                self.pipe.exchange(input, &mut room[..bytes]);
                add(input, room);
            }
            Test::AllReduce => {
                input.copy_from_slice(source);
                let (ours, theirs) = halves(input, me);
                for (ours, theirs) in ours.chunks_mut(piece).zip(theirs.chunks_mut(piece)) {
                    self.pipe.exchange_terms(theirs, ours, room);
                    self.pipe.exchange(ours, theirs);
                }
            }
            Test::Broadcast if me == 0 => {
                input.copy_from_slice(source);
                self.pipe.exchange(input, &mut []);
            }
            Test::Broadcast => self.pipe.exchange(&[], input),
            Test::AllGather => {
                input[..half].copy_from_slice(&source[..half]);
                let (ours, theirs) = halves(output, me);
                ours.copy_from_slice(&input[..half]);
                self.pipe.exchange(&input[..half], theirs);
            }
            Test::AllToAll => {
                input.copy_from_slice(source);
                let ((kept, given), (ours, theirs)) = (halves(input, me), halves(output, me));
                ours.copy_from_slice(kept);
                self.pipe.exchange(given, theirs);
            }
            Test::Put if me == 0 => std::hint::black_box(output).copy_from_slice(source),
            Test::Put => {}
        }
    }

    /// The slower thread's mean time for a call, in seconds.
    fn round(&mut self, test: Test, bytes: usize, calls: usize) -> f64 {
        self.most(0.0);
        let start = Instant::now();
        (0..calls).for_each(|_| self.call(test, bytes));
        self.most(start.elapsed().as_secs_f64() / calls as f64)
    }

    fn most(&mut self, ours: f64) -> f64 {
        let mut theirs = [0; 8];
        self.pipe.exchange(&ours.to_ne_bytes(), &mut theirs);
        ours.max(f64::from_ne_bytes(theirs))
    }

    /// The suite's method, in microseconds.
    fn time(&mut self, test: Test, bytes: usize) -> f64 {
        self.round(test, bytes, 2);
        let calls = ((ROUND_SECONDS / self.round(test, bytes, 3)) as usize).clamp(2, 20_000);
        let mut rounds = [0; ROUNDS].map(|_| self.round(test, bytes, calls));
        rounds.sort_by(f64::total_cmp);
        rounds[ROUNDS / 2] * if matches!(test, Test::PingPong | Test::SendRecv) { 0.5e6 } else { 1e6 }
    }
}

/// This rank's half, and the other's.
fn halves(buffer: &mut [u8], me: usize) -> (&mut [u8], &mut [u8]) {
    let (first, second) = buffer.split_at_mut(buffer.len() / 2);
    if me == 0 { (first, second) } else { (second, first) }
}

fn add(into: &mut [u8], from: &[u8]) {
    let (into, from) = (bytemuck::cast_slice_mut::<_, f32>(into), bytemuck::cast_slice::<_, f32>(from));
    into.iter_mut().zip(from).for_each(|(into, from)| *into += from);
}

fn measure(ends: [Box<dyn Pipe>; 2], rows: &[(Test, usize)]) -> Vec<f64> {
    let cpus = conga_sys::cpus::allowed();
    let run = |me: usize, pipe| {
        // Where threads cannot be bound, the system places them.
        let _ = conga_sys::cpus::bind(cpus.get(me).copied());
        let mut rank = Rank { me, pipe, buffers: [(); 4].map(|()| vec![1.0; 16 * MIB]) };
        rows.iter().map(|&(test, bytes)| rank.time(test, bytes)).collect()
    };
    let [first, second] = ends;
    std::thread::scope(|scope| {
        scope.spawn(|| run(1, second));
        scope.spawn(|| run(0, first)).join().expect("it does not panic")
    })
}

fn main() {
    let copies = [Test::Broadcast, Test::AllGather, Test::AllToAll];
    let copies = copies.into_iter().flat_map(|test| [4 * KIB, MIB, 16 * MIB].map(|bytes| (test, bytes)));
    let sums = [MIB, 16 * MIB, 64 * MIB].map(|bytes| (Test::AllReduce, bytes));
    let over_network: Vec<_> =
        [(Test::SendRecv, MIB), (Test::AllReduceInOneStep, 64 * KIB)].into_iter().chain(sums).collect();
    let (ways, rows) = match std::env::args().nth(1).as_deref() {
        Some("shm") => (memory::ways(), copies.chain([64 * KIB, MIB].map(|bytes| (Test::Put, bytes))).collect()),
        Some("shared") => {
            let copies = copies.filter(|(_, bytes)| *bytes == 16 * MIB);
            (in_place::ways(), [(Test::AllReduce, 64 * KIB)].into_iter().chain(sums).chain(copies).collect())
        }
        Some("quic") => (
            vec![quic::pair()],
            vec![(Test::PingPong, NOTE), (Test::AllReduceInOneStep, NOTE), (Test::AllReduce, 16 * MIB)],
        ),
        Some("tcp") => (vec![socket::pair(false)], over_network),
        Some("tls") => (vec![socket::pair(true)], over_network),
        _ => return eprintln!("name a setup: shm, shared, quic, tcp or tls"),
    };
    let mut least = BTreeMap::new();
    for ends in ways {
        for (row, time) in rows.iter().zip(measure(ends, &rows)) {
            least.entry(row).and_modify(|least| *least = time.min(*least)).or_insert(time);
        }
    }
    least.iter().for_each(|((test, bytes), time)| println!("{test},{bytes},{time:.3}"));
}
