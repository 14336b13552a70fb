//! Tagged sends, windows and users' kernels on the test double.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use conga_core::choreography::Order;
use conga_core::matching::Pattern;
use conga_core::wire::Priority;
use conga_core::wire::window::Verb;
use conga_core::{Collective, DataType, Element, Error, NodeId, ReduceOp, Result, Signature};
use conga_kernels::device::{DeviceMemory, Kernel, Span};

use super::double::{self, UserWork};
use super::tests::{Member, job};
use crate::Operand;
use crate::collective::{OwnOp, Request};
use crate::tagged::{Parts, Receive, Send, Transfer};
use crate::window::{Action, Blueprint, Opened, Piece, Region};
use conga_core::selection::Lane;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Host,
    Own,
    Foreign,
}

const KINDS: [Kind; 3] = [Kind::Host, Kind::Own, Kind::Foreign];

fn bytes(rank: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| ((index * 31 + rank * 101) % 251) as u8).collect()
}

impl Member {
    /// On the device, it holds `contents` only for those who wait for the user's stream.
    async fn buffer(&self, kind: Kind, contents: &[u8]) -> (Operand, Option<Span>) {
        let span = match kind {
            Kind::Host => return (Operand::new(contents.to_vec()).unwrap(), None),
            Kind::Own => self.device.allocate(&self.node.memory.user, contents.len()).await.unwrap(),
            Kind::Foreign => self.driver.foreign(contents.len()),
        };
        let ready = Arc::new(UserWork(span.clone(), contents.to_vec()));
        (Operand::on_device(DeviceMemory { ordinal: 0, span: span.clone(), ready }), Some(span))
    }

    /// Two buffers, cut at `cut`.
    async fn parts(&self, kind: Kind, contents: &[u8], cut: usize) -> (Parts, Vec<Span>) {
        let (mut parts, mut spans) = (Parts::default(), Vec::new());
        for part in [&contents[..cut], &contents[cut..]] {
            let (operand, span) = self.buffer(kind, part).await;
            parts.push(operand).unwrap();
            spans.extend(span);
        }
        (parts, spans)
    }

    fn send(&self, to: usize, parts: Parts) -> Transfer {
        let (to, element) = (self.node.link(to).unwrap(), u8::CODE);
        let send = Send {
            group: 0,
            to,
            tag: 0,
            element,
            priority: None,
            deadline: None,
            step: 0,
            is_synchronous: false,
            route: None,
        };
        self.node.transfers.send(send, parts).unwrap()
    }

    fn receive(&self, from: usize, parts: Parts) -> Transfer {
        let pattern = Pattern { group: 0, from: Some(NodeId(from as u32)), tag: None };
        let receive = Receive { pattern, members: None, element: u8::CODE, deadline: None };
        self.node.transfers.post(receive, Some(parts)).unwrap()
    }

    async fn exchange(&self, step: usize, [from, into]: [Kind; 2], len: usize) -> Result<()> {
        let (me, size) = (self.id(), self.node.size());
        let ((sent, _), (room, spans)) =
            (self.parts(from, &bytes(me, len), len / 5).await, self.parts(into, &vec![9; len], len / 3).await);
        let source = (me + size - step) % size;
        let (sent, received) = futures::join!(self.send((me + step) % size, sent), self.receive(source, room));
        let (room, _) = sent.and(received)?;
        let found: Vec<_> = match into {
            Kind::Host => room.into_buffers::<Vec<u8>>().flatten().collect(),
            _ => spans.iter().flat_map(double::read).collect(),
        };
        assert!(found == bytes(source, len), "{len} bytes from {from:?} to {into:?}");
        Ok(())
    }

    async fn window(&self, len: usize, on_device: bool) -> Arc<Opened> {
        let region = (Region { peer: self.node.id(), offset: 0, bytes: 3 }, vec![1, 2, 3]);
        let blueprint = Blueprint {
            name: "w".into(),
            group: None,
            deadline: None,
            members: self.node.groups.world.members.nodes.clone(),
            kind: "bytes".into(),
            is_locked: false,
            bytes: len as u64,
            regions: vec![region],
            ducts: None,
        };
        let window = if on_device {
            Opened::open_on(&self.node.windows, blueprint, self.device.clone()).await
        } else {
            Opened::open(&self.node.windows, blueprint)
        };
        self.barrier().await;
        window.unwrap()
    }

    /// Returns what was fetched, which for a get is as long as `operands`.
    async fn access(&self, window: &Opened, rank: usize, verb: Verb, kind: Kind, operands: &[u8]) -> Result<Vec<u8>> {
        let action = Action { verb, op: ReduceOp::Sum, data_type: DataType::U8 };
        let (operand, Some(span)) = self.buffer(kind, operands).await else {
            let bytes = if verb == Verb::CompareSwap { 1 } else { operands.len() };
            let piece =
                Piece { offset: 0, bytes: bytes as u64, operands: if verb == Verb::Get { &[] } else { operands } };
            let mut fetched = vec![0; if verb.fetches() { bytes } else { 0 }];
            return match window.access(rank, action, &[piece], &mut fetched, Priority::Realtime)? {
                Some(ticket) => ticket.await,
                None => Ok(fetched),
            };
        };
        window.access_from_device(rank, action, (0, window.part.is_on_device()), operand)?.await?;
        Ok(double::read(&span).into())
    }
}

