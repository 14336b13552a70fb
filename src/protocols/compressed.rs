//! An allreduce that sends only some of the values.

use crate::prelude::*;
use crate::{Interruption, Result, Team};

/// Which of its values each rank sends in a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// This many of the greatest magnitude, with their places: 8 bytes each, from every rank to every rank.
    TopK(usize),
    /// This many at places that all ranks draw alike, in an allreduce of 4 bytes each. Every place has its turn
    /// before any has a second.
    RandomK(usize),
}

/// Sums vectors approximately, with error feedback: what a rank does not send in one step is added to its next,
/// so every value is counted in the end. All ranks get the same bits. A step that fails takes what it sent with it.
#[derive(Debug)]
pub struct CompressedAllReduce(Addr<Compressor>);

impl CompressedAllReduce {
    /// Starts it on every member of `group`, for vectors of `len` values, which must be below 2³².
    ///
    /// # Cancel safety
    /// As for [`Group::spawn`].
    pub fn start(
        group: &Group,
        len: usize,
        compression: Compression,
    ) -> impl Future<Output = Result<Self>> + Send + use<> {
        let (Compression::TopK(k) | Compression::RandomK(k)) = compression;
        let settings = [len as u64, k as u64, matches!(compression, Compression::TopK(_)).into()];
        let all = group.all_gather_messages(&settings);
        let actor = group.spawn(move |team, _| Compressor {
            team,
            compression,
            residual: Vec::new(),
            len,
            places: Vec::new(),
            steps: 0,
        });
        async move {
            let (all, this) = (all.await?, Self(actor.await?.0));
            let problem = match all.iter().position(|theirs| *theirs != all[0]) {
                Some(rank) => format!("ranks 0 and {rank} of the group differ in their length or compression"),
                None if u32::try_from(len).is_err() => format!("{len} values are too many to compress"),
                None => return Ok(this),
            };
            Err(crate::Error::Invalid { problem })
        }
    }

    /// Replaces `values` with the sum of what all ranks send in this step; elsewhere it is 0.
    ///
    /// # Cancel safety
    /// Once the future has been polled, this rank takes the step. Dropping it only discards the sum.
    pub async fn all_reduce(&mut self, values: Vec<f32>) -> Result<Vec<f32>> {
        super::call(&self.0, Step(values)).await
    }

    /// What this rank has yet to send.
    ///
    /// # Cancel safety
    /// Dropping the future has no effect.
    pub async fn residual(&self) -> Result<Vec<f32>> {
        super::call(&self.0, Residual).await
    }
}

impl Drop for CompressedAllReduce {
    fn drop(&mut self) {
        self.0.do_send(Stop);
    }
}

struct Compressor {
    team: Team<Self>,
    compression: Compression,
    len: usize,
    residual: Vec<f32>,
    /// For random-k, the places that have yet to have their turn.
    places: Vec<u32>,
    steps: u64,
}

impl Actor for Compressor {
    type Context = Context<Self>;
}

// It speaks to its peers only through collectives.
crate::remote!(Compressor:);

struct Step(Vec<f32>);
struct Residual;
struct Stop;

super::local_messages!(Compressor: Step => Result<Vec<f32>>, Residual => Result<Vec<f32>>, Stop => ());

impl Compressor {
    /// The indices of the values that this step sends.
    fn choose(&mut self) -> Vec<u32> {
        let all = || (0..self.len as u32).collect::<Vec<_>>();
        match self.compression {
            Compression::TopK(k) | Compression::RandomK(k) if k >= self.len => all(),
            Compression::TopK(k) => {
                let (mut places, magnitude) = (all(), |place: &u32| self.residual[*place as usize].abs());
                places.select_nth_unstable_by(k, |a, b| magnitude(b).total_cmp(&magnitude(a)).then(a.cmp(b)));
                places.truncate(k);
                places
            }
            Compression::RandomK(k) => {
                if self.places.is_empty() {
                    self.places = all();
                    // Not a library's generator, whose sequence might differ between the ranks' builds.
                    let noise =
                        |place: &u32| (u64::from(*place) + (self.steps << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
                    self.places.sort_by_cached_key(|place| {
                        (noise(place) ^ noise(place) >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9)
                    });
                }
                self.places.split_off(self.places.len().saturating_sub(k))
            }
        }
    }
}

impl Handler<Step> for Compressor {
    type Result = ResponseFuture<Result<Vec<f32>>>;

    fn handle(&mut self, Step(mut values): Step, _: &mut Context<Self>) -> Self::Result {
        if let Err(error) = super::check_len(values.len(), self.len) {
            self.team.cancel();
            return Box::pin(async { Err(error) });
        }
        self.residual.resize(self.len, 0.0);
        self.residual.iter_mut().zip(&mut values).for_each(|(residual, value)| *residual += std::mem::take(value));
        self.steps += 1;
        let places = self.choose();
        let sent = places.iter().map(|place| std::mem::take(&mut self.residual[*place as usize]));
        if let Compression::TopK(_) = self.compression {
            let pairs: Vec<_> = sent.zip(&places).map(|(value, place)| [*place, value.to_bits()]).collect();
            let all = self.team.group().all_gather(pairs);
            // Every rank adds them in rank order, and so gets the same bits.
            return Box::pin(async move {
                for [place, bits] in all.await? {
                    values[place as usize] += f32::from_bits(bits);
                }
                Ok(values)
            });
        }
        let sums = self.team.group().all_reduce(sent.collect::<Vec<_>>(), Sum);
        Box::pin(async move {
            for (sum, place) in sums.await?.into_iter().zip(places) {
                values[place as usize] = sum;
            }
            Ok(values)
        })
    }
}

impl Handler<Residual> for Compressor {
    type Result = Result<Vec<f32>>;

    fn handle(&mut self, _: Residual, _: &mut Context<Self>) -> Self::Result {
        self.residual.resize(self.len, 0.0);
        Ok(self.residual.clone())
    }
}

impl Handler<Stop> for Compressor {
    type Result = ();

    fn handle(&mut self, _: Stop, context: &mut Context<Self>) {
        context.stop();
    }
}

/// There is nothing to do, since the step's collective fails with the same cause.
impl Handler<Interruption> for Compressor {
    type Result = ();

    fn handle(&mut self, _: Interruption, _: &mut Context<Self>) {}
}
