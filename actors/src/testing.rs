//! Jobs of bare runtimes, for tests that reach below the public API.

use std::net::UdpSocket;
use std::sync::Arc;

use conga_transport::Settings;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;

use crate::{Node, Runtime};
use conga_core::selection::Lane;

/// Rank 0's settings for a job on loopback. The socket keeps the root's port for it.
pub fn settings(size: usize, lane: Lane) -> (Settings, UdpSocket) {
    let port = UdpSocket::bind("127.0.0.1:0").unwrap();
    let root = format!("127.0.0.2:{}", port.local_addr().unwrap().port());
    (Settings { size, root, lanes: vec![lane], ..Settings::default() }, port)
}

pub fn job<T: Send>(size: usize, lane: Lane, body: impl AsyncFn(Arc<Node>) -> T + Sync) -> Vec<T> {
    let results: Vec<_> = (0..size).map(|_| Mutex::new(None)).collect();
    run(size, lane, &|node| {
        let (slot, body) = (&results[node.id().index()], &body);
        Box::pin(async move {
            let result = body(node).await;
            *slot.lock() = Some(result);
        })
    });
    results.into_iter().filter_map(Mutex::into_inner).collect()
}

/// Not generic, so that it is compiled once.
fn run<'a>(size: usize, lane: Lane, body: &(dyn Fn(Arc<Node>) -> LocalBoxFuture<'a, ()> + Sync)) {
    let (settings, _port) = settings(size, lane);
    let run = &async |rank| {
        let runtime = Runtime::start(Settings { rank, ..settings.clone() }).await.unwrap();
        body(runtime.node().clone()).await;
        runtime.finish().await.unwrap();
    };
    std::thread::scope(|scope| {
        (0..size).for_each(|rank| drop(scope.spawn(move || actix::System::new().block_on(run(rank)))))
    });
}
