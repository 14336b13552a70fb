//! A dropped collective is right on every rank that gets a result, and either leaves the group whole or revokes it.

use conga::choreography::{Choreography, Custom, Script, Shape, input, output};
use conga::prelude::*;
use conga::{Algorithm, Collective, Ragged, Result};
use futures::TryFutureExt;
use futures::future::{join_all, try_join_all};

use super::sweep::{BOTH, Boxed, DROPPER, OTHERS, SMALL, Trial, boxed, is_cancelled, is_revoked, sweep, sweep_each};

/// One rank's arguments.
struct Member<'a> {
    trial: &'a Trial,
    group: &'a Group,
    root: usize,
}

impl Member<'_> {
    /// Its first block.
    fn one(&self) -> Vec<u64> {
        self.trial.data(3 * self.group.rank())
    }

    /// A block for each rank.
    fn three(&self) -> Vec<u64> {
        [0, 1, 2].map(|block| self.trial.data(3 * self.group.rank() + block)).concat()
    }

    fn room(&self, blocks: usize) -> Vec<u64> {
        vec![0; blocks * self.trial.len]
    }

    /// Its first block, at its own place among zeros.
    fn placed(&self) -> Vec<u64> {
        let mut blocks = [0; 3].map(|_| self.room(1));
        blocks[self.group.rank()] = self.one();
        blocks.concat()
    }

    fn counts(&self) -> [usize; 3] {
        [self.trial.len; 3]
    }

    fn own_block(&self, call: impl Future<Output = Result<Vec<u64>>> + 'static) -> Call {
        let (len, start) = (self.trial.len, self.group.rank() * self.trial.len);
        boxed(call.map_ok(move |blocks| blocks[start..][..len].to_vec()))
    }

    /// What a serial loop gives this rank, unless it is promised nothing.
    fn answer(&self, collective: Collective) -> Option<Vec<u64>> {
        let (me, root) = (self.group.rank(), self.root);
        let sum = |ranks: std::ops::Range<usize>, block: usize| {
            let number = |place: usize| ranks.clone().map(|rank| self.trial.pattern(3 * rank + block)[place]).sum();
            [0, 1, 2, 3].map(number).repeat(self.trial.len / 4)
        };
        let each = |block| [0, 1, 2].map(|rank| sum(rank..rank + 1, block)).concat();
        Some(match collective {
            Collective::Gather | Collective::Reduce if me != root => return None,
            Collective::ExclusiveScan if me == 0 => return None,
            Collective::Barrier => Vec::new(),
            Collective::Broadcast => sum(root..root + 1, 0),
            Collective::Gather | Collective::AllGather => each(0),
            Collective::Scatter => sum(root..root + 1, me),
            Collective::AllToAll => each(me),
            Collective::Reduce | Collective::AllReduce | Collective::Custom => sum(0..3, 0),
            Collective::ReduceScatter => sum(0..3, me),
            Collective::Scan => sum(0..me + 1, 0),
            Collective::ExclusiveScan => sum(0..me, 0),
            other => panic!("{other} has no answer yet"),
        })
    }
}

