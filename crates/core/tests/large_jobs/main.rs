//! How the cost of forming, agreeing and ending grows with the job. `--nocapture` shows the table.

mod job;
mod meter;

use job::{Amount, Cost, Job};

const SEED: u64 = 1;
/// Four times the ranks may cost this many times as much. That allows for a logarithm, and a square would take 16.
const MOST_GROWTH: usize = 7;
/// News crosses the ring in a logarithm of rounds, so four times the ranks add only a few.
const MOST_FURTHER_ROUNDS: usize = 6;

/// What may grow with the square of the job.
#[derive(Clone, Copy, PartialEq)]
enum Square {
    Nothing,
    /// Every rank must learn something of every other.
    TotalBytes,
    /// The leader also tells each of them itself.
    Bytes,
    /// Every rank must hear of each loss, and the losses grow with the job.
    Totals,
}

struct Phase {
    name: &'static str,
    square: Square,
    cost: Cost,
}

fn phases(size: usize) -> Vec<Phase> {
    let (mut job, mut phases) = (Job::new(SEED, size), Vec::new());
    let mut measure = |job: &mut Job, name, square, phase: &dyn Fn(&mut Job)| {
        phases.push(Phase { name, square, cost: job.measure(phase) });
    };
    measure(&mut job, "Forming", Square::TotalBytes, &Job::form);
    // By then the ranks have learnt how seldom to check on the root.
    job.idle();
    measure(&mut job, "Idling for 5 s", Square::Nothing, &Job::idle);
    measure(&mut job, "Agreeing", Square::Nothing, &|job| job.agree(|_| 1));
    measure(&mut job, "Agreeing, no two group numbers alike", Square::Bytes, &|job| job.agree(|rank| rank as u32));
    for (name, victim) in [("Agreeing as a rank dies", size / 3), ("Agreeing as rank 0 dies", 0)] {
        measure(&mut job, name, Square::Nothing, &|job| {
            job.kill(victim);
            job.agree(|_| 1);
        });
    }
    measure(&mut job, "Agreeing as the first 32nd falls silent", Square::Totals, &|job| {
        job.silence(size / 32);
        job.agree(|_| 1);
    });
    measure(&mut job, "Ending", Square::Nothing, &Job::end);

    job = Job::new(SEED, size);
    job.form();
    measure(&mut job, "Ending as rank 0 dies", Square::Nothing, &|job| {
        job.kill(0);
        job.end();
    });
    phases
}

fn print(sizes: &[usize], jobs: &[Vec<Phase>]) {
    let kilobytes = |Amount { all, most }| format!("{} | {}", all.div_ceil(1000), most.div_ceil(1000));
    println!("| Phase | Ranks | Rounds | Messages | Most | kB | Most | Heap, kB | Most | Most ms |");
    for phase in 0..jobs[0].len() {
        for (size, job) in sizes.iter().zip(jobs) {
            let Phase { name, cost: Cost { rounds, messages: Amount { all, most }, bytes, memory, time }, .. } =
                job[phase];
            let (bytes, memory, time) = (kilobytes(bytes), kilobytes(memory), time.as_secs_f64() * 1e3);
            println!("| {name} | {size} | {rounds} | {all} | {most} | {bytes} | {memory} | {time:.1} |");
        }
    }
}

/// What has grown too fast from a job to one of four times its size.
fn excesses(small: Cost, large: Cost, square: Square) -> Vec<String> {
    let (totals, bytes) = (square != Square::Nothing, square == Square::Bytes);
    let counts = [
        ("messages in all", small.messages.all, large.messages.all, square == Square::Totals),
        ("bytes in all", small.bytes.all, large.bytes.all, totals),
        ("memory in all", small.memory.all, large.memory.all, totals),
        ("messages at one rank", small.messages.most, large.messages.most, false),
        ("bytes at one rank", small.bytes.most, large.bytes.most, bytes),
        ("memory at one rank", small.memory.most, large.memory.most, bytes),
    ];
    let mut found = Vec::new();
    for (what, before, after, is_square) in counts {
        if after > before * MOST_GROWTH * if is_square { 4 } else { 1 } {
            found.push(format!("{what} grew from {before} to {after}"));
        }
    }
    if large.rounds > small.rounds + MOST_FURTHER_ROUNDS {
        found.push(format!("rounds grew from {} to {}", small.rounds, large.rounds));
    }
    found
}

/// Each size is four times the one before.
fn check_growth(sizes: &[usize]) {
    let jobs: Vec<_> = sizes.iter().map(|size| phases(*size)).collect();
    print(sizes, &jobs);
    let mut problems = Vec::new();
    for (pair, size) in jobs.windows(2).zip(&sizes[1..]) {
        for (small, Phase { name, square, cost }) in pair[0].iter().zip(&pair[1]) {
            let excesses = excesses(small.cost, *cost, *square);
            problems.extend(excesses.into_iter().map(|excess| format!("{name}, at {size} ranks: {excess}")));
        }
    }
    assert!(problems.is_empty(), "{}", problems.join("\n"));
}

#[test]
fn costs_grow_no_faster_than_the_job() {
    check_growth(&[64, 256, 1024]);
}

#[test]
#[ignore = "takes half a minute and 2 GiB of memory"]
fn nor_do_they_up_to_4096_ranks() {
    check_growth(&[64, 256, 1024, 4096]);
}
