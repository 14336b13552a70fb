//! Forms jobs over loopback that are large enough for some ranks to fetch the directory from another than the root.

use std::time::Duration;

use conga_core::selection::Lane;
use futures::future::join_all;

use super::*;
use crate::profile::Sockets;

const SIZE: usize = 36;
/// The ranks after it are referred to it.
const SOURCE: usize = 32;

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Serves,
    Hangs,
    Fails,
}

/// Gives the exit watches in the directory, and what keeps the rank alive. Either the root or the source takes no calls
/// once it has joined, which shows that the other one served.
async fn start(settings: Settings, source: Source) -> (Vec<u128>, Box<dyn std::any::Any>) {
    let sockets = Sockets::open(&settings).unwrap();
    let (profile, posts) = (sockets.profile(&settings), sockets.membership.unwrap());
    let is_deaf = settings.rank == if source == Source::Serves { 0 } else { SOURCE };
    if !is_deaf {
        let (membership, joined) = form(settings, Some(posts), profile, mpsc::unbounded_channel().0).await.unwrap();
        return (joined.members.iter().map(|member| member.exit_watch).collect(), Box::new(membership));
    }
    let endpoint = endpoint::open(posts.own, &settings.key).unwrap();
    let (directory, channels) = if settings.is_root() {
        gather::gather(&settings, &endpoint, profile).await.unwrap()
    } else {
        let welcomed = join::join(&settings, &endpoint, profile).await.unwrap();
        (welcomed.directory, vec![welcomed.channel])
    };
    if source == Source::Fails {
        endpoint::close(&endpoint, &Departure::Failed("it has a fault".into())).await;
    }
    (directory.members.iter().map(|member| member.exit_watch).collect(), Box::new((endpoint, channels)))
}

fn all_get_the_directory(source: Source) {
    let (settings, _port) = crate::testing::settings(SIZE, Lane::Quic);
    let settings = Settings { start_timeout: Duration::from_secs(20), silence: None, ..settings };
    let ranks = (0..SIZE).map(|rank| start(Settings { rank, ..settings.clone() }, source));
    actix::System::new().block_on(async {
        let ranks = join_all(ranks).await;
        assert!(ranks.iter().all(|(directory, _)| directory.len() == SIZE && *directory == ranks[0].0));
    });
}

#[test]
fn ranks_that_are_referred_get_the_directory_without_the_root() {
    all_get_the_directory(Source::Serves);
}

#[test]
fn they_get_it_from_the_root_if_their_source_hangs() {
    all_get_the_directory(Source::Hangs);
}

#[test]
fn they_get_it_from_the_root_if_their_source_fails() {
    all_get_the_directory(Source::Fails);
}
