//! Backpressure for messages, by credit that is counted in bytes. A *flow* is one sender's messages to one actor at one
//! priority. Its unread messages never exceed its *window*, and all but the first few KiB of every window come from the
//! receiver's [`Pool`]. The sender keeps a `Balance` for each flow, and the receiver a [`Grant`].
//!
//! A sender that lacks credit says how much its next message needs. The receiver then widens the window for good if the
//! pool has room for that, and otherwise for that one message. A flow that is part of a deadlock gets an *overdraft*,
//! which it repays as its messages are read.

use std::collections::VecDeque;

use crate::limits::{DEADLOCK_SLACK, FIRST_CREDIT, FLOW_CREDIT, Limits, MESSAGE_OVERHEAD, STREAM_CREDIT};

#[inline]
pub fn message_cost(bytes: usize) -> usize {
    bytes + MESSAGE_OVERHEAD
}

/// The cost of an item of a streamed reply.
#[inline]
pub fn item_cost(bytes: usize) -> usize {
    message_cost(bytes).min(STREAM_CREDIT / 4)
}

/// What a receiver tells a sender.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Credit {
    pub read: usize,
    /// The change in the window. It never shrinks by more than `read`.
    pub widened: isize,
}

/// What a sender tells a receiver.
#[derive(Clone, Copy, Debug)]
pub struct CreditRequest {
    pub wanted: usize,
    pub given_up: usize,
}

/// The sender's side of one flow.
#[derive(Debug)]
pub(crate) struct Balance {
    window: usize,
    unread: usize,
    /// The cost that the receiver was last told of, or 0.
    wanted: usize,
}

impl Default for Balance {
    fn default() -> Self {
        Self { window: FIRST_CREDIT, unread: 0, wanted: 0 }
    }
}

impl Balance {
    #[inline]
    pub fn covers(&self, cost: usize) -> bool {
        self.unread + cost <= self.window
    }

    /// Whether the window, and not what is unread, is what keeps this message back.
    pub fn is_too_narrow(&self, cost: usize) -> bool {
        cost > self.window
    }

    #[inline]
    pub fn spend(&mut self, cost: usize) {
        (self.unread, self.wanted) = (self.unread + cost, 0);
    }

    /// Returns the request to send to the receiver, if it has not heard this already. `wanted` is the cost of the
    /// message that waits, or 0 if none does.
    ///
    /// Unused window is given up if the flow is idle, or if it is too narrow to be of use.
    pub fn request_credit(&mut self, wanted: usize, idle: bool) -> Option<CreditRequest> {
        let useless = idle || self.is_too_narrow(wanted);
        let given_up = if useless { self.window.saturating_sub(FIRST_CREDIT + self.unread) } else { 0 };
        self.window -= given_up;
        (std::mem::replace(&mut self.wanted, wanted) != wanted || given_up > 0)
            .then_some(CreditRequest { wanted, given_up })
    }

    pub fn refund(&mut self, credit: Credit) {
        self.unread = self.unread.saturating_sub(credit.read);
        self.window = self.window.saturating_add_signed(credit.widened);
    }
}

/// The pool is divided so that idle windows and very large messages cannot hold up ordinary ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PoolPart {
    /// Lasting windows.
    Windows,
    /// Credit for one message that its flow's window cannot hold.
    Messages,
    /// The same, for a message that is larger than an ordinary window.
    LargeMessages,
    /// Credit that ends deadlocks.
    Overdrafts,
}

/// What one rank has to grant, and the flows that wait for it, oldest first.
#[derive(Debug)]
pub struct Pool<F> {
    sizes: [usize; 4],
    lent: [usize; 4],
    waiting: [VecDeque<(F, usize)>; 3],
}

impl<F> Pool<F> {
    pub fn new(bytes: usize, limits: &Limits) -> Self {
        let sizes = [bytes - bytes / 3, bytes / 3, 4 * message_cost(limits.message_bytes), limits.backlog_bytes()];
        Self { sizes, lent: [0; 4], waiting: Default::default() }
    }

    pub fn lent(&self) -> usize {
        self.lent.iter().sum()
    }

