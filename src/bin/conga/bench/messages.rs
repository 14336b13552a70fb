//! The message benchmarks, from rank 0 to an actor on rank 1.

use conga::blocking;
use conga::prelude::*;

use super::caller::Caller;
use crate::case::Fallible;
use crate::case::method::Timing;

/// Messages that a stream sends before it waits for them to be handled.
pub const WINDOW: usize = 64;

#[conga::message(reply = Attachment)]
pub struct Ping {
    pub payload: Attachment,
}

/// Its payload is copied to the next slot in the window.
#[conga::message]
struct StorePayload {
    payload: Vec<u8>,
}

/// Whether every slot in the window holds this payload.
#[conga::message(reply = bool)]
struct WindowHolds(Vec<u8>);

pub struct Echo {
    window: Vec<u8>,
    stored: usize,
}

impl Actor for Echo {
    type Context = Context<Self>;
}

impl Handler<Incoming<Ping>> for Echo {
    type Result = Attachment;

    fn handle(&mut self, ping: Incoming<Ping>, _: &mut Context<Self>) -> Attachment {
        ping.decode_field(&ping.payload).unwrap_or_default()
    }
}

impl Handler<Incoming<StorePayload>> for Echo {
    type Result = ();

    fn handle(&mut self, store: Incoming<StorePayload>, _: &mut Context<Self>) {
        let len = store.payload.len();
        self.window[self.stored % WINDOW * len..][..len].copy_from_slice(&store.payload);
        self.stored += 1;
    }
}

impl Handler<Incoming<WindowHolds>> for Echo {
    type Result = bool;

    fn handle(&mut self, holds: Incoming<WindowHolds>, _: &mut Context<Self>) -> bool {
        self.window.chunks(holds.0.len()).take(WINDOW).all(|stored| stored == holds.0.as_slice())
    }
}

conga::remote!(Echo: Ping, StorePayload, WindowHolds);

/// Starts the echo actor on rank 1. Only rank 0 gets a handle to it.
pub async fn connect(rank: &Rank, largest: usize) -> Fallible<Option<Remote<Echo>>> {
    if rank.id() == 1 {
        rank.spawn("echo", Echo { window: vec![0; WINDOW * largest], stored: 0 })?;
    }
    Ok(if rank.id() == 0 { Some(rank.lookup(1, "echo").await?) } else { None })
}

pub fn payload(bytes: usize) -> Vec<u8> {
    (0..bytes).map(|index| (1 + (index + bytes) % 251) as u8).collect()
}

/// Half a round trip. Each side sends what it last received.
pub async fn pingpong(world: &Group, echo: Option<&Remote<Echo>>, caller: Caller, bytes: usize) -> Fallible<f64> {
    let mut ping = Ping { payload: payload(bytes).into() };
    let blocking = echo.and_then(|echo| caller.blocking::<_, blocking::Remote<Echo>>(echo));
    let mut timing = Timing::new(world);
    while timing.again().await? {
        if let Some(echo) = &blocking {
            ping.payload = echo.ask(&ping)?;
        } else if let Some(echo) = echo {
            ping.payload = echo.ask(&ping).await?;
        }
    }
    let time = timing.microseconds() / 2.0;
    if *ping.payload == payload(bytes) { Ok(time) } else { Err("a ping came back changed".into()) }
}

pub async fn stream(world: &Group, echo: Option<&Remote<Echo>>, caller: Caller, bytes: usize) -> Fallible<f64> {
    let store = StorePayload { payload: payload(bytes) };
    let blocking = echo.and_then(|echo| caller.blocking::<_, blocking::Remote<Echo>>(echo));
    let mut timing = Timing::new(world);
    while timing.again().await? {
        if let Some(echo) = &blocking {
            (0..WINDOW).try_for_each(|_| echo.tell(&store))?;
            echo.flush()?;
            continue;
        }
        let Some(echo) = echo else { continue };
        for _ in 0..WINDOW {
            echo.tell(&store).await?;
        }
        echo.flush().await?;
    }
    let time = timing.microseconds() / WINDOW as f64;
    match echo {
        Some(echo) if !echo.ask(&WindowHolds(store.payload)).await? => Err("a stream arrived changed".into()),
        _ => Ok(time),
    }
}
