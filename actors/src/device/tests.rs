//! Real ranks and lanes, with the test double for a GPU.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use conga_core::choreography::{Blocks, Placement};
use conga_core::{Collective, DataType, Revocation, Signature};
use conga_kernels::device::DeviceMemory;
use half::bf16;

use super::double::{self, Card, Double, UserWork};
use super::*;
use crate::collective::{Operands, Options, Request};
use crate::{Node, Operand};
use conga_core::selection::Lane;

pub(super) struct Member {
    pub node: Arc<Node>,
    pub driver: Arc<Double>,
    pub device: Arc<Device>,
    pub card: Arc<Card>,
}

impl Member {
    pub fn id(&self) -> usize {
        self.node.id().index()
    }

    /// A buffer that holds `values` only for those who wait for the user's stream.
    fn operand(span: &Span, values: &[bf16]) -> Operand {
        let ready = Arc::new(UserWork(span.clone(), bytemuck::cast_slice(values).to_vec()));
        Operand::on_device(DeviceMemory { ordinal: 0, span: span.clone(), ready })
    }

    async fn call(&self, collective: Collective, count: usize, operands: Operands) -> Result<()> {
        let mut call = Signature::new(collective, DataType::Bf16, count);
        call.on_device = true;
        let blocks = [Blocks::Even(count), Blocks::Even(count)];
        let apart = collective.is_in_place() && operands.input.bytes() > 0;
        let placement = if apart { Placement::Apart } else { Placement::AsWritten };
        let request =
            Request { operands, blocks, longest: count, placement, ..Request::in_place(Operand::default(), 2) };
        self.start(call, request).await
    }

    pub async fn start(&self, call: Signature, request: Request) -> Result<()> {
        self.node.groups.world.call((call, Ok(request)), &Options::default(), None)?.await.map(drop)
    }

    async fn checked_all_reduce(&self, span: &Span) -> Result<()> {
        let count = span.len() / 2;
        let output = Self::operand(span, &values(self.id(), count));
        self.call(Collective::AllReduce, count, Operands { output, input: Operand::default() }).await?;
        let sum = |index| bf16::from_f32((0..self.node.size()).map(|rank| value(rank, index).to_f32()).sum());
        assert!(
            bytemuck::cast_slice::<_, bf16>(&read(span)).iter().copied().eq((0..count).map(sum)),
            "{count} elements"
        );
        Ok(())
    }

    pub async fn barrier(&self) {
        let call = Signature::new(Collective::Barrier, DataType::U8, 0);
        self.start(call, Request::in_place(Operand::default(), 1)).await.unwrap();
    }
}

fn read(span: &Span) -> Vec<u16> {
    bytemuck::pod_collect_to_vec(&double::read(span))
}

fn value(rank: usize, index: usize) -> bf16 {
    bf16::from_f32(((index * 31 + rank * 101) % 251) as f32)
}

fn values(rank: usize, count: usize) -> Vec<bf16> {
    (0..count).map(|index| value(rank, index)).collect()
}

pub(super) fn job<T: Send>(size: usize, lane: Lane, body: impl AsyncFn(Member) -> T + Sync) -> Vec<T> {
    let card = Arc::<Card>::default();
    crate::testing::job(size, lane, async |node| {
        let driver = Double::new(&card);
        let opened = driver.clone();
        let device = node.devices.get_with(0, || Ok(opened)).unwrap();
        body(Member { node, driver, device, card: card.clone() }).await
    })
}

#[test]
fn collectives_wait_for_the_users_stream_and_for_late_operations() {
    for (lane, size) in [Lane::Shm, Lane::Quic].into_iter().flat_map(|lane| [1, 2, 3].map(|size| (lane, size))) {
        job(size, lane, async |member| {
            for (count, foreign) in
                [(0, false), (2, true), (1001, false), (1001, true), (70_003, false), (70_003, true)]
            {
                let allocate = async |count: usize| match foreign {
                    true => member.driver.foreign(2 * count),
                    false => member.device.allocate(&member.node.memory.user, 2 * count).await.unwrap(),
                };
                let (span, gathered) = (allocate(count).await, allocate(count * size).await);
                member.checked_all_reduce(&span).await.unwrap();

                let mine = || Member::operand(&span, &values(member.id(), count));
                let output = Member::operand(&gathered, &vec![bf16::NAN; count * size]);
                member.call(Collective::AllGather, count, Operands { input: mine(), output }).await.unwrap();
                let expected: Vec<_> = (0..size).flat_map(|rank| values(rank, count)).map(bf16::to_bits).collect();
                assert!(read(&gathered) == expected);
                member
                    .call(Collective::Broadcast, count, Operands { output: mine(), input: Operand::default() })
                    .await
                    .unwrap();
                assert!(read(&span) == expected[..count]);
            }
            assert_eq!(
                member.card.pins.load(SeqCst) > 0,
                lane == Lane::Quic && size > 1,
                "host memory is only for networks"
            );
        });
    }
}