type Call = Boxed<'static, Vec<u64>>;
type Start = fn(&Member<'_>) -> Call;

fn second(call: impl Future<Output = Result<(Vec<u64>, Vec<u64>)>> + 'static) -> Call {
    boxed(call.map_ok(|(_, output)| output))
}

fn elements(call: impl Future<Output = Result<Ragged<u64>>> + 'static) -> Call {
    boxed(call.map_ok(|blocks| blocks.elements))
}

fn joined(call: impl Future<Output = Result<Vec<Attachment>>> + 'static) -> Call {
    boxed(call.map_ok(|parts| parts.iter().map(numbers).collect::<Vec<_>>().concat()))
}

fn numbers(bytes: &Attachment) -> Vec<u64> {
    bytemuck::pod_collect_to_vec(bytes)
}

struct SumOfAll;

impl Choreography for SumOfAll {
    fn name(&self) -> &str {
        "sum of all"
    }

    fn collective(&self) -> Collective {
        Collective::Custom
    }

    fn custom(&self, _: &Shape) -> Option<Custom> {
        Some((0..3).fold(Custom::new(1, 1), |custom, rank| custom.promise((rank, 0), [(0, 0), (1, 0), (2, 0)])))
    }

    fn describe(&self, script: &mut Script) {
        script.round(|steps, rank| steps.reduce((0..3).map(|from| input(from, 0)), output(rank, 0)));
    }
}

async fn trial(trial: &Trial, (collective, start): (Collective, Start)) -> Result<()> {
    let (groups, root) = (trial.groups().await?, trial.number % 3);
    let members: Vec<_> = groups.iter().map(|group| Member { trial, group, root }).collect();
    // A small call is replayed the second time.
    if trial.len == SMALL[0] && trial.number.is_multiple_of(2) {
        try_join_all(members.iter().map(start)).await?;
    }
    let others = async { Ok(join_all(OTHERS.map(|other| start(&members[other]))).await) };
    let (own, others) = trial.cut(|| start(&members[DROPPER]), boxed(others)).await;
    let (others, is_revoked) = (others.await?, is_revoked(&groups).await);
    assert!(own.is_none() || !is_revoked);
    for (rank, result) in OTHERS.into_iter().zip(others).chain(own.map(|own| (DROPPER, own))) {
        match result {
            Ok(result) => assert!(members[rank].answer(collective).is_none_or(|answer| answer == result), "{rank}"),
            Err(error) => assert!(is_revoked && is_cancelled(&error), "rank {rank}: {error}"),
        }
    }
    Ok(())
}

fn sweep_forms(collective: Collective, forms: &[(&str, Start)]) {
    let forms: Vec<_> = forms.iter().map(|(name, start)| (*name, (collective, *start))).collect();
    // The forms differ in where the data is, and the first one stands for how large data moves.
    sweep_each(&forms[..1], &BOTH[1..], trial);
    sweep_each(&forms, SMALL, trial);
}

#[test]
fn barrier() {
    let start: Start = |m| boxed(m.group.barrier().map_ok(|()| Vec::new()));
    sweep_each(&[("Group::barrier", (Collective::Barrier, start))], SMALL, trial);
}

#[test]
fn broadcast() {
    sweep_forms(
        Collective::Broadcast,
        &[
            ("Group::broadcast", |m| boxed(m.group.broadcast(m.one(), m.root))),
            ("Group::broadcast_into", |m| second(m.group.broadcast_into(m.one(), m.room(1), m.root))),
            ("Group::broadcast_message", |m| {
                let value = Some(m.trial.bytes(3 * m.root)).filter(|_| m.group.rank() == m.root);
                boxed(m.group.broadcast_message(value.as_ref(), m.root).map_ok(|bytes| numbers(&bytes)))
            }),
        ],
    );
}

#[test]
fn gather() {
    sweep_forms(
        Collective::Gather,
        &[
            ("Group::gather", |m| boxed(m.group.gather(m.one(), m.root))),
            ("Group::gather_into", |m| second(m.group.gather_into(m.one(), m.room(3), m.root))),
            ("Ragged::gather", |m| elements(Ragged::gather(m.group, m.one(), m.root))),
            ("Group::gather_in_place", |m| boxed(m.group.gather_in_place(m.placed(), m.root))),
            ("Group::gather_varied", |m| second(m.group.gather_varied(m.one(), m.room(3), &m.counts(), m.root))),
            ("Group::gather_messages", |m| joined(m.group.gather_messages(&m.trial.bytes(3 * m.group.rank()), m.root))),
        ],
    );
}

#[test]
fn all_gather() {
    sweep_forms(
        Collective::AllGather,
        &[
            ("Group::all_gather_messages", |m| joined(m.group.all_gather_messages(&m.trial.bytes(3 * m.group.rank())))),
            ("Group::all_gather", |m| boxed(m.group.all_gather(m.one()))),
            ("Group::all_gather_into", |m| second(m.group.all_gather_into(m.one(), m.room(3)))),
            ("Ragged::all_gather", |m| elements(Ragged::all_gather(m.group, m.one()))),
            ("Group::all_gather_in_place", |m| boxed(m.group.all_gather_in_place(m.placed()))),
            ("Group::all_gather_varied", |m| second(m.group.all_gather_varied(m.one(), m.room(3), &m.counts()))),
        ],
    );
}

#[test]
fn scatter() {
    sweep_forms(
        Collective::Scatter,
        &[
            ("Group::scatter", |m| boxed(m.group.scatter(m.three(), m.trial.len, m.root))),
            ("Group::scatter_into", |m| second(m.group.scatter_into(m.three(), m.room(1), m.root))),
            ("Group::scatter_in_place", |m| m.own_block(m.group.scatter_in_place(m.three(), m.root))),
            ("Group::scatter_varied", |m| second(m.group.scatter_varied(m.three(), m.room(1), &m.counts(), m.root))),
        ],
    );
}

#[test]
fn all_to_all() {
    sweep_forms(
        Collective::AllToAll,
        &[
            ("Group::all_to_all_varied", |m| {
                second(m.group.all_to_all_varied(m.three(), m.room(3), &m.counts(), &m.counts()))
            }),
            ("Group::all_to_all", |m| boxed(m.group.all_to_all(m.three()))),
            ("Group::all_to_all_into", |m| second(m.group.all_to_all_into(m.three(), m.room(3)))),
            ("Ragged::all_to_all", |m| elements(Ragged::all_to_all(m.group, m.three(), &m.counts()))),
            ("Group::all_to_all_in_place", |m| boxed(m.group.all_to_all_in_place(m.three()))),
        ],
    );
}

#[test]
fn all_reduce() {
    sweep_forms(
        Collective::AllReduce,
        &[
            ("Group::all_reduce", |m| boxed(m.group.all_reduce(m.one(), Sum))),
            ("Group::all_reduce_into", |m| second(m.group.all_reduce_into(m.one(), m.room(1), Sum))),
        ],
    );
}

/// It reduces in shared memory, which is lent for writing.
#[test]
fn all_reduce_many() {
    let start: Start = |m| {
        let halves = m.one().chunks(m.trial.len / 2).map(<[u64]>::to_vec).collect();
        boxed(m.group.all_reduce_many(halves, Sum).map_ok(|halves| halves.concat()))
    };
    sweep_forms(Collective::AllReduce, &[("Group::all_reduce_many", start)]);
}

#[test]
fn reduce() {
    sweep_forms(
        Collective::Reduce,
        &[
            ("Group::reduce", |m| boxed(m.group.reduce(m.one(), Sum, m.root))),
            ("Group::reduce_into", |m| second(m.group.reduce_into(m.one(), m.room(1), Sum, m.root))),
        ],
    );
}

#[test]
fn reduce_scatter() {
    sweep_forms(
        Collective::ReduceScatter,
        &[
            ("Group::reduce_scatter", |m| boxed(m.group.reduce_scatter(m.three(), Sum))),
            ("Group::reduce_scatter_into", |m| second(m.group.reduce_scatter_into(m.three(), m.room(1), Sum))),
            ("Group::reduce_scatter_in_place", |m| m.own_block(m.group.reduce_scatter_in_place(m.three(), Sum))),
            ("Group::reduce_scatter_varied", |m| {
                second(m.group.reduce_scatter_varied(m.three(), m.room(1), &m.counts(), Sum))
            }),
        ],
    );
}

#[test]
fn scan() {
    sweep_forms(
        Collective::Scan,
        &[
            ("Group::scan", |m| boxed(m.group.scan(m.one(), Sum))),
            ("Group::scan_into", |m| second(m.group.scan_into(m.one(), m.room(1), Sum))),
        ],
    );
}

#[test]
fn exclusive_scan() {
    sweep_forms(
        Collective::ExclusiveScan,
        &[
            ("Group::exclusive_scan", |m| boxed(m.group.exclusive_scan(m.one(), Sum))),
            ("Group::exclusive_scan_into", |m| second(m.group.exclusive_scan_into(m.one(), m.room(1), Sum))),
        ],
    );
}

#[test]
fn custom() {
    let start: Start = |m| second(m.group.custom(&Algorithm::new(SumOfAll), m.one(), m.room(1), Sum));
    sweep_forms(Collective::Custom, &[("Group::custom", start)]);
}

#[test]
fn earlier_calls_and_sends_go_on_and_shrinking_gives_a_fresh_group() {
    sweep("Group::all_reduce", BOTH, async |trial| {
        let groups = trial.groups().await?;
        let earlier = |rank: usize| groups[rank].all_gather(trial.data(rank));
        let own_earlier = earlier(DROPPER);
        let others = async {
            let gathered = try_join_all(OTHERS.map(earlier));
            join_all(OTHERS.map(|other| groups[other].all_reduce(trial.data(other), Sum))).await;
            gathered.await
        };
        let (_, others) =
            trial.cut(|| boxed(groups[DROPPER].all_reduce(trial.data(DROPPER), Sum)), boxed(others)).await;
        let all = [0, 1, 2].map(|rank| trial.data(rank)).concat();
        assert!(others.await? == [all.clone(), all.clone()] && own_earlier.await? == all);
        let received = groups[0].recv(vec![0u64; trial.len], DROPPER, 0);
        groups[DROPPER].send(trial.data(5), 0, 0).await?;
        assert!(received.await?.0 == trial.data(5));
        assert!(!is_revoked(&try_join_all(groups.iter().map(Group::shrink)).await?).await);
        Ok(())
    });
}
