use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;

use super::*;
use crate::limits::FIRST_CREDIT;
use crate::pending::tests::Wakes;

const PRIORITY: Priority = Priority::Realtime;
const KEY: FlowKey = (7, PRIORITY);
/// Two such messages do not fit in the first credit.
const LARGE: usize = FIRST_CREDIT * 2 / 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Message {
    id: u64,
    bytes: usize,
}

#[derive(Default)]
struct Wire {
    frames: RefCell<VecDeque<(Header, Message)>>,
    lost: OnceCell<Departure>,
}

impl Transmit for Wire {
    type Body<'a> = Message;
    type Reply = u64;

    fn empty() -> Message {
        Message { id: 0, bytes: 0 }
    }

    fn peer(&self) -> NodeId {
        NodeId(1)
    }

    fn lost(&self) -> Option<&Departure> {
        self.lost.get()
    }

    fn len(body: &Message) -> usize {
        body.bytes
    }

    fn send(&self, header: Header, body: &mut Message) {
        self.frames.borrow_mut().push_back((header, *body));
    }

    fn keep(&self, body: &mut Message) -> (Message, Option<Reservation>) {
        (*body, None)
    }
}

fn actor(id: u64) -> Address {
    Address { node: NodeId(1), id, name: "sink".into() }
}

fn start() -> (Outbox<Wire>, Address) {
    (Outbox::new(Wire::default(), &Limits { message_bytes: 1 << 20, ..Limits::default() }), actor(KEY.0))
}

fn died() -> Error {
    Error::RankLost { rank: 1, how: Departure::Died }
}

fn stopped() -> Error {
    Error::ActorStopped { rank: 1, actor: "sink".into() }
}

impl Outbox<Wire> {
    fn offer(&mut self, to: &Address, token: Option<u64>, message: Message) -> Result<Option<Ticket>> {
        let envelope = Envelope {
            to,
            priority: PRIORITY,
            message: MessageType { name: "Note", fingerprint: 9 },
            origin: None,
            is_cancellable: false,
        };
        self.post(envelope, token, &mut { message }).map(|ticket| ticket.map(|ticket| *ticket)).map_err(|error| *error)
    }

    fn tell(&mut self, to: &Address, bytes: usize) -> Result<Option<Ticket>> {
        self.offer(to, None, Message { id: 0, bytes })
    }

    /// Returns the token of an ask that has to wait.
    fn queue_ask(&mut self, to: &Address) -> u64 {
        let token = self.open_request(None);
        assert!(self.offer(to, Some(token), Message { id: 0, bytes: LARGE }).unwrap().is_some());
        token
    }

    /// Takes the headers of that kind, and drops all other frames.
    fn sent(&mut self, kind: Kind) -> Vec<Header> {
        self.link.frames.take().into_iter().map(|(header, _)| header).filter(|header| header.kind == kind).collect()
    }

    fn answer_flushes(&mut self) {
        for flush in self.sent(Kind::Flush) {
            self.flushed((flush.target, flush.priority), flush.tag, flush.token);
        }
    }

    fn outcome(&mut self, token: u64) -> Poll<Result<()>> {
        self.poll_request(token, Waker::noop()).map(|answer| match answer {
            Ok(Answer::Unhandled(error)) | Err(error) => Err(*error),
            Ok(_) => Ok(()),
        })
    }
}

/// One flow as a plain queue before a fixed window, and its receiver.
#[derive(Default)]
struct Model {
    waiting: VecDeque<(Message, Ticket)>,
    unread: usize,
    /// What the receiver must get next.
    in_flight: VecDeque<Message>,
    /// Each with the id of the last message before it.
    flushes: Vec<(u64, u64)>,
}

impl Model {
    fn fits(&self, message: Message) -> bool {
        self.unread + message.bytes + limits::MESSAGE_OVERHEAD <= FIRST_CREDIT
    }

    fn send(&mut self, message: Message) {
        self.unread += message.bytes + limits::MESSAGE_OVERHEAD;
        self.in_flight.push_back(message);
    }

    fn admit(&mut self) {
        while let Some((message, _)) = self.waiting.front().copied().filter(|(next, _)| self.fits(*next)) {
            self.waiting.pop_front();
            self.send(message);
        }
    }
}