    fn take(&mut self, part: PoolPart, bytes: usize) -> bool {
        let lent = &mut self.lent[part as usize];
        let is_only_message = *lent == 0 && matches!(part, PoolPart::Messages | PoolPart::LargeMessages);
        let fits = *lent + bytes <= self.sizes[part as usize] || is_only_message;
        *lent += if fits { bytes } else { 0 };
        fits
    }

    /// The next flow that the pool can now serve. Pass what it is given to its [`Grant::receive`].
    pub fn serve(&mut self) -> Option<(F, usize)> {
        [PoolPart::Messages, PoolPart::LargeMessages].into_iter().find_map(|part| {
            let &(_, bytes) = self.waiting[part as usize].front()?;
            self.take(part, bytes).then(|| self.waiting[part as usize].pop_front())?
        })
    }
}

fn part_for(cost: usize) -> PoolPart {
    if cost > FLOW_CREDIT.1 { PoolPart::LargeMessages } else { PoolPart::Messages }
}

/// The receiver's side of one flow.
#[derive(Debug, Default)]
pub struct Grant {
    /// What the window has been widened by for good.
    lasting: usize,
    /// What it has been widened by for one message.
    single: usize,
    single_part: Option<PoolPart>,
    /// The message that `single` was for has been read.
    single_read: bool,
    overdraft: usize,
    /// Arrived, and not yet reported as read.
    unread: usize,
    /// The part of `unread` that has been read.
    read: usize,
    wanted: usize,
    /// What the path to the sender can have in flight.
    pub path_window: usize,
    /// The sender has used up a lasting window, and nothing has arrived since it said so.
    sender_waits: bool,
    /// The flow is in one of the pool's queues.
    is_queued: bool,
    closed: bool,
}

impl Grant {
    pub fn closed() -> Self {
        Self { closed: true, ..Self::default() }
    }

    #[inline]
    fn window(&self) -> usize {
        FIRST_CREDIT + self.lasting + self.single + self.overdraft
    }

    /// Whether the sender has a message that it may not send yet.
    pub fn is_short(&self) -> bool {
        self.wanted > 0 && !self.closed
    }

    /// Whether that message waits for other flows to be read, and not for this one.
    pub fn waits_for_pool(&self) -> bool {
        self.is_queued && self.wanted > self.window()
    }

    /// Changes whenever a message is read, until the next `settle`.
    pub fn read(&self) -> usize {
        self.read
    }

    /// Makes room for `cost` more than has arrived, unless the pool has none left. Call [`settle`](Self::settle) next.
    pub fn overdraw<F>(&mut self, cost: usize, pool: &mut Pool<F>) -> Option<Credit> {
        let more = if self.closed { 0 } else { (self.unread + cost + DEADLOCK_SLACK).saturating_sub(self.window()) };
        self.overdraft += pool.take(PoolPart::Overdrafts, more).then_some(more)?;
        Some(Credit { read: 0, widened: more as isize })
    }

    /// Returns `false` if the sender had no credit for this.
    #[inline]
    pub fn arrive(&mut self, cost: usize) -> bool {
        (self.unread, self.wanted, self.sender_waits) = (self.unread + cost, 0, false);
        self.unread <= self.window() || self.closed
    }

    /// Whether the actor has nothing to read although the sender waits. Only then would a wider window help: a slow
    /// actor would merely get a longer backlog.
    #[inline]
    fn is_starved(&self) -> bool {
        self.sender_waits && self.read == self.unread
    }

    /// Notes that a message was read. Returns whether it is time to [`settle`](Self::settle), as it is once a quarter
    /// of the window is read or when the sender waits.
    #[inline]
    pub fn release(&mut self, cost: usize) -> bool {
        self.read += cost;
        self.single_read |= self.single > 0 && cost >= self.single;
        let unblocks = self.wanted > 0 && self.unread - self.read + self.wanted <= self.window();
        // A window this small belongs to an idle sender, which kept only what was unread. It gives up the rest once it
        // hears that this has been read.
        let winding_down = (FIRST_CREDIT + 1..FLOW_CREDIT.0).contains(&self.window());
        self.read >= self.window() / 4 || self.single_read || unblocks || winding_down || self.is_starved()
    }

    /// Call [`settle`](Self::settle) next.
    pub fn hear<F>(&mut self, request: CreditRequest, pool: &mut Pool<F>) {
        self.wanted = request.wanted;
        self.narrow(request.given_up, pool);
        self.sender_waits = self.wanted > 0 && self.lasting > 0;
    }

