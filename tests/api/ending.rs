//! Work that is still in flight when every rank has returned from main.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use conga::prelude::*;
use conga::{Config, Error};

use crate::actors::handler;
use crate::assert_says;

/// With the hops that it has yet to make.
#[conga::message]
struct Token(u32, Remote<Runner>, Remote<Runner>);

struct Runner(Duration, Arc<AtomicU32>);

impl Actor for Runner {
    type Context = Context<Self>;
}

handler!(Runner, Token => ResponseFuture<()>, |runner, token, _| {
    let (Token(left, this, other), pause) = (token.decode().unwrap(), runner.0);
    runner.1.fetch_add(1, SeqCst);
    Box::pin(async move {
        tokio::time::sleep(pause).await;
        if left > 1 {
            let _ = other.tell(&Token(left - 1, other.clone(), this)).await;
        }
    })
});
conga::remote!(Runner: Token);

/// Main returns as soon as the token has set out. Also gives the hops that it made.
fn pass_a_token(config: Config, hops: u32, pause: Duration) -> (conga::Result<Vec<()>>, u32) {
    let made = Arc::<AtomicU32>::default();
    let counter = made.clone();
    let outcome = config.local(3, async move |rank| {
        rank.spawn("runner", Runner(pause, counter.clone()))?;
        if rank.id() == 0 {
            let runners = rank.world().lookup_all::<Runner>("runner").await?;
            runners[1].tell(&Token(hops, runners[1].clone(), runners[2].clone())).await?;
        }
        Ok(())
    });
    (outcome, made.load(SeqCst))
}

#[test]
fn a_token_makes_all_its_hops_after_main_has_returned() {
    assert_eq!(pass_a_token(Config::new(), 150, Duration::from_millis(100)), (Ok(vec![(); 3]), 150));
}

#[test]
fn a_job_that_cuts_its_actors_off_fails() {
    let (outcome, _) =
        pass_a_token(Config::new().linger(Duration::from_millis(100)), u32::MAX, Duration::from_millis(1));
    assert!(matches!(outcome, Err(Error::Deadline { .. })));
    assert_says(outcome.unwrap_err(), &["CONGA_LINGER", "100ms"]);
}

#[conga::message]
struct Beat;

struct Listener(Arc<AtomicU32>);

impl Actor for Listener {
    type Context = Context<Self>;
}

handler!(Listener, Beat => (), |listener, _, _| _ = listener.0.fetch_add(1, SeqCst));
conga::remote!(Listener: Beat);

#[test]
fn a_tell_that_races_with_the_end_of_the_job_is_handled_or_fails() {
    for pause in (0..40).map(|job| Duration::from_micros(50 * job)) {
        let ranks = futures::executor::block_on(Config::new().measure(false).start_local(2)).unwrap();
        let heard = Arc::<AtomicU32>::default();
        ranks[1].spawn("listener", Listener(heard.clone())).unwrap();
        let listener = futures::executor::block_on(ranks[0].lookup::<Listener>(1, "listener")).unwrap();
        let ended = futures::future::join_all(ranks.iter().map(Rank::shutdown));
        let beat = |_: &u32| {
            std::thread::sleep(pause);
            listener.try_tell(&Beat).is_ok()
        };
        let told = (0..20).filter(beat).count();
        assert_eq!(futures::executor::block_on(ended), [Ok(()), Ok(())]);
        assert_eq!(heard.load(SeqCst) as usize, told);
    }
}
