//! A web service that streams a model's tokens from a pool of workers, and goes on when one of them dies.
//!
//! ```sh
//! CONGA_ADMIT=on conga run -n 4 --keep-going serve    # rank 0 is the front end
//! curl -N 'localhost:8080/generate?prompt=hello&tokens=50'
//! ```
//!
//! Further workers join with `CONGA_JOIN`, and one that gets SIGTERM finishes its requests and leaves.
//! `serve --check` starts a job of its own, kills a worker amid requests, and verifies every answer.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::pin::pin;
use std::process::{Child, Command};
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::StatusCode;
use clap::Parser;
use conga::prelude::*;
use conga::{Config, Error};
use futures::future::{try_join, try_join_all};
use futures::{Stream, StreamExt, TryStreamExt, stream};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::signal::unix::{SignalKind, signal};

#[derive(Parser)]
struct Arguments {
    /// Where the front end listens.
    #[arg(long, default_value = "127.0.0.1:8080")]
    listen: SocketAddr,
    /// Tests the service on loopback.
    #[arg(long)]
    check: bool,
}

#[conga::message(serde, reply = Streamed<String>)]
#[derive(Clone, serde::Serialize, serde::Deserialize)]
struct Generate {
    prompt: String,
    tokens: u32,
    /// How many tokens the caller has already.
    #[serde(default)]
    skip: u32,
}

/// Stands for a model.
fn token(prompt: &str, place: u32) -> String {
    let seed = prompt.bytes().fold(u64::from(place), |seed, byte| seed.wrapping_mul(31).wrapping_add(byte.into()));
    format!("{:x}\n", seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40)
}

struct Model;

#[conga::actor(own_thread)]
impl Model {
    fn generate(&mut self, request: Generate) -> impl Stream<Item = String> {
        stream::iter(request.skip..request.tokens).then(move |place| {
            let token = token(&request.prompt, place);
            async {
                tokio::time::sleep(Duration::from_millis(5)).await;
                token
            }
        })
    }
}

/// A worker serves until the job ends, or drains and leaves on SIGTERM.
async fn work(rank: Rank) -> io::Result<()> {
    let mut terminated = signal(SignalKind::terminate())?;
    rank.spawn("model", Model)?;
    let mut ended = pin!(rank.shutdown());
    tokio::select! {
        ended = &mut ended => return Ok(ended?),
        _ = terminated.recv() => rank.drain().await?,
    }
    Ok(ended.await?)
}

/// If the browser goes, axum drops the body, and that cancels the worker's stream.
async fn generate(
    State(models): State<Pool<Model>>,
    Query(request): Query<Generate>,
) -> Result<Body, (StatusCode, String)> {
    let first = models.ask_stream(&request).await;
    let first = first.map_err(|error| (StatusCode::SERVICE_UNAVAILABLE, format!("{error}\n")))?;
    let tokens = stream::try_unfold((first, request, models), async |(mut tokens, mut request, models)| {
        loop {
            match tokens.try_next().await {
                // Another worker goes on from where this one died.
                Err(Error::RankLost { .. }) => tokens = models.ask_stream(&request).await?,
                next => {
                    request.skip += 1;
                    return next.map(|token| token.map(|token| (token, (tokens, request, models))));
                }
            }
        }
    });
    Ok(Body::from_stream(tokens))
}

fn routes(rank: &Rank) -> Router {
    Router::new().route("/generate", axum::routing::get(generate)).with_state(rank.pool("model").idempotent())
}

#[tokio::main]
async fn main() -> io::Result<()> {
    let arguments = Arguments::parse();
    if arguments.check {
        return check().await;
    }
    let rank = Rank::start().await?;
    if rank.id() > 0 {
        return work(rank).await;
    } else if rank.size() == 1 {
        rank.spawn("model", Model)?;
    }
    let (listener, mut terminated) = (TcpListener::bind(arguments.listen).await?, signal(SignalKind::terminate())?);
    println!("listening on {}", listener.local_addr()?);
    axum::serve(listener, routes(&rank)).with_graceful_shutdown(async move { _ = terminated.recv().await }).await?;
    Ok(rank.shutdown().await?)
}

/// A worker's process, which does not outlive the check.
struct Worker {
    process: Child,
}

impl Worker {
    fn start(front: &Rank, key: &str) -> io::Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        command.env_remove("CONGA_LAUNCH").env_remove("CONGA_KEY_FILE").env("CONGA_KEY", key);
        command
            .env("CONGA_JOIN", front.address().expect("it has a root and a key"))
            .spawn()
            .map(|process| Self { process })
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

async fn check() -> io::Result<()> {
    const REQUESTS: usize = 30;
    const TOKENS: u32 = 100;
    let mut random = [0; 16];
    std::fs::File::open("/dev/urandom")?.read_exact(&mut random)?;
    let key = format!("{:032x}", u128::from_le_bytes(random));
    // A local job picks its own port, which the workers learn from `Rank::address`.
    let rank = Config::from_env()?.key(&key).admit(true).start_local(1).await?.remove(0);
    let mut workers = (0..3).map(|_| Worker::start(&rank, &key)).collect::<io::Result<Vec<_>>>()?;
    let (routes, models) = (routes(&rank), rank.pool::<Model>("model").with_deadline(Duration::from_secs(60)));
    models.members(3).await?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, routes).into_future());

    let (begun, mut have_begun) = tokio::sync::mpsc::unbounded_channel();
    let request = async |number: usize| {
        let (prompt, mut socket) = (format!("prompt{number}"), TcpStream::connect(address).await?);
        socket.write_all(format!("GET /generate?prompt={prompt}&tokens={TOKENS} HTTP/1.0\r\n\r\n").as_bytes()).await?;
        let (mut lines, mut answer) = (BufReader::new(socket).lines(), String::new());
        while lines.next_line().await?.is_some_and(|header| !header.is_empty()) {}
        let _ = begun.send(());
        while let Some(token) = lines.next_line().await? {
            answer += &(token + "\n");
        }
        match answer == (0..TOKENS).map(|place| token(&prompt, place)).collect::<String>() {
            true => Ok(()),
            false => Err(io::Error::other(format!("request {number} was answered {answer:?}"))),
        }
    };
    let faults = async {
        for _ in 0..REQUESTS {
            have_begun.recv().await;
        }
        workers[0].process.kill()?;
        let terminated = rustix::process::Pid::from_child(&workers[1].process);
        Ok(rustix::process::kill_process(terminated, rustix::process::Signal::TERM)?)
    };
    try_join(try_join_all((0..REQUESTS).map(&request)), faults).await?;
    workers.push(Worker::start(&rank, &key)?);
    try_join_all((REQUESTS..2 * REQUESTS).map(&request)).await?;
    // The newcomer must be in before the job ends.
    while !models.members(0).await?.iter().any(|model| model.rank() == 4) && workers[3].process.try_wait()?.is_none() {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    rank.shutdown().await?;
    for worker in &mut workers[1..] {
        if !worker.process.wait()?.success() {
            return Err(io::Error::other("a worker failed that was not killed"));
        }
    }
    println!("checked {} answers, while one worker was killed, one drained and one joined", 2 * REQUESTS);
    Ok(())
}
