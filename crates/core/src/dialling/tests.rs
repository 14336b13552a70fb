use std::collections::BTreeMap;

use super::*;

const ALL: [Lane; 3] = [Lane::Shm, Lane::Quic, Lane::Tls];

/// The one effect that the dialler has.
fn effect(dialler: &mut Dialler) -> Effect {
    let [effect] = std::mem::take(&mut dialler.effects)[..] else { panic!("{dialler:?}") };
    effect
}

fn dialled(dialler: &mut Dialler, expected: Lane) -> u64 {
    match effect(dialler) {
        Effect::Dial { lane, serial, .. } if lane == expected => serial,
        other => panic!("{other:?}"),
    }
}

#[test]
fn each_lane_is_tried_before_it_gives_up() {
    let mut dialler = Dialler::new(false, ALL);
    dialler.want();
    for lane in ALL {
        let serial = dialled(&mut dialler, lane);
        dialler.failed(serial, true);
    }
    assert_eq!(effect(&mut dialler), Effect::GiveUp);
}

#[test]
fn a_lane_that_keeps_failing_soon_is_dialled_later_and_with_caution() {
    let (mut dialler, now) = (Dialler::new(false, [Lane::Tls]), Instant::now());
    dialler.want();
    let mut seen = Vec::new();
    for _ in 0..4 {
        let Effect::Dial { serial, is_cautious, .. } = effect(&mut dialler) else { panic!() };
        assert!(dialler.opened(serial, now) && !dialler.is_cut_off());
        dialler.ended(serial, now);
        assert!(dialler.is_cut_off());
        assert_eq!(dialler.effects.remove(0), Effect::Abandon(Lane::Tls));
        let Effect::Pause { serial, time, .. } = effect(&mut dialler) else { panic!() };
        seen.push((is_cautious, time.as_millis()));
        dialler.resume(serial);
    }
    assert_eq!(seen, [(false, 0), (false, 50), (true, 150), (true, 350)]);
}

enum Event {
    Call { connection: u64, lane: Lane, epoch: u32, serial: u64 },
    Answer { connection: u64, lane: Lane, serial: u64, is_taken: bool },
    End(u64),
    Resume(u64),
}

/// Two diallers, whose events each take a random time.
struct Pair {
    sides: [Dialler; 2],
    /// Each side's open connections by lane, with its serial numbers for them.
    open: [BTreeMap<u8, (u64, u64)>; 2],
    events: BTreeMap<(Duration, u64), (usize, Event)>,
    time: Duration,
    count: u64,
    random: fastrand::Rng,
}

impl Pair {
    fn post(&mut self, side: usize, pause: Duration, event: Event) {
        self.count += 1;
        let due = self.time + pause + Duration::from_millis(self.random.u64(..80));
        self.events.insert((due, self.count), (side, event));
    }

    fn act(&mut self, side: usize) {
        for effect in std::mem::take(&mut self.sides[side].effects) {
            match effect {
                Effect::Dial { lane, serial, epoch, .. } => {
                    self.post(1 - side, Duration::ZERO, Event::Call { connection: self.count, lane, epoch, serial });
                }
                Effect::Pause { serial, time, .. } => self.post(side, time, Event::Resume(serial)),
                Effect::Abandon(lane) => {
                    if let Some((connection, _)) = self.open[side].remove(&(lane as u8)) {
                        // It comes after the answer that opened it.
                        self.post(1 - side, Duration::from_millis(80), Event::End(connection));
                    }
                }
                Effect::GiveUp => panic!("it gave up"),
            }
        }
    }

    fn handle(&mut self, side: usize, event: Event, now: Instant) {
        match event {
            Event::Call { connection, lane, epoch, serial } => {
                let own = self.sides[side].called(lane, epoch);
                self.act(side);
                if let Some(own) = own {
                    assert!(self.sides[side].opened(own, now));
                    self.open[side].insert(lane as u8, (connection, own));
                }
                self.post(
                    1 - side,
                    Duration::ZERO,
                    Event::Answer { connection, lane, serial, is_taken: own.is_some() },
                );
            }
            Event::Answer { serial, is_taken: false, .. } => self.sides[side].declined(serial),
            Event::Answer { connection, lane, serial, .. } => match self.sides[side].opened(serial, now) {
                true => assert!(self.open[side].insert(lane as u8, (connection, serial)).is_none()),
                false => self.post(1 - side, Duration::ZERO, Event::End(connection)),
            },
            Event::End(ended) => {
                if let Some((_, serial)) = self.open[side].values().find(|(connection, _)| *connection == ended) {
                    self.sides[side].ended(*serial, now);
                }
            }
            Event::Resume(serial) => self.sides[side].resume(serial),
        }
        self.act(side);
    }
}

#[test]
fn both_sides_end_up_with_the_same_connections_whoever_dials_and_whatever_fails() {
    for seed in 0..2000 {
        let (mut random, began) = (fastrand::Rng::with_seed(seed), Instant::now());
        let lanes = [&ALL[..], &ALL[1..], &ALL[2..]][random.usize(..3)];
        let sides = [false, true].map(|yields| Dialler::new(yields, lanes.iter().copied()));
        let (open, events, mut faults) = (Default::default(), BTreeMap::new(), random.usize(..4));
        let mut pair = Pair { sides, open, events, time: Duration::ZERO, count: 0, random };
        for &side in [&[0][..], &[1], &[0, 1]][pair.random.usize(..3)] {
            pair.sides[side].want();
            pair.act(side);
        }
        while let Some(((time, _), (side, event))) = pair.events.pop_first() {
            assert!(time < Duration::from_secs(60), "seed {seed} never settles");
            pair.time = time;
            pair.handle(side, event, began + time);
            let networks = pair.open[side].range(Lane::Quic as u8..).map(|(_, (connection, _))| *connection);
            if let Some(connection) = pair.random.choice(networks.collect::<Vec<_>>()).filter(|_| faults > 0) {
                faults -= 1;
                pair.post(side, Duration::ZERO, Event::End(connection));
            }
        }
        let [one, other] = pair.open.map(|open| open.into_iter().map(|(lane, (id, _))| (lane, id)).collect::<Vec<_>>());
        assert!(one == other && !one.is_empty(), "seed {seed}: {one:?} and {other:?}");
        assert!(one.len() == 1 || one[0].0 != Lane::Shm as u8, "seed {seed}");
    }
}
