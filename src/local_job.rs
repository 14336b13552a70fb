//! The ranks of a job that runs in one process, by which a test reaches one from another.

use std::sync::{Arc, Weak};

use conga_actors::Node;
use tokio::sync::watch;

#[derive(Clone, Default)]
enum Life {
    #[default]
    Starting,
    Running(Weak<Node>),
    Killed,
}

pub(crate) struct LocalJob(Vec<watch::Sender<Life>>);

impl LocalJob {
    pub fn new(ranks: usize) -> Arc<Self> {
        Arc::new(Self((0..ranks).map(|_| watch::Sender::default()).collect()))
    }

    /// Resolves if a test kills the rank.
    pub async fn enter(&self, node: &Arc<Node>) {
        let life = &self.0[node.id().index()];
        life.send_replace(Life::Running(Arc::downgrade(node)));
        let _ = life.subscribe().wait_for(|life| matches!(life, Life::Killed)).await;
    }

    /// Once all have started. Those that have ended or were killed are `None`.
    pub async fn nodes(&self) -> Vec<Option<Arc<Node>>> {
        let mut nodes = Vec::new();
        for life in &self.0 {
            let _ = life.subscribe().wait_for(|life| !matches!(life, Life::Starting)).await;
            nodes.push(if let Life::Running(node) = &*life.borrow() { node.upgrade() } else { None });
        }
        nodes
    }

    pub fn kill(&self, node: &Node) {
        self.0[node.id().index()].send_replace(Life::Killed);
        node.crash();
    }

    pub fn is_killed(&self, rank: usize) -> bool {
        matches!(*self.0[rank].borrow(), Life::Killed)
    }
}
