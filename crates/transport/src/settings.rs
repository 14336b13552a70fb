//! What a rank needs to know to start.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use conga_core::algorithms::Builtin;
use conga_core::limits::{CREDIT_POOL, Limits};
use conga_core::selection::{Lane, Override};
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

/// The job's secret.
#[derive(Clone)]
pub struct Key(hmac::Key);

impl Key {
    pub fn new(secret: &str) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()))
    }

    pub fn random_secret() -> String {
        format!("{:032x}{:032x}", random(), random())
    }

    /// Jobs may share a key, and a port may pass from one to another. Each one's links use a key of its own.
    pub fn of_job(&self, nonce: u128) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, &self.derive("job", &[&nonce.to_le_bytes()])))
    }

    /// 32 bytes that only a holder of the key can compute.
    pub fn derive(&self, purpose: &str, parts: &[&[u8]]) -> [u8; 32] {
        let tag = hmac::sign(&self.0, &[purpose.as_bytes(), &parts.concat()].concat());
        tag.as_ref().try_into().expect("SHA-256 gives 32 bytes")
    }

    /// Compares with what `derive` gives, in constant time.
    pub fn verify(&self, purpose: &str, parts: &[&[u8]], given: &[u8]) -> bool {
        hmac::verify(&self.0, &[purpose.as_bytes(), &parts.concat()].concat(), given).is_ok()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

pub fn random() -> u128 {
    #[cfg(feature = "simulation")]
    if let Some(hooks) = crate::simulation::HOOKS.get() {
        return (hooks.random)();
    }
    let mut bytes = [0; 16];
    SystemRandom::new().fill(&mut bytes).expect("the system has a random generator");
    u128::from_le_bytes(bytes)
}

/// Where a rank leaves notes for its witness.
#[derive(Clone, Debug)]
pub struct WitnessAddress {
    pub name: u128,
    /// The witness has a key of its own, since it cannot know which key the job uses.
    pub key: Key,
}

/// The limits of Conga's own memory domains.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budgets {
    pub queues: usize,
    pub scratch: Option<usize>,
    pub staging: Option<usize>,
    pub windows: Option<usize>,
    pub user: Option<usize>,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub rank: usize,
    pub size: usize,
    /// Where rank 0 listens, as one `host:port` or several. Empty in a world of one that nothing can join.
    pub root: String,
    /// If any are given, rank 0 takes the first that is free, on one of the hosts in `root`, and the others search.
    pub root_ports: Vec<u16>,
    /// What the launcher calls the job. Ranks that differ in it never join each other.
    pub job: String,
    /// The job is running already, and `root` is any of its ranks.
    pub is_newcomer: bool,
    /// This process only uses the job's actors. `is_newcomer` is then set too.
    pub is_client: bool,
    /// Whether newcomers are let in as they come.
    pub admits: bool,
    /// The job is known to span hosts, even if the root's address is on loopback here.
    pub is_spread: bool,
    /// If it is set, this rank listens only at this address.
    pub address: Option<IpAddr>,
    pub ports: Option<RangeInclusive<u16>>,
    /// Where rank 0 writes the job's timeline.
    pub trace: Option<PathBuf>,
    /// Whether a short wait spins. That takes real time, which a simulation cannot replay.
    pub polls: bool,
    pub key: Key,
    pub lanes: Vec<Lane>,
    /// The providers or devices that the fabric lane may use. With none, any card.
    pub fabric: Vec<String>,
    pub limits: Limits,
    pub start_timeout: Duration,
    /// How long a rank may be silent before it counts as dead.
    pub silence: Option<Duration>,
    /// How long actors may go on messaging each other after the last main has returned.
    pub linger: Duration,
    /// Whether rank 0 measures the protocols' costs at start-up.
    pub measure: bool,
    pub costs: Vec<Override>,
    /// Algorithms that replace the cost model's choice, for the calls whose order of reduction they keep.
    pub algorithms: Vec<&'static Builtin>,
    pub budgets: Budgets,
    /// The GPU to use in place of the one for the local rank.
    pub gpu: Option<usize>,
    /// A process that can prove that this rank has ended, as its neighbours also can.
    pub witness: Option<WitnessAddress>,
}

impl Settings {
    /// How long a rank waits for others at start-up before it says so.
    pub const START_NOTICE: Duration = Duration::from_secs(8);

    pub fn is_root(&self) -> bool {
        self.rank == 0 && !self.is_newcomer
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            rank: 0,
            size: 1,
            root: String::new(),
            root_ports: Vec::new(),
            job: String::new(),
            is_newcomer: false,
            is_client: false,
            admits: false,
            is_spread: false,
            address: None,
            ports: None,
            trace: None,
            polls: true,
            key: Key::new(&Key::random_secret()),
            lanes: vec![Lane::Shm, Lane::Quic, Lane::Tls],
            fabric: Vec::new(),
            limits: Limits::default(),
            start_timeout: Duration::from_secs(60),
            silence: Some(Duration::from_secs(5)),
            linger: Duration::from_secs(60),
            measure: true,
            costs: Vec::new(),
            algorithms: Vec::new(),
            budgets: Budgets { queues: CREDIT_POOL, scratch: None, staging: None, windows: None, user: None },
            gpu: None,
            witness: None,
        }
    }
}
