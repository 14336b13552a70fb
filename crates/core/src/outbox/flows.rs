//! The table of flows to one peer, and when each is forgotten.
//!
//! A flow is *finished* once its actor has stopped and the fate of every message on it is known. It is then kept only
//! to make later sends fail at once, and for a loss that the user has yet to hear of.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

use super::flow::{Address, Flow, FlowKey};
use crate::Error;
use crate::wire::Priority;

/// The latest finished flows are kept for references that arrive late, such as a reply address in a message.
const REMEMBERED: usize = 256;
/// Beyond this many lingering flows, one with no handle is forgotten, and shutdown reports its loss.
const MOST_LINGERING: usize = 1024;

pub(super) struct Flows<B> {
    pub by_key: FxHashMap<FlowKey, Flow<B>>,
    /// Finished, and oldest first.
    remembered: VecDeque<FlowKey>,
    /// Flows that finished before those, but are still in use or have a loss to report.
    lingering: Vec<FlowKey>,
    /// The first loss of a flow that was forgotten.
    unclaimed: Option<Error>,
}

impl<B> Default for Flows<B> {
    fn default() -> Self {
        Self { by_key: FxHashMap::default(), remembered: VecDeque::new(), lingering: Vec::new(), unclaimed: None }
    }
}

impl<B> Flows<B> {
    pub fn count(&self) -> usize {
        self.by_key.len() - self.remembered.len()
    }

    #[inline]
    pub fn get(&mut self, key: FlowKey) -> Option<&mut Flow<B>> {
        self.by_key.get_mut(&key)
    }

    pub fn start(&mut self, to: &Address, priority: Priority) -> &mut Flow<B> {
        let flow = self.by_key.entry((to.id, priority)).or_insert_with(|| Flow::new(to));
        flow.note_handle(to);
        flow
    }

    pub fn finish(&mut self, key: FlowKey) {
        let Some(flow) = self.get(key).filter(|flow| !flow.is_finished) else { return };
        flow.is_finished = true;
        self.remembered.push_back(key);
        if self.remembered.len() > REMEMBERED
            && let Some(oldest) = self.remembered.pop_front()
        {
            self.forget_or_linger(oldest);
        }
    }

    fn forget_or_linger(&mut self, key: FlowKey) {
        let has_room = self.lingering.len() < MOST_LINGERING;
        if self.get(key).is_some_and(|flow| flow.is_in_use() || (flow.has_loss() && has_room)) {
            self.lingering.push(key);
        } else if let Some(loss) = self.by_key.remove(&key).and_then(|mut flow| flow.take_loss()) {
            self.unclaimed.get_or_insert(loss);
        }
    }

    /// The peer is gone. Later sends fail without a flow, so only flows with a loss to report are kept.
    pub fn close(&mut self) {
        (self.remembered, self.lingering) = Default::default();
        self.by_key.retain(|_, flow| flow.has_loss());
    }

    /// Forgets the flows that are no longer of use.
    pub fn sweep(&mut self, is_closed: bool) {
        for key in std::mem::take(&mut self.lingering) {
            self.forget_or_linger(key);
        }
        self.by_key.retain(|_, flow| flow.has_loss() || !(is_closed || flow.is_blank()));
        if self.by_key.capacity() > 8 * (self.by_key.len() + REMEMBERED) {
            self.by_key.shrink_to_fit();
        }
    }

    pub fn take_any_loss(&mut self) -> Option<Error> {
        self.unclaimed.take().or_else(|| self.by_key.values_mut().find_map(Flow::take_loss))
    }
}
