//! What a job's ranks have seen, and the first thing that was wrong.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use crate::buffers::Reused;

#[derive(Default)]
pub struct Record {
    pub problem: RefCell<Option<String>>,
    /// The first answer that any rank gave to each question.
    pub history: RefCell<BTreeMap<String, String>>,
    /// Messages, by receiver, sender and number.
    pub handled: RefCell<BTreeSet<(usize, usize, u64)>>,
    /// Values, by window and owner.
    pub counted: RefCell<BTreeSet<(&'static str, usize, u64)>>,
    /// The step with which each newcomer begins.
    pub first_steps: RefCell<BTreeMap<usize, usize>>,
    /// Tagged sends that were taken back or failed, by attempt and sender.
    pub withdrawn: RefCell<BTreeSet<(String, usize)>>,
    /// By receiver and sender, tagged sends that found no memory, and whose receive was dropped before it said so.
    pub unreceived: RefCell<BTreeSet<(usize, usize)>>,
    pub reused: Reused,
}

impl Record {
    pub fn require(&self, holds: bool, problem: impl FnOnce() -> String) {
        if !holds {
            self.problem.borrow_mut().get_or_insert_with(problem);
        }
    }

    /// There is one history, even for ranks that die just afterwards.
    pub fn concur(&self, question: String, answer: String) {
        let first = self.history.borrow_mut().entry(question.clone()).or_insert_with(|| answer.clone()).clone();
        self.require(first == answer, || format!("{question} has two histories: {first}, and {answer}"));
    }
}