/// The receiver takes one frame. Returns whether there was one.
fn receive(outbox: &mut Outbox<Wire>, models: &mut [Model]) -> bool {
    let Some((header, message)) = outbox.link.frames.get_mut().pop_front() else { return false };
    let (key, model) = ((header.target, header.priority), &mut models[header.target as usize]);
    match header.kind {
        Kind::Tell => {
            assert_eq!(model.in_flight.pop_front(), Some(message));
            let read = message.bytes + limits::MESSAGE_OVERHEAD;
            model.unread -= read;
            outbox.refund(key, Credit { read, widened: 0 });
        }
        Kind::Flush => outbox.flushed(key, header.tag, header.token),
        kind => assert_eq!(kind, Kind::CreditRequest),
    }
    model.admit();
    true
}

fn compare(outbox: &mut Outbox<Wire>, actor: u64, model: &mut Model) {
    let frames = outbox.link.frames.get_mut().iter();
    let on_wire = frames.filter(|(header, _)| (header.kind, header.target) == (Kind::Tell, actor));
    assert!(on_wire.map(|(_, message)| message).eq(&model.in_flight));
    let oldest = model.in_flight.front().or(model.waiting.front().map(|(message, _)| message));
    model.flushes.retain(|(token, after)| match outbox.outcome(*token) {
        Poll::Pending => true,
        Poll::Ready(outcome) => {
            assert!(outcome.is_ok() && oldest.is_none_or(|oldest| oldest.id > *after));
            false
        }
    });
}

#[test]
fn messages_go_once_in_order_and_within_credit_and_flushes_follow_them() {
    let (mut withdrawals, mut flushes) = (0, 0);
    for seed in 0..100 {
        let (mut random, (mut outbox, _)) = (fastrand::Rng::with_seed(seed), start());
        let (actors, mut models) = ([0, 1].map(actor), <[Model; 2]>::default());
        for id in 1..400 {
            let index = random.usize(..2);
            let (to, model) = (&actors[index], &mut models[index]);
            match random.u8(..12) {
                0..4 => {
                    let message = Message { id, bytes: random.usize(..LARGE) };
                    let has_room = model.waiting.is_empty() && model.fits(message);
                    assert_eq!(outbox.has_credit(to, PRIORITY, message.bytes), has_room, "seed {seed}");
                    match outbox.offer(to, None, message).unwrap() {
                        None if has_room => model.send(message),
                        ticket => model.waiting.push_back((message, ticket.filter(|_| !has_room).unwrap())),
                    }
                }
                4 if !model.waiting.is_empty() => {
                    let (_, ticket) = model.waiting.remove(random.usize(..model.waiting.len())).unwrap();
                    assert!(outbox.withdraw(ticket, true).is_some() && outbox.withdraw(ticket, true).is_none());
                    model.admit();
                    withdrawals += 1;
                }
                5 => {
                    model.flushes.extend(outbox.flush(to, PRIORITY).map(|token| (token, id)));
                    flushes += model.flushes.len();
                }
                6 => outbox.tick(),
                _ => _ = receive(&mut outbox, &mut models),
            }
            (0..).zip(&mut models).for_each(|(actor, model)| compare(&mut outbox, actor, model));
        }
        while receive(&mut outbox, &mut models) {}
        for (actor, model) in (0..).zip(&mut models) {
            compare(&mut outbox, actor, model);
            assert!(model.waiting.is_empty() && model.flushes.is_empty(), "seed {seed}");
        }
        assert_eq!((outbox.take_any_loss(), outbox.count_requests()), (None, 0), "seed {seed}");
    }
    assert!(withdrawals > 1000 && flushes > 1000);
}

