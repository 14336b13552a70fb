use conga::prelude::*;

#[conga::message(reply = u64)]
struct Add {
    amount: u64,
}

struct Counter(u64);

impl Actor for Counter {
    type Context = Context<Self>;
}

impl Handler<Incoming<Add>> for Counter {
    type Result = u64;

    fn handle(&mut self, add: Incoming<Add>, _: &mut Context<Self>) -> u64 {
        self.0 += add.amount.to_native();
        self.0
    }
}

conga::remote!(Counter: Add);

#[conga::main]
async fn main(rank: Rank) -> conga::Result<()> {
    rank.spawn("counter", Counter(100))?;
    let next: Remote<Counter> = rank.lookup((rank.id() + 1) % rank.size(), "counter").await?;
    let total = next.ask(&Add { amount: rank.id() as u64 }).await?;

    let sums = rank.world().all_reduce(vec![total as f32; 1024], Sum).await?;
    println!("rank {} of {}: my neighbour counts {total}, all count {}", rank.id(), rank.size(), sums[0]);
    Ok(())
}
