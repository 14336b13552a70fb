//! Times an echo between two processes on loopback, each a default tokio app. It prints a Markdown table.
//!
//! `cargo run --release --manifest-path benches/services/Cargo.toml [ROUNDS]`

mod with_conga;
mod with_ractor;
mod with_tonic;

use std::net::{TcpListener, UdpSocket};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use futures::future::try_join_all;

type Result<T, E = Box<dyn std::error::Error + Send + Sync>> = std::result::Result<T, E>;

const SYSTEMS: [&str; 5] = ["conga-shm", "conga-tls", "ractor", "tonic", "tonic-tls"];
/// A payload's bytes, and how many asks are outstanding when the rate is measured.
const LOADS: [(usize, usize); 2] = [(8, 64), (1 << 20, 4)];
const TIME: Duration = Duration::from_secs(1);

/// A caller's handle to the echo.
trait Echo: Clone + Send + 'static {
    fn ask(&mut self, payload: &conga::bytes::Bytes) -> impl Future<Output = Result<impl AsRef<[u8]>>> + Send;
}

/// Gives each ask's time, from so many tasks that each ask back to back.
async fn run(echo: &impl Echo, bytes: usize, tasks: usize, time: Duration) -> Result<Vec<Duration>> {
    let payload = conga::bytes::Bytes::from_iter((0..bytes).map(|place| (place + place / 251) as u8));
    let end = Instant::now() + time;
    let tasks = (0..tasks).map(|_| {
        let (mut echo, payload) = (echo.clone(), payload.clone());
        tokio::spawn(async move {
            assert!(echo.ask(&payload).await?.as_ref() == payload, "the echo is wrong");
            let (mut times, mut last) = (Vec::new(), Instant::now());
            while last < end {
                assert_eq!(echo.ask(&payload).await?.as_ref().len(), payload.len());
                let now = Instant::now();
                times.push(now - std::mem::replace(&mut last, now));
            }
            Result::Ok(times)
        })
    });
    Ok(try_join_all(tasks).await?.into_iter().collect::<Result<Vec<_>>>()?.concat())
}

/// Prints the median and 99th percentile in µs of one ask at a time, and asks per second, for each load.
async fn measure(echo: impl Echo) -> Result<()> {
    for (bytes, tasks) in LOADS {
        run(&echo, bytes, tasks, TIME / 4).await?;
        let mut times = run(&echo, bytes, 1, TIME).await?;
        times.sort();
        let [median, high] = [50, 99].map(|percent| times[times.len() * percent / 100].as_secs_f64() * 1e6);
        let began = Instant::now();
        let rate = run(&echo, bytes, tasks, TIME).await?.len() as f64 / began.elapsed().as_secs_f64();
        println!("{median} {high} {rate}");
    }
    Ok(())
}

/// The server may not be listening yet.
async fn patiently<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    for _ in 0..500 {
        match attempt().await {
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
            done => return done,
        }
    }
    attempt().await
}

#[tokio::main]
async fn play(system: &str, serves: bool, port: u16) -> Result<()> {
    match system {
        "conga-shm" | "conga-tls" => with_conga::play(system == "conga-tls", serves, port).await,
        "ractor" => with_ractor::play(serves, port).await,
        _ => with_tonic::play(system == "tonic-tls", serves, port).await,
    }
}

fn round(system: &str) -> Result<Vec<f64>> {
    let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
    // Keeps the port for Conga's root, on 127.0.0.2.
    let _held = UdpSocket::bind(("127.0.0.1", port))?;
    let identity = rcgen::generate_simple_self_signed(["localhost".into()])?;
    let start = |role| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([system, role, &port.to_string()]).stdout(Stdio::piped());
        command.env("CERTIFICATE", identity.cert.pem()).env("SECRET", identity.signing_key.serialize_pem()).spawn()
    };
    let mut server = start("serve")?;
    let output = start("ask").and_then(|caller| caller.wait_with_output());
    server.kill().and(server.wait())?;
    let figures = String::from_utf8(output?.stdout)?;
    let figures: Vec<f64> = figures.split_whitespace().map(str::parse).collect::<std::result::Result<_, _>>()?;
    if figures.len() == 3 * LOADS.len() { Ok(figures) } else { Err(format!("{system} failed").into()) }
}

fn main() -> Result<()> {
    let rounds = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [system, role, port] => return play(system, role == "serve", port.parse()?),
        [rounds] => rounds.parse::<std::num::NonZeroUsize>()?.get(),
        _ => 5,
    };
    let all = (0..rounds).map(|_| SYSTEMS.map(round).into_iter().collect()).collect::<Result<Vec<Vec<_>>>>()?;
    println!("| | 8 B: median, µs | p99, µs | Asks/s | 1 MiB: median, µs | p99, µs | Asks/s |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    for (place, system) in SYSTEMS.iter().enumerate() {
        let medians = (0..3 * LOADS.len()).map(|column| {
            let mut figures: Vec<_> = all.iter().map(|round| round[place][column]).collect();
            figures.sort_by(f64::total_cmp);
            format!("{:.*}", usize::from(figures[rounds / 2] < 100.0), figures[rounds / 2])
        });
        println!("| {system} | {} |", medians.collect::<Vec<_>>().join(" | "));
    }
    Ok(())
}