    /// Returns the credit for what has been read, and widens the window if the sender needs that. If the flow has to
    /// wait for the pool, `flow` makes its entry in the pool's queue.
    pub fn settle<F>(&mut self, pool: &mut Pool<F>, flow: impl FnOnce() -> F) -> Credit {
        let (before, read) = (self.window(), std::mem::take(&mut self.read));
        self.unread -= read;
        if std::mem::take(&mut self.single_read) {
            self.repay_single(read, pool);
        }
        self.repay_overdraft(read - (before - self.window()), pool);
        if self.wanted > 0 && part_for(self.wanted) == PoolPart::Messages {
            self.widen((8 * self.wanted).clamp(FLOW_CREDIT.0, FLOW_CREDIT.1), pool);
        }
        if self.is_starved() {
            // A long path takes only a part of what is left, so that later flows get windows too.
            let left = pool.sizes[PoolPart::Windows as usize] - pool.lent[PoolPart::Windows as usize];
            self.widen(self.path_window.min((left + self.lasting) / 4), pool);
        }
        // A message that is larger than the window needs credit of its own. A smaller one only waits for reading.
        if self.wanted > self.window() && self.single == 0 && !self.is_queued && !self.closed {
            self.is_queued = true;
            pool.waiting[part_for(self.wanted) as usize].push_back((flow(), self.wanted));
        }
        if self.wanted > 0 && self.unread + self.wanted <= self.window() {
            self.wanted = 0;
        }
        Credit { read, widened: self.window() as isize - before as isize }
    }

    /// Takes what [`Pool::serve`] gave, or hands it back if the sender no longer wants it.
    pub fn receive<F>(&mut self, bytes: usize, pool: &mut Pool<F>) -> Credit {
        (self.is_queued, self.single, self.single_part) = (false, bytes, Some(part_for(bytes)));
        if self.wanted != bytes || self.closed {
            self.repay_single(bytes, pool);
        } else {
            self.wanted = 0;
        }
        Credit { read: 0, widened: self.single as isize }
    }

    fn widen<F>(&mut self, window: usize, pool: &mut Pool<F>) {
        let more = window.saturating_sub(FIRST_CREDIT + self.lasting);
        if !self.closed && pool.take(PoolPart::Windows, more) {
            self.lasting += more;
        }
    }

    fn narrow<F>(&mut self, bytes: usize, pool: &mut Pool<F>) {
        let bytes = bytes - self.repay_overdraft(bytes, pool);
        let lasting = bytes.min(self.lasting);
        self.lasting -= lasting;
        pool.lent[PoolPart::Windows as usize] -= lasting;
        self.repay_single(bytes - lasting, pool);
    }

    pub fn close<F>(&mut self, pool: &mut Pool<F>) {
        self.closed = true;
        self.narrow(usize::MAX, pool);
    }

    fn repay_overdraft<F>(&mut self, most: usize, pool: &mut Pool<F>) -> usize {
        let bytes = most.min(self.overdraft);
        self.overdraft -= bytes;
        pool.lent[PoolPart::Overdrafts as usize] -= bytes;
        bytes
    }