#[test]
fn tagged_sends_go_between_every_kind_of_memory() {
    for lane in [Lane::Shm, Lane::Quic] {
        job(3, lane, async |member| {
            for kinds in KINDS.into_iter().flat_map(|from| KINDS.map(|into| [from, into])) {
                for (step, len) in [(1, 0), (1, 1001), (0, 70_003), (1, 2_500_001)] {
                    member.exchange(step, kinds, len).await.unwrap();
                }
            }
        });
    }
}

#[test]
fn on_one_host_transfers_between_gpu_buffers_touch_no_host_memory() {
    job(2, Lane::Shm, async |member| {
        let window = member.window(300_001, true).await;
        // What opening the window pinned is too short for the rest.
        let pins = member.card.pins.load(SeqCst);
        member.exchange(1, [Kind::Foreign, Kind::Own], 900_001).await.unwrap();
        for (verb, kind) in [(Verb::Put, Kind::Own), (Verb::Accumulate, Kind::Foreign), (Verb::Get, Kind::Foreign)] {
            member.access(&window, 1 - member.id(), verb, kind, &bytes(0, 300_001)).await.unwrap();
        }
        member.barrier().await;
        assert_eq!(member.card.pins.load(SeqCst), pins);
    });
}

#[test]
fn a_cancelled_receive_leaves_a_gpu_send_for_the_next() {
    for lane in [Lane::Shm, Lane::Quic] {
        job(2, lane, async |member| {
            for turns in [0, 3, 30, 300] {
                let contents = bytes(turns, 1_500_001);
                if member.id() == 0 {
                    member.send(1, member.parts(Kind::Foreign, &contents, 7).await.0).await.unwrap();
                    continue;
                }
                let (room, _) = member.parts(Kind::Own, &vec![0; contents.len()], 9).await;
                member.driver.stalled.store(true, SeqCst);
                let cancelled = member.receive(0, room);
                for _ in 0..turns {
                    tokio::task::yield_now().await;
                }
                drop(cancelled);
                member.driver.stalled.store(false, SeqCst);
                let (room, spans) = member.parts(Kind::Own, &vec![0; contents.len()], 9).await;
                member.receive(0, room).await.unwrap();
                assert!(spans.iter().flat_map(double::read).eq(contents));
            }
        });
    }
}

#[test]
fn a_receive_on_a_gpu_that_is_dropped_when_whole_leaves_its_send_for_the_next() {
    job(2, Lane::Shm, async |member| {
        let contents = bytes(3, 9_000_001);
        for kind in [Kind::Host, Kind::Foreign] {
            if member.id() == 0 {
                member.send(1, member.parts(Kind::Own, &contents, 7).await.0).await.unwrap();
                member.barrier().await;
                continue;
            }
            let dropped = member.receive(0, member.parts(Kind::Foreign, &vec![0; contents.len() + 5], 9).await.0);
            let (room, spans) = member.parts(kind, &vec![0; contents.len()], 11).await;
            member.barrier().await;
            drop(dropped);
            let (room, _) = member.receive(0, room).await.unwrap();
            let found: Vec<_> = match kind {
                Kind::Host => room.into_buffers::<Vec<u8>>().flatten().collect(),
                _ => spans.iter().flat_map(double::read).collect(),
            };
            assert!(found == contents);
        }
    });
}

#[test]
fn a_gpu_that_runs_out_or_breaks_fails_both_ends_of_a_send() {
    for (lane, faulty, breaks) in
        [(Lane::Shm, 0, false), (Lane::Shm, 1, true), (Lane::Quic, 0, true), (Lane::Quic, 1, false)]
    {
        let outcomes = job(2, lane, async |member| {
            let (parts, _) = member.parts(Kind::Foreign, &bytes(0, 900_001), 5).await;
            if member.id() == faulty {
                member.driver.allocations_left.store(0, SeqCst);
                member.driver.broken.store(breaks, SeqCst);
            }
            if member.id() == 0 { member.send(1, parts).await.err() } else { member.receive(0, parts).await.err() }
        });
        assert!(outcomes.iter().all(Option::is_some), "{outcomes:?}");
        assert!(matches!(outcomes[faulty], Some(Error::OutOfMemory { .. } | Error::Device { .. })), "{outcomes:?}");
    }
}

