//! Takes what a rank has traced to rank 0 as the job runs, so that one that hangs or dies leaves a timeline too.

use std::sync::Arc;
use std::time::Duration;

use actix::{AsyncContext, Context};
use conga_core::wire::Membership as Wire;
use conga_core::{Departure, NodeId};
use conga_transport::clock;

use super::MembershipActor;
use crate::trace::{Renderer, Timeline, Tracer};

const ROOT: NodeId = NodeId(0);
const INTERVAL: Duration = Duration::from_millis(100);
/// How many round trips to rank 0 are timed. The quickest gives the offset between the two clocks.
const CLOCK_TRIPS: u8 = 8;
/// Keeps each report far below the limit of a frame.
const EVENTS_AT_ONCE: usize = 4096;

pub(super) struct Reporter {
    tracer: Arc<Tracer>,
    renderer: Renderer,
    /// Only on rank 0.
    timeline: Option<Timeline>,
    trips_left: u8,
    quickest_trip: u64,
}

impl Reporter {
    pub fn new(me: NodeId, tracer: Arc<Tracer>, timeline: Option<Timeline>, shares_clock: bool) -> Self {
        let trips_left = if shares_clock { 0 } else { CLOCK_TRIPS };
        Self { tracer, renderer: Renderer::new(me), timeline, trips_left, quickest_trip: u64::MAX }
    }

    pub fn write(&self, events: &str) {
        if let Some(timeline) = &self.timeline {
            timeline.append(events);
        }
    }
}

impl MembershipActor {
    pub(super) fn begin_reports(&mut self, context: &mut Context<Self>) {
        let Some(reporter) = &self.reporter else { return };
        if reporter.trips_left > 0 {
            self.roster.send(ROOT, Wire::Clock(clock(), None));
        }
        context.run_interval(INTERVAL, |actor, _| actor.report(false));
    }

    pub(super) fn compare_clocks(&mut self, from: NodeId, asked: u64, answered: Option<u64>) {
        let (now, Some(reporter)) = (clock(), &mut self.reporter) else { return };
        let Some(theirs) = answered else {
            return self.drive(|roster| roster.send(from, Wire::Clock(asked, Some(now))));
        };
        if reporter.trips_left == 0 {
            return;
        }
        let trip = now.saturating_sub(asked);
        if trip < reporter.quickest_trip {
            (reporter.quickest_trip, reporter.renderer.offset) = (trip, theirs.wrapping_sub(now - trip / 2));
        }
        reporter.trips_left -= 1;
        self.drive(|roster| roster.send(ROOT, Wire::Clock(now, None)));
    }

    /// Sends what has been traced. It waits until the clock's offset is known, unless this is the last report.
    pub(super) fn report(&mut self, is_last: bool) {
        let Some(reporter) = self.reporter.as_mut().filter(|reporter| is_last || reporter.trips_left == 0) else {
            return;
        };
        reporter.trips_left = 0;
        for records in reporter.tracer.take(self.me).chunks(EVENTS_AT_ONCE) {
            let events = reporter.renderer.render(records);
            match self.me {
                ROOT => reporter.write(&events),
                _ => self.roster.send(ROOT, Wire::Trace(events)),
            }
        }
        self.drive(|_| ());
    }

    /// Returns once the file is whole, or a failing rank's last report has had time to arrive.
    pub(super) fn end_reports(&mut self, how: &Departure) -> impl Future<Output = ()> + use<> {
        self.report(true);
        let (reporter, is_sudden) = (self.reporter.take(), *how != Departure::Left);
        async move {
            match reporter.map(|reporter| reporter.timeline) {
                Some(Some(timeline)) => timeline.finish().await,
                Some(None) if is_sudden => tokio::time::sleep(INTERVAL).await,
                _ => {}
            }
        }
    }
}