    fn repay_single<F>(&mut self, most: usize, pool: &mut Pool<F>) {
        if let Some(part) = self.single_part {
            let bytes = most.min(self.single);
            self.single -= bytes;
            pool.lent[part as usize] -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SEEDS: u64 = 200;

    enum Frame {
        Message(usize),
        CreditRequest(CreditRequest),
    }

    /// One flow, with its frames in both directions delayed.
    #[derive(Default)]
    struct Flow {
        balance: Balance,
        grant: Grant,
        to_send: VecDeque<usize>,
        out: VecDeque<Frame>,
        back: VecDeque<Credit>,
        unread: Vec<usize>,
    }

    fn step(flows: &mut [Flow], pool: &mut Pool<usize>, index: usize, random: &mut fastrand::Rng) {
        let flow = &mut flows[index];
        let mut settle = false;
        match random.u8(..5) {
            0 => match flow.to_send.front().copied() {
                Some(cost) if flow.balance.covers(cost) => {
                    flow.balance.spend(cost);
                    flow.out.push_back(Frame::Message(flow.to_send.pop_front().unwrap()));
                }
                Some(_) if random.u8(..) == 0 => drop(flow.to_send.pop_front()),
                next => flow
                    .out
                    .extend(flow.balance.request_credit(next.unwrap_or(0), next.is_none()).map(Frame::CreditRequest)),
            },
            1 | 2 => match flow.out.pop_front() {
                Some(Frame::Message(cost)) => {
                    assert!(flow.grant.arrive(cost));
                    flow.unread.push(cost);
                }
                Some(Frame::CreditRequest(request)) => {
                    flow.grant.hear(request, pool);
                    settle = true;
                }
                None => {}
            },
            3 if flow.grant.is_short() && random.u8(..16) == 0 => {
                let cost = flow.grant.wanted;
                flow.back.extend(flow.grant.overdraw(cost, pool));
                settle = true;
            }
            3 => flow.back.pop_front().into_iter().for_each(|credit| flow.balance.refund(credit)),
            _ if flow.unread.is_empty() => {}
            _ => settle = flow.grant.release(flow.unread.swap_remove(random.usize(..flow.unread.len()))),
        }
        if settle {
            flow.back.push_back(flow.grant.settle(pool, || index));
        }
        while let Some((served, bytes)) = pool.serve() {
            let flow = &mut flows[served];
            flow.back.extend([flow.grant.receive(bytes, pool), flow.grant.settle(pool, || served)]);
        }
        flows.iter_mut().for_each(|flow| flow.back.retain(|credit| *credit != Credit::default()));
    }

    #[test]
    fn a_long_path_widens_the_window_only_of_an_actor_that_keeps_up() {
        const COST: usize = 20_000;
        for (reads_in_a_round_trip, window) in [(10, FLOW_CREDIT.0), (usize::MAX, 8 << 20)] {
            let mut pool = Pool::new(96 << 20, &Limits::default());
            let (mut balance, mut grant) = (Balance::default(), Grant { path_window: 8 << 20, ..Grant::default() });
            let mut backlog = 0;
            for _ in 0..20 {
                while balance.covers(COST) {
                    balance.spend(COST);
                    assert!(grant.arrive(COST));
                    backlog += 1;
                }
                if let Some(request) = balance.request_credit(COST, false) {
                    grant.hear(request, &mut pool);
                    balance.refund(grant.settle(&mut pool, || ()));
                }
                for _ in 0..backlog.min(reads_in_a_round_trip) {
                    backlog -= 1;
                    if grant.release(COST) {
                        balance.refund(grant.settle(&mut pool, || ()));
                    }
                }
            }
            assert_eq!(grant.window(), window);
        }
    }

    #[test]
    fn flows_stay_within_the_pool_finish_and_give_everything_back() {
        for seed in 0..SEEDS {
            let mut random = fastrand::Rng::with_seed(seed);
            let (size, top) = (random.usize(3 << 20..30 << 20), [21, 25][seed as usize % 2]);
            let mut pool = Pool::new(size, &Limits { message_bytes: 1 << 24, ..Limits::default() });
            let mut flows: Vec<_> = (0..12).map(|_| Flow::default()).collect();
            for flow in &mut flows {
                flow.grant.path_window = random.usize(..16 << 20);
                let cost = |_| (random.u32(..top), random.usize(..));
                flow.to_send = (0..30).map(cost).map(|(bits, noise)| message_cost(noise % (1 << bits))).collect();
            }
            for _ in 0..20_000 {
                step(&mut flows, &mut pool, random.usize(..12), &mut random);
                let unread: usize = flows.iter().flat_map(|flow| &flow.unread).sum();
                assert!(unread <= pool.lent() + 12 * FIRST_CREDIT, "seed {seed}");
                let overdrawn = pool.lent[PoolPart::Overdrafts as usize];
                assert!(top > 21 || pool.lent() - overdrawn <= size + MESSAGE_OVERHEAD, "seed {seed}");
            }
            let stuck = flows.iter().find(|flow| !flow.to_send.is_empty() || flow.grant.window() > FIRST_CREDIT);
            assert!(
                stuck.is_none() && pool.lent() == 0,
                "seed {seed}: {:?}",
                stuck.map(|flow| (&flow.balance, &flow.grant))
            );
        }
    }
}