#[test]
fn every_kind_of_collective_runs_on_a_device() {
    for lane in [Lane::Shm, Lane::Tcp] {
        job(3, lane, async |member| {
            let (me, count) = (member.id(), 5001);
            let sum = |ranks: usize, index| bf16::from_f32((0..ranks).map(|rank| value(rank, index).to_f32()).sum());
            let cases: [(_, &dyn Fn(usize) -> bf16); 5] = [
                (Collective::AllReduce, &|index| sum(3, index)),
                (Collective::Scan, &|index| sum(me + 1, index)),
                (Collective::ReduceScatter, &|index| sum(3, me * count + index)),
                (Collective::Scatter, &|index| value(0, me * count + index)),
                (Collective::AllToAll, &|index| value(index / count, me * count + index % count)),
            ];
            for (collective, expected) in cases {
                let [inputs, outputs] = collective.blocks(3).map(|blocks| blocks * count);
                let (from, into) = (member.driver.foreign(2 * inputs), member.driver.foreign(2 * outputs));
                let (input, output) =
                    (Member::operand(&from, &values(me, inputs)), Member::operand(&into, &values(7, outputs)));
                member.call(collective, count, Operands { input, output }).await.unwrap();
                assert!(
                    read(&into).into_iter().eq((0..outputs).map(|index| expected(index).to_bits())),
                    "{collective}"
                );
            }
        });
    }
}

#[test]
fn staging_pipelines_many_slices_through_few_pinned_buffers() {
    job(3, Lane::Quic, async |member| {
        member.checked_all_reduce(&member.driver.foreign(2 * 20_000_001)).await.unwrap();
        assert!(member.card.pins.load(SeqCst) <= 3 * 40, "{}", member.card.pins.load(SeqCst));
    });
}

#[test]
fn handles_are_cached_and_memory_is_freed_only_once_unmapped() {
    job(3, Lane::Shm, async |member| {
        let span = member.device.allocate(&member.node.memory.user, 200_000).await.unwrap();
        for _ in 0..5 {
            member.checked_all_reduce(&span).await.unwrap();
        }
        assert!((1..=6).contains(&member.card.maps.load(SeqCst)));
        drop(span);
        let freed = async {
            while member.card.live_allocations() > 0 {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), freed).await.unwrap();
        assert!(!member.card.freed_while_mapped.load(SeqCst));
        member.barrier().await;
    });
}

#[test]
fn running_out_at_any_allocation_fails_every_rank_and_hangs_none() {
    for lane in [Lane::Shm, Lane::Quic] {
        let ran_out = (0..100).take_while(|allowed| {
            let outcomes = job(3, lane, async |member| {
                if member.id() == 1 {
                    member.driver.allocations_left.store(*allowed, SeqCst);
                }
                let span = member.driver.foreign(400_002);
                member.checked_all_reduce(&span).await?;
                member.checked_all_reduce(&span).await
            });
            for (rank, error) in
                outcomes.iter().enumerate().filter_map(|(rank, outcome)| Some((rank, outcome.as_ref().err()?)))
            {
                match error {
                    Error::OutOfMemory { failure }
                    | Error::Collective { cause: Revocation::OutOfMemory { failure }, .. } => {
                        assert_eq!((failure.domain.rank, failure.device), (1, Some(0)), "on rank {rank}");
                    }
                    other => panic!("{other}"),
                }
            }
            outcomes[1].is_err()
        });
        assert!((1..100).contains(&ran_out.count()));
    }
}

#[test]
fn a_device_fault_reaches_the_other_ranks() {
    for error in job(3, Lane::Shm, async |member| {
        let span = member.device.allocate(&member.node.memory.user, 100_000).await.unwrap();
        member.driver.broken.store(member.id() == 2, SeqCst);
        member.checked_all_reduce(&span).await.unwrap_err()
    }) {
        assert!(error.to_string().ends_with("GPU 0: an illegal instruction"), "{error}");
    }
}

#[test]
fn host_and_device_buffers_in_one_call_are_a_mismatch() {
    for error in job(2, Lane::Shm, async |member| {
        if member.id() == 0 {
            return member.checked_all_reduce(&member.driver.foreign(8)).await.unwrap_err();
        }
        let request = Request::in_place(Operand::new([bf16::ONE; 4]).unwrap(), 2);
        member.start(Signature::new(Collective::AllReduce, DataType::Bf16, 4), request).await.unwrap_err()
    }) {
        assert!(error.to_string().ends_with("rank 0 passed GPU memory, but rank 1 passed host memory"), "{error}");
    }
}
