//! An actor on another node of ractor_cluster, over plain TCP.

use std::net::Ipv4Addr;

use conga::bytes::Bytes;
use ractor::{Actor, ActorRef, RpcReplyPort};
use ractor_cluster::{NodeServer, RactorClusterMessage};

use crate::{Echo, Result, measure, patiently};

#[derive(RactorClusterMessage)]
enum Request {
    #[rpc]
    Ping(Vec<u8>, RpcReplyPort<Vec<u8>>),
}

struct Server;

impl Actor for Server {
    type Msg = Request;
    type State = ();
    type Arguments = ();

    async fn pre_start(&self, myself: ActorRef<Request>, (): ()) -> Result<()> {
        ractor::pg::join("echo".into(), vec![myself.get_cell()]);
        Ok(())
    }

    async fn handle(&self, _: ActorRef<Request>, Request::Ping(payload, reply): Request, (): &mut ()) -> Result<()> {
        Ok(reply.send(payload)?)
    }
}

impl Echo for ActorRef<Request> {
    async fn ask(&mut self, payload: &Bytes) -> Result<impl AsRef<[u8]>> {
        ractor::call!(self, Request::Ping, payload.to_vec()).map_err(|error| error.to_string().into())
    }
}

pub async fn play(serves: bool, port: u16) -> Result<()> {
    let (own_port, name) = if serves { (port, "server") } else { (0, "caller") };
    let node = NodeServer::new(own_port, std::env::var("SECRET")?, name.into(), "localhost".into(), None, None);
    let (node, running) = Actor::spawn(None, node.with_listen_addr(Ipv4Addr::LOCALHOST.into()), ()).await?;
    if serves {
        Actor::spawn(None, Server, ()).await?;
        return Ok(running.await?);
    }
    patiently(async || Ok(ractor_cluster::client_connect(&node, ("127.0.0.1", port)).await?)).await?;
    let found = patiently(async || Ok(ractor::pg::get_members(&"echo".into()).pop().ok_or("there is no echo")?));
    measure(ActorRef::<Request>::from(found.await?)).await
}
