//! How much a link keeps in flight, which follows its measured round trip and rate.
//!
//! Bulk moves at most a window per round trip. A fixed window would either starve a long path, or spoil the caches on a
//! short one. So collectives, tagged sends, messages' credit and QUIC all take theirs from here.

use std::time::{Duration, Instant};

use crate::wire::Priority;

/// What one flow needs however short the path is.
pub const LEAST_WINDOW: usize = 1 << 20;
/// The window is this many times what a round trip carries, so that it is never what limits the measured rate.
const HEADROOM: f64 = 4.0;
/// In bytes per second, until there is a measurement. A guess that is too high costs only memory.
const FIRST_RATE: f64 = 1e9;
/// A slower sample lowers the rate by at most this factor, since the sender may merely have had little to send.
const DECAY: f64 = 0.9;
const SHORTEST_SAMPLE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub enum Direction {
    Sent,
    Received,
}

#[derive(Debug)]
pub struct Path {
    /// The round-trip time, without any time spent in queues.
    pub round_trip: Duration,
    /// The connections that bulk is striped over.
    pub flows: usize,
    /// A piece is then announced and asked for before it moves, and others must be ready to fill that time.
    pub has_rdma: bool,
    most: usize,
    rate: f64,
    /// The current sample in each direction: when it began, and its bytes so far.
    samples: [Option<(Instant, usize)>; 2],
    /// How much more bulk is expected to have urgent messages beside it.
    hurried_bytes: u64,
}

impl Path {
    /// `most` bounds the window.
    pub fn new(most: usize) -> Self {
        Self {
            round_trip: Duration::ZERO,
            flows: 1,
            has_rdma: false,
            most: most.max(LEAST_WINDOW),
            rate: FIRST_RATE,
            samples: [None; 2],
            hurried_bytes: 0,
        }
    }

    /// In bytes.
    pub fn window(&self) -> usize {
        let in_flight = HEADROOM * self.rate * self.round_trip.as_secs_f64();
        let least = self.flows.max(if self.has_rdma { 2 } else { 1 }) * LEAST_WINDOW;
        (in_flight as usize).max(least).min(self.most)
    }

    /// A user's message has passed, either way. More are expected, and a program that names `Critical` wants even a rare
    /// one to be quick.
    #[inline]
    pub fn carried_message(&mut self, priority: Priority) {
        self.hurried_bytes = self.hurried_bytes.max(match priority {
            Priority::Critical => u64::MAX,
            Priority::Realtime => 16 << 20,
            Priority::Bulk => 0,
        });
    }

    /// Whether bulk should move in short turns, which is slower but lets urgent messages pass sooner.
    pub fn is_hurried(&self) -> bool {
        self.hurried_bytes > 0
    }

    /// So many bytes have reached the other end.
    pub fn carried(&mut self, direction: Direction, bytes: usize, now: Instant) {
        self.hurried_bytes = self.hurried_bytes.saturating_sub(bytes as u64);
        let (began, total) = self.samples[direction as usize].get_or_insert((now, 0));
        let (elapsed, length) = (now.saturating_duration_since(*began), SHORTEST_SAMPLE.max(4 * self.round_trip));
        *total += bytes;
        if elapsed < length {
            return;
        }
        // A sample that spans a pause says nothing of the path.
        if elapsed < 2 * length {
            self.rate = (*total as f64 / elapsed.as_secs_f64()).max(DECAY * self.rate);
        }
        (*began, *total) = (now, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// Sends for some seconds, as fast as the path and the window allow. Returns the last rate.
    fn saturate(path: &mut Path, capacity: f64, now: &mut Instant) -> f64 {
        let mut rate = 0.0;
        for _ in 0..10_000 {
            rate = capacity.min(path.window() as f64 / path.round_trip.as_secs_f64());
            *now += Duration::from_millis(1);
            path.carried(Direction::Sent, (rate / 1000.0) as usize, *now);
        }
        rate
    }

    #[test]
    fn the_window_follows_the_rate_both_ways_and_never_limits_it() {
        let (mut path, mut now) = (Path::new(512 * MIB), Instant::now());
        path.round_trip = Duration::from_millis(20);
        for capacity in [50e6, 5e9, 130e6] {
            assert_eq!(saturate(&mut path, capacity, &mut now), capacity);
            let round_trips = path.window() as f64 / (capacity * 0.02);
            assert!((2.0..5.0).contains(&round_trips), "{round_trips}");
        }
    }

    #[test]
    fn bulk_is_hurried_for_a_while_after_a_message_and_for_good_after_a_critical_one() {
        let after = |priorities: &[Priority], bytes| {
            let mut path = Path::new(MIB);
            priorities.iter().for_each(|priority| path.carried_message(*priority));
            path.carried(Direction::Received, bytes, Instant::now());
            path.is_hurried()
        };
        assert!(!after(&[], 0) && !after(&[Priority::Bulk], 0));
        assert!(after(&[Priority::Realtime], MIB) && !after(&[Priority::Realtime], 100 * MIB));
        assert!(after(&[Priority::Critical, Priority::Realtime], 4000 * MIB));
    }

    #[test]
    fn it_keeps_within_its_bounds_and_ignores_pauses() {
        let (mut path, mut now) = (Path::new(32 * MIB), Instant::now());
        path.round_trip = Duration::from_micros(30);
        assert_eq!(path.window(), LEAST_WINDOW);
        path.has_rdma = true;
        assert_eq!(path.window(), 2 * LEAST_WINDOW);
        path.flows = 4;
        assert_eq!(path.window(), 4 * LEAST_WINDOW);
        path.round_trip = Duration::from_millis(100);
        for _ in 0..1000 {
            now += Duration::from_secs(1);
            path.carried(Direction::Received, MIB, now);
        }
        assert_eq!(path.window(), 32 * MIB);
    }
}