#[test]
fn windows_take_every_kind_of_memory_at_both_ends() {
    const LEN: usize = 600_001;
    for lane in [Lane::Shm, Lane::Quic] {
        job(3, lane, async |member| {
            for (on_device, kind) in [true, false].into_iter().flat_map(|on_device| KINDS.map(|kind| (on_device, kind)))
            {
                let (window, me) = (member.window(LEN, on_device).await, member.id());
                let access = async |rank, verb, kind, operands: &[u8]| {
                    member.access(&window, rank, verb, kind, operands).await.unwrap()
                };
                let next = (me + 1) % 3;
                assert_eq!(access(next, Verb::Get, kind, &[9; 5]).await, [1, 2, 3, 0, 0]);
                assert_eq!(access(next, Verb::CompareSwap, Kind::Host, &[7, 8]).await, [1]);
                assert_eq!(access(next, Verb::CompareSwap, Kind::Host, &[1, 8]).await, [1]);
                assert_eq!(access(next, Verb::GetAccumulate, Kind::Host, &[1, 1]).await, [8, 2]);
                assert_eq!(access(next, Verb::Swap, Kind::Host, &[0, 0]).await, [9, 3]);
                access(next, Verb::Put, kind, &bytes(me, LEN)).await;
                member.barrier().await;
                access(0, Verb::Accumulate, kind, &bytes(me, LEN)).await;
                member.barrier().await;
                let sum =
                    |sums: Vec<u8>, rank| sums.iter().zip(bytes(rank, LEN)).map(|(a, b)| a.wrapping_add(b)).collect();
                assert!(access(0, Verb::Get, kind, &vec![9; LEN]).await == (0..3).fold(bytes(2, LEN), sum));
            }
        });
    }
}

#[test]
fn a_fault_at_either_end_of_a_window_operation_reaches_its_origin() {
    for (lane, faulty) in [Lane::Shm, Lane::Quic].into_iter().flat_map(|lane| [(lane, 0), (lane, 1)]) {
        job(2, lane, async |member| {
            let window = member.window(600_001, true).await;
            member.driver.broken.store(member.id() == faulty, SeqCst);
            member.barrier().await;
            if member.id() == 0 {
                let error = member.access(&window, 1, Verb::Put, Kind::Foreign, &bytes(0, 600_001)).await.unwrap_err();
                assert!(error.to_string().ends_with("GPU 0: an illegal instruction"), "{error}");
            }
        });
    }
}

#[test]
fn an_operation_runs_its_kernel_in_rank_order_and_is_refused_without_one() {
    for lane in [Lane::Shm, Lane::Quic] {
        job(3, lane, async |member| {
            let all_reduce = async |len, kernel| {
                let (output, span) = member.buffer(Kind::Own, &bytes(member.id(), len)).await;
                let fold = Some(Arc::new(OwnOp { on_host: Arc::new(double::shift_and_add), kernel }));
                let mut call = Signature::new(Collective::AllReduce, DataType::U8, len);
                call.on_device = true;
                let request = Request { fold, order: Order::Serial, ..Request::in_place(output, 1) };
                member.start(call, request).await.map(|()| double::read(&span.unwrap()))
            };
            for len in [5, 700_001] {
                let mut expected = bytes(0, len);
                (1..3).for_each(|rank| double::shift_and_add(&mut expected, &bytes(rank, len)));
                let kernel = Kernel::Located { data_type: DataType::U8, max: false };
                assert!(all_reduce(len, Some(kernel)).await.unwrap() == expected);
            }
            assert!(all_reduce(5, None).await.unwrap_err().to_string().contains("has no kernel"));
        });
    }
}

#[test]
fn a_device_that_reads_a_loan_after_it_was_revoked_fails_its_call() {
    for is_collective in [false, true] {
        // The lender overwrites its memory between the first meeting and the second.
        let meeting = std::sync::Barrier::new(2);
        let outcomes = job(2, Lane::Shm, async |member| {
            member.barrier().await;
            let (operand, span) = member.buffer(Kind::Own, &bytes(member.id(), 100_001)).await;
            let mut call = Box::pin(async {
                if is_collective {
                    let mut call = Signature::new(Collective::Broadcast, DataType::U8, 100_001);
                    call.on_device = true;
                    return member.start(call, Request::in_place(operand, 1)).await;
                }
                let mut parts = Parts::default();
                parts.push(operand).unwrap();
                if member.id() == 0 { member.send(1, parts) } else { member.receive(0, parts) }.await.map(drop)
            });
            // The reader's device stalls once it has mapped the loan.
            member.driver.stalls_on_mapping.store(member.id() == 1, SeqCst);
            while member.card.maps.load(SeqCst) == 0 {
                let pause = std::time::Duration::from_millis(1);
                tokio::time::timeout(pause, &mut call).await.expect_err("it waits for the reader's device");
            }
            if member.id() == 0 {
                meeting.wait();
                drop(call);
                double::write(&span.unwrap(), &[0xee; 100_001]);
                meeting.wait();
                return None;
            }
            meeting.wait();
            meeting.wait();
            member.driver.stalled.store(false, SeqCst);
            // The device finishes while this thread cannot hear why the loan was revoked.
            let finished = member.device.run(if is_collective { 0 } else { super::TRANSFERS }, super::Work::Fold(None));
            futures::executor::block_on(finished).unwrap();
            Some(call.await)
        });
        let error = outcomes[1].clone().unwrap().unwrap_err();
        assert!(error.to_string().contains("rank 0 cancelled"), "{error}");
    }
}
