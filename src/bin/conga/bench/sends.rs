//! The benchmarks of tagged sends, between ranks 0 and 1.

use conga::blocking;
use conga::prelude::*;

use super::caller::Caller;
use super::messages::{WINDOW, payload};
use crate::case::Fallible;
use crate::case::method::Timing;

/// Half a round trip. Each side sends what it last received.
pub async fn pingpong(world: &Group, caller: Caller, bytes: usize) -> Fallible<f64> {
    let (me, blocking) = (world.rank(), caller.blocking::<_, blocking::Group>(world));
    let mut buffer = if me == 0 { payload(bytes) } else { vec![0; bytes] };
    let mut timing = Timing::new(world);
    while timing.again().await? {
        for sender in (0..2).filter(|_| me < 2) {
            match (&blocking, sender == me) {
                (None, true) => buffer = world.send(buffer, 1 - me, 0).await?,
                (None, false) => buffer = world.recv(buffer, sender, 0).await?.0,
                (Some(world), true) => world.send(&buffer, 1 - me, 0)?,
                (Some(world), false) => _ = world.recv(&mut buffer, sender, 0)?,
            }
        }
    }
    let time = timing.microseconds() / 2.0;
    if me >= 2 || buffer == payload(bytes) { Ok(time) } else { Err("a send came back changed".into()) }
}

/// A window of sends is begun, and then waited for. Blocking calls go one at a time.
pub async fn stream(world: &Group, caller: Caller, bytes: usize) -> Fallible<f64> {
    let (me, blocking) = (world.rank(), caller.blocking::<_, blocking::Group>(world));
    let mut buffers = vec![if me == 0 { payload(bytes) } else { vec![0; bytes] }; WINDOW];
    let mut timing = Timing::new(world);
    while timing.again().await? {
        match (&blocking, me) {
            (None, 0) => {
                for send in buffers.drain(..).map(|buffer| world.send(buffer, 1, 0)).collect::<Vec<_>>() {
                    buffers.push(send.await?);
                }
                world.recv([0u8; 0], 1, 1).await?;
            }
            (None, 1) => {
                for receive in buffers.drain(..).map(|buffer| world.recv(buffer, 0, 0)).collect::<Vec<_>>() {
                    buffers.push(receive.await?.0);
                }
                world.send([0u8; 0], 0, 1).await?;
            }
            (Some(world), 0) => {
                buffers.iter().try_for_each(|buffer| world.send(buffer, 1, 0))?;
                world.recv::<u8>(&mut [], 1, 1)?;
            }
            (Some(world), 1) => {
                buffers.iter_mut().try_for_each(|buffer| world.recv(buffer, 0, 0).map(drop))?;
                world.send::<u8>(&[], 0, 1)?;
            }
            _ => {}
        }
    }
    let (time, expected) = (timing.microseconds() / WINDOW as f64, payload(bytes));
    if me >= 2 || buffers.iter().all(|buffer| *buffer == expected) {
        Ok(time)
    } else {
        Err("a stream arrived changed".into())
    }
}
