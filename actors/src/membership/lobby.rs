//! Processes that have asked this rank to let them into the job, and wait for a group to grow.

use conga_core::wire::{Member, Profile, Round};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::channel::Channel;

#[derive(Default)]
pub(crate) struct Lobby {
    applicants: Mutex<Vec<Applicant>>,
    /// The latest round of admissions that any rank has announced.
    knocked: Mutex<Round>,
    changed: Notify,
}

pub(crate) struct Applicant {
    profile: Profile,
    /// `None` in the simulation.
    channel: Option<Channel>,
}

impl Lobby {
    pub(super) fn enter(&self, mut profile: Profile, channel: Channel) {
        profile.member.seen_at(channel.address());
        self.present().push(Applicant { profile, channel: Some(channel) });
        self.changed.notify_waiters();
    }

    pub(crate) fn hear_round(&self, round: Round) {
        *self.knocked.lock() = round;
        self.changed.notify_waiters();
    }

    /// Waits until some rank announces `round`, or a process applies here. Returns whether the round was announced.
    pub(crate) async fn until_knock_or_applicant(&self, round: Round) -> bool {
        loop {
            let (changed, has_knocked) = (self.changed.notified(), *self.knocked.lock() >= round);
            if has_knocked || !self.present().is_empty() {
                return has_knocked;
            }
            changed.await;
        }
    }

    #[cfg(feature = "simulation")]
    pub(crate) fn simulate(&self, profile: Profile) {
        self.applicants.lock().push(Applicant { profile, channel: None });
    }

    /// Locks the list of applicants, and removes those that have given up.
    fn present(&self) -> MutexGuard<'_, Vec<Applicant>> {
        let mut waiting = self.applicants.lock();
        waiting.retain(|each| each.channel.as_ref().is_none_or(|channel| channel.connection.close_reason().is_none()));
        waiting
    }

    pub fn waiting(&self) -> Vec<Profile> {
        self.present().iter().map(|each| each.profile.clone()).collect()
    }

    pub(super) fn take(&self, exit_watch: u128) -> Option<Channel> {
        self.remove(exit_watch)?.channel
    }

    pub(crate) fn remove(&self, exit_watch: u128) -> Option<Applicant> {
        let mut waiting = self.applicants.lock();
        let place = waiting.iter().position(|each| each.profile.member.exit_watch == exit_watch)?;
        Some(waiting.remove(place))
    }
}

/// Why `applicant` cannot be in a job with `own`.
pub(super) fn objection(own: &Member, applicant: &Member) -> Option<String> {
    if applicant.message_bytes != own.message_bytes {
        Some(format!("CONGA_MAX_MESSAGE is {} in the job but {} here", own.message_bytes, applicant.message_bytes))
    } else if applicant.is_on_loopback() && !own.is_on_loopback() {
        Some("the job listens beyond loopback, so CONGA_JOIN must too: give the host's name".into())
    } else {
        None
    }
}
