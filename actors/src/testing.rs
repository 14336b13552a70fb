//! Jobs of bare runtimes, for tests that reach below the public API.

use std::net::UdpSocket;
use std::sync::Arc;

use crate::{Lane, Node, Runtime, Settings};

/// Rank 0's settings for a job on loopback. The socket keeps the root's port for it.
pub fn settings(size: usize, lane: Lane) -> (Settings, UdpSocket) {
    let port = UdpSocket::bind("127.0.0.1:0").unwrap();
    let root = format!("127.0.0.2:{}", port.local_addr().unwrap().port());
    (Settings { size, root, lanes: vec![lane], ..Settings::default() }, port)
}

pub fn job<T: Send>(size: usize, lane: Lane, body: impl AsyncFn(Arc<Node>) -> T + Sync) -> Vec<T> {
    let (settings, _port) = settings(size, lane);
    let run = async |rank| {
        let runtime = Runtime::start(Settings { rank, ..settings.clone() }).await.unwrap();
        let result = body(runtime.node().clone()).await;
        runtime.finish().await.unwrap();
        result
    };
    std::thread::scope(|scope| {
        let run = &run;
        let threads: Vec<_> =
            (0..size).map(|rank| scope.spawn(move || actix::System::new().block_on(run(rank)))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}
