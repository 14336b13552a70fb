//! A table of the ranks of a job that runs in one process, through which `conga::testing` kills or disconnects one.

use std::sync::{Arc, Weak};

use conga_actors::Node;
use tokio::sync::watch;

#[derive(Clone, Default)]
enum RankState {
    #[default]
    Starting,
    Running(Weak<Node>),
    Killed,
}

pub(crate) struct LocalJob {
    ranks: Vec<watch::Sender<RankState>>,
}

impl LocalJob {
    pub fn new(ranks: usize) -> Arc<Self> {
        Arc::new(Self { ranks: (0..ranks).map(|_| watch::Sender::default()).collect() })
    }

    /// Marks the rank as running, and then resolves only if a test kills it.
    pub async fn enter(&self, node: &Arc<Node>) {
        let state = &self.ranks[node.id().index()];
        state.send_replace(RankState::Running(Arc::downgrade(node)));
        let _ = state.subscribe().wait_for(|state| matches!(state, RankState::Killed)).await;
    }

    /// Waits until all ranks have started, and gives them. Those that have ended or were killed are `None`.
    pub async fn nodes(&self) -> Vec<Option<Arc<Node>>> {
        let mut nodes = Vec::new();
        for state in &self.ranks {
            let _ = state.subscribe().wait_for(|state| !matches!(state, RankState::Starting)).await;
            nodes.push(if let RankState::Running(node) = &*state.borrow() { node.upgrade() } else { None });
        }
        nodes
    }

    pub fn kill(&self, node: &Node) {
        self.ranks[node.id().index()].send_replace(RankState::Killed);
        node.crash();
    }

    pub fn is_killed(&self, rank: usize) -> bool {
        matches!(*self.ranks[rank].borrow(), RankState::Killed)
    }
}
