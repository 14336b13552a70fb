use conga::prelude::*;

#[conga::message(reply = u64)]
struct Add {
    amount: u64,
}

struct Counter(u64);

#[conga::actor]
impl Counter {
    fn add(&mut self, add: Add) -> u64 {
        self.0 += add.amount;
        self.0
    }
}

#[conga::main]
async fn main(rank: Rank) -> conga::Result<()> {
    rank.spawn("counter", Counter(100))?;
    let next: Remote<Counter> = rank.lookup((rank.id() + 1) % rank.size(), "counter").await?;
    let total = next.ask(&Add { amount: rank.id() as u64 }).await?;

    let sums = rank.world().all_reduce(vec![total as f32; 1024], Sum).await?;
    println!("rank {} of {}: my neighbour counts {total}, all count {}", rank.id(), rank.size(), sums[0]);
    Ok(())
}
