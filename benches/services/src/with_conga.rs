//! An actor on rank 1, asked through a pool.

use conga::bytes::Bytes;
use conga::prelude::*;
use conga::{Config, Lane};

use crate::{Echo, Result, measure};

#[conga::message(reply = Attachment)]
struct Ping(Attachment);

struct Server;

#[conga::actor]
impl Server {
    fn ping(&mut self, Ping(payload): Ping) -> Attachment {
        payload
    }
}

impl Echo for Pool<Server> {
    async fn ask(&mut self, payload: &Bytes) -> Result<impl AsRef<[u8]>> {
        Ok(Pool::ask(self, &Ping(payload.clone().into())).await?)
    }
}

pub async fn play(as_between_hosts: bool, serves: bool, port: u16) -> Result<()> {
    let config = Config::new().rank(serves.into(), 2).root(&format!("127.0.0.2:{port}")).key(&std::env::var("SECRET")?);
    let rank = if as_between_hosts { config.lanes([Lane::Quic, Lane::Tls]) } else { config }.start().await?;
    if serves {
        rank.spawn("echo", Server)?;
    } else {
        measure(rank.pool::<Server>("echo")).await?;
    }
    Ok(rank.shutdown().await?)
}