#[test]
fn a_message_that_waits_asks_for_its_credit_once_and_is_woken_when_it_leaves() {
    let ((mut outbox, to), (wakes, waker)) = (start(), Wakes::new());
    let ticket = outbox.tell(&to, 1 << 20).unwrap().unwrap();
    outbox.tell(&to, 1).unwrap().unwrap();
    let [request] = outbox.sent(Kind::CreditRequest)[..] else { panic!() };
    assert_eq!(request.tag as usize, message_cost(1 << 20));
    assert!(outbox.poll_ticket(ticket, true, &waker).is_pending());
    outbox.refund(KEY, Credit { read: 0, widened: 1 << 20 });
    assert_eq!((wakes.count(), outbox.poll_ticket(ticket, true, &waker)), (1, Poll::Ready(Ok(()))));
    assert_eq!(outbox.sent(Kind::Tell).len(), 2);
}

#[test]
fn the_backlog_is_bounded() {
    let (mut outbox, to) = start();
    let taken = (0..100).take_while(|_| outbox.tell(&to, 1 << 20).is_ok()).count();
    assert_eq!((taken, outbox.messages), (63, 63));
    assert!(matches!(outbox.tell(&to, 1 << 20), Err(Error::Limit { limit: BACKLOG, .. })));
}

#[test]
fn a_withdrawal_that_nobody_saw_is_reported_once_and_fails_no_send() {
    let (mut outbox, to) = start();
    let ticket = outbox.tell(&to, 1 << 20).unwrap().unwrap();
    outbox.withdraw(ticket, false).unwrap();
    assert!(outbox.tell(&to, 1).unwrap().is_none());
    assert_eq!([(); 2].map(|()| outbox.take_loss(&to, PRIORITY)), [Err(to.withdrawal()), Ok(())]);
}

#[test]
fn flushes_share_a_frame_unless_a_message_comes_between() {
    let (mut outbox, to) = start();
    assert_eq!(outbox.flush(&to, PRIORITY), None);
    outbox.tell(&to, 1).unwrap();
    let early = [(); 3].map(|()| outbox.flush(&to, PRIORITY).unwrap());
    outbox.tell(&to, 1).unwrap();
    let late = outbox.flush(&to, PRIORITY).unwrap();
    let [first, second] = outbox.sent(Kind::Flush)[..] else { panic!() };
    // The others must not depend on the call that sent the frame.
    outbox.close_request(early[0]);
    outbox.flushed(KEY, first.tag, first.token);
    assert_eq!([early[1], early[2], late].map(|token| outbox.has_answer(token)), [true, true, false]);
    outbox.flushed(KEY, second.tag, second.token);
    assert_eq!(outbox.outcome(late), Poll::Ready(Ok(())));
}

#[test]
fn a_flush_waits_only_for_earlier_detours() {
    let (mut outbox, to) = start();
    let earlier = outbox.begin_detour(&to, PRIORITY);
    let flush = outbox.flush(&to, PRIORITY).unwrap();
    outbox.begin_detour(&to, PRIORITY);
    outbox.answer_flushes();
    assert!(outbox.outcome(flush).is_pending());
    outbox.end_detour(KEY, earlier);
    assert_eq!(outbox.outcome(flush), Poll::Ready(Ok(())));
}

#[test]
fn a_stop_fails_all_that_waits_and_its_loss_is_reported_once() {
    let ((mut outbox, to), (wakes, waker)) = (start(), Wakes::new());
    outbox.tell(&to, LARGE).unwrap();
    let (ticket, ask) = (outbox.tell(&to, LARGE).unwrap().unwrap(), outbox.queue_ask(&to));
    let flushes = [(); 2].map(|()| outbox.flush(&to, PRIORITY).unwrap());
    assert!(outbox.poll_ticket(ticket, true, &waker).is_pending());
    outbox.stop(KEY, Refusal::Stopped);
    for token in [ask, flushes[0], flushes[1]] {
        assert_eq!(outbox.outcome(token), Poll::Ready(Err(stopped())));
    }
    assert_eq!((wakes.count(), outbox.poll_ticket(ticket, true, &waker)), (1, Poll::Ready(Err(stopped()))));
    outbox.refuse(KEY, None, 9, Refusal::Stopped, true);
    outbox.answer_flushes();
    assert_eq!(outbox.tell(&to, 1).unwrap_err(), stopped());
    assert_eq!((outbox.flush(&to, PRIORITY), outbox.take_any_loss(), outbox.count_flows()), (None, None, 0));
}

#[test]
fn a_refused_tell_fails_the_next_send_and_no_later_one() {
    let (mut outbox, to) = start();
    outbox.tell(&to, 1).unwrap();
    outbox.refuse(KEY, None, 9, Refusal::UnknownType, true);
    let refusal = Error::MessageType { rank: 1, actor: "sink".into(), message: "Note" };
    // An ask's error may be dropped unseen, so it leaves the loss where it is.
    assert_eq!(outbox.offer(&to, Some(1), Wire::empty()).unwrap_err(), refusal);
    assert_eq!(outbox.tell(&to, 1).unwrap_err(), refusal);
    assert!(outbox.tell(&to, 1).is_ok());
}

#[test]
fn a_deadlock_fails_the_waiting_messages_but_no_flush() {
    let ((mut outbox, to), error) = (start(), Error::Deadlock { cycle: "a → a".into() });
    outbox.tell(&to, LARGE).unwrap();
    let (ticket, ask) = (outbox.tell(&to, LARGE).unwrap().unwrap(), outbox.queue_ask(&to));
    let flush = outbox.flush(&to, PRIORITY).unwrap();
    assert_eq!(outbox.credit_needed(KEY, ticket.number, &FxHashSet::default()), message_cost(LARGE));
    assert_eq!(outbox.credit_needed(KEY, 0, &[flush].into_iter().collect()), 2 * message_cost(LARGE));
    outbox.fail_waiting(KEY, error.clone());
    outbox.answer_flushes();
    assert_eq!(outbox.poll_ticket(ticket, true, Waker::noop()), Poll::Ready(Err(error.clone())));
    assert_eq!([ask, flush].map(|token| outbox.outcome(token)), [Err(error), Ok(())].map(Poll::Ready));
    assert!(outbox.tell(&to, 1).unwrap().is_none());
}

#[test]
fn the_peers_loss_fails_requests_and_loses_only_unconfirmed_tells() {
    let ((mut outbox, unconfirmed), confirmed) = (start(), actor(8));
    outbox.tell(&confirmed, 1).unwrap();
    outbox.flush(&confirmed, PRIORITY).unwrap();
    outbox.answer_flushes();
    outbox.tell(&unconfirmed, LARGE).unwrap();
    let ask = outbox.queue_ask(&unconfirmed);
    outbox.link.lost.set(Departure::Died).unwrap();
    assert_eq!(outbox.tell(&confirmed, 1).unwrap_err(), died());
    assert_eq!(outbox.outcome(ask), Poll::Ready(Err(died())));
    assert_eq!(outbox.take_loss(&confirmed, PRIORITY), Ok(()));
    assert_eq!([(); 2].map(|()| outbox.take_any_loss()), [Some(died()), None]);
    outbox.tick();
    assert_eq!(outbox.count_flows(), 0);
}

#[test]
fn a_sealed_outbox_refuses_new_messages_and_still_sends_old_ones() {
    let ((mut outbox, to), error) = (start(), Error::ShutDown { rank: 0 });
    outbox.tell(&to, 1 << 20).unwrap().unwrap();
    outbox.seal(&error);
    assert_eq!(outbox.tell(&to, 1).unwrap_err(), error);
    outbox.refund(KEY, Credit { read: 0, widened: 1 << 20 });
    assert_eq!((outbox.sent(Kind::Tell).len(), outbox.check_open()), (1, Ok(())));
}

/// Sends to that many other actors, which stop.
fn finish_others(outbox: &mut Outbox<Wire>, count: u64) {
    for id in 100..100 + count {
        outbox.tell(&actor(id), 1).unwrap();
        outbox.stop((id, PRIORITY), Refusal::Stopped);
        outbox.answer_flushes();
    }
}

#[test]
fn finished_flows_are_forgotten_but_their_losses_are_not() {
    let (mut outbox, _) = start();
    outbox.tell(&actor(KEY.0), 1).unwrap();
    outbox.refuse(KEY, None, 9, Refusal::Stopped, true);
    finish_others(&mut outbox, 1000);
    assert_eq!((outbox.count_flows(), outbox.take_any_loss()), (1, Some(stopped())));
    outbox.tick();
    assert_eq!((outbox.count_flows(), outbox.flows().len()), (0, 256));
}
