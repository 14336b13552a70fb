//! Finds the devices that libfabric offers, and chooses a rank's.

use std::net::{IpAddr, Ipv4Addr};
use std::ptr::{null, null_mut};

use conga_core::selection::Lane;
use conga_core::{Error, Result};

use super::abi::*;
use super::library::{keeping_signal_actions, library, text};
use super::packet::PACKET_HEADER_BYTES;
use crate::Settings;

/// The interface is that of this version, or the library's if it is older. EFA uses its card's RDMA only from here on.
const VERSION: u32 = version(1, 18);
/// These need no card, so they are used only by name.
const SOFTWARE: [&str; 6] = ["tcp", "net", "sockets", "udp", "shm", "sm2"];

/// One way to use a device.
#[derive(Clone, Debug)]
pub struct Card {
    /// Such as `verbs;ofi_rxm`.
    pub provider: String,
    /// Such as `mlx5_0`.
    pub device: String,
    address: Option<IpAddr>,
    /// Its place in libfabric's list.
    place: usize,
}

impl Card {
    fn core_provider(&self) -> &str {
        self.provider.split(';').next().unwrap_or_default()
    }

    fn is_software(&self) -> bool {
        SOFTWARE.contains(&self.core_provider())
    }

    fn is_called(&self, name: &str) -> bool {
        name.eq_ignore_ascii_case(self.core_provider()) || name.eq_ignore_ascii_case(&self.device)
    }
}

/// libfabric's list.
struct Infos(*mut Info);

// SAFETY: it is only read.
unsafe impl Send for Infos {}
// SAFETY: as above.
unsafe impl Sync for Infos {}

impl Infos {
    /// All that have what the lane needs, the best first.
    fn find(library: &Symbols) -> Self {
        let mut found = null_mut();
        // SAFETY: the hints come zeroed, with all their parts.
        unsafe {
            let hints = Self((library.dupinfo)(null()));
            if let Some(hints) = hints.0.as_mut() {
                (hints.caps, hints.mode) = (FI_MSG | FI_RMA, FI_CONTEXT | FI_CONTEXT2);
                (*hints.ep_attr).r#type = FI_EP_RDM;
                (*hints.tx_attr).inject_size = PACKET_HEADER_BYTES;
                let domain = &mut *hints.domain_attr;
                (domain.threading, domain.resource_mgmt) = (FI_THREAD_DOMAIN, FI_RM_ENABLED);
                domain.mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
                let version = (library.version)().min(VERSION);
                keeping_signal_actions(|| (library.getinfo)(version, null(), null(), 0, hints, &mut found));
            }
        }
        Self(found)
    }

    fn iter(&self) -> impl Iterator<Item = &Info> {
        // SAFETY: the list lives as long as `self`.
        unsafe { std::iter::successors(self.0.as_ref(), |info| info.next.as_ref()) }
    }

    fn cards(&self) -> Vec<Card> {
        // SAFETY: an entry has all its parts, and in these formats its address is a socket's.
        let card = |(place, info): (usize, &Info)| unsafe {
            let address = (FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&info.addr_format) && !info.src_addr.is_null();
            let address =
                address.then(|| rustix::net::SocketAddrAny::read(info.src_addr.cast(), info.src_addrlen as u32));
            let address = address.and_then(|address| Some(std::net::SocketAddr::try_from(address).ok()?.ip()));
            Card {
                provider: text((*info.fabric_attr).prov_name),
                device: text((*info.domain_attr).name),
                address,
                place,
            }
        };
        self.iter().enumerate().map(card).collect()
    }
}

impl Drop for Infos {
    fn drop(&mut self) {
        if let Ok(library) = library() {
            // SAFETY: the library made the list, which may be empty.
            unsafe { (library.freeinfo)(self.0) };
        }
    }
}

/// The devices that a rank may use, all of one provider.
pub struct Cards {
    infos: Infos,
    allowed: Vec<Card>,
}

impl Cards {
    /// `None` unless the lane is allowed.
    pub fn of(settings: &Settings) -> Result<Option<Self>> {
        settings.lanes.contains(&Lane::Fabric).then(|| Self::find(&settings.fabric)).transpose()
    }

    /// `names` are providers or devices. With none, any card will do.
    pub fn find(names: &[String]) -> Result<Self> {
        let library = library().map_err(|cause| {
            let problem = format!(
                "names fabric, but libfabric did not load ({cause}); install it, or add it to the library path"
            );
            Error::setting("CONGA_LANES", problem)
        })?;
        let infos = Infos::find(library);
        let all = infos.cards();
        // If `FI_PROVIDER` names providers, libfabric has left out all others, so a software provider was asked for.
        let is_named = std::env::var("FI_PROVIDER").is_ok_and(|names| !names.is_empty() && !names.starts_with('^'));
        let allowed = allow(&all, names, is_named);
        if !allowed.is_empty() {
            return Ok(Self { infos, allowed });
        }
        let offered = describe(&all).unwrap_or("nothing".into());
        Err(match names {
            [] => Error::setting(
                "CONGA_LANES",
                format!(
                    "names fabric, but libfabric finds no RDMA device. CONGA_FABRIC can name what it offers: {offered}"
                ),
            ),
            _ => Error::setting("CONGA_FABRIC", format!("libfabric has no {:?}. It offers {offered}", names.join(","))),
        })
    }

    /// Such as `mlx5_0, mlx5_1 (verbs;ofi_rxm)`.
    pub fn describe(&self) -> String {
        describe(&self.allowed).unwrap_or_default()
    }

    /// For a rank that reaches its peer from the address `source`.
    pub(super) fn choose(&self, local_rank: usize, source: IpAddr) -> Option<(&Card, &Info)> {
        let card = choose(&self.allowed, local_rank, source.to_canonical())?;
        Some((card, self.infos.iter().nth(card.place)?))
    }
}

fn allow(all: &[Card], names: &[String], allows_software: bool) -> Vec<Card> {
    let mut allowed: Vec<_> = match names {
        [] => all.iter().filter(|card| allows_software || !card.is_software()).cloned().collect(),
        _ => names.iter().flat_map(|name| all.iter().filter(|card| card.is_called(name))).cloned().collect(),
    };
    let best = allowed.first().map(|card| card.provider.clone());
    allowed.retain(|card| Some(&card.provider) == best.as_ref());
    allowed
}

fn devices<'a>(cards: impl IntoIterator<Item = &'a Card>) -> Vec<&'a str> {
    let mut names = Vec::new();
    for card in cards {
        if !names.contains(&&*card.device) {
            names.push(&card.device);
        }
    }
    names
}

fn describe(cards: &[Card]) -> Option<String> {
    let by_provider = cards.chunk_by(|one, other| one.provider == other.provider);
    let mut each: Vec<_> = by_provider.map(|of| format!("{} ({})", devices(of).join(", "), of[0].provider)).collect();
    each.dedup();
    (!each.is_empty()).then(|| each.join("; "))
}

/// A host's ranks take the cards in turn. A software provider uses the interface that is known to reach the peer.
fn choose(cards: &[Card], local_rank: usize, source: IpAddr) -> Option<&Card> {
    if cards.first()?.is_software() {
        // Loopback answers to many addresses, and lists one.
        let source = if source.is_loopback() && source.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { source };
        return cards.iter().find(|card| card.address == Some(source));
    }
    let devices = devices(cards);
    let addresses = cards.iter().filter(|card| card.device == devices[local_rank % devices.len()]);
    addresses.min_by_key(|card| (card.address != Some(source), card.address.is_some_and(|address| address.is_ipv6())))
}

#[test]
fn ranks_spread_over_the_cards_unless_some_are_named() {
    let all = [
        ("verbs;ofi_rxm", "mlx5_0", "fe80::1"),
        ("verbs;ofi_rxm", "mlx5_0", "198.51.100.1"),
        ("verbs;ofi_rxm", "mlx5_1", "198.51.100.2"),
        ("verbs;ofi_rxd", "mlx5_0-dgram", "198.51.100.1"),
        ("tcp", "eth0", "192.0.2.1"),
        ("tcp", "lo", "127.0.0.1"),
    ];
    let card = |(place, (provider, device, address)): (usize, (&str, &str, &str))| Card {
        provider: provider.into(),
        device: device.into(),
        address: address.parse().ok(),
        place,
    };
    let all: Vec<_> = all.into_iter().enumerate().map(card).collect();
    let chosen = |cards: &[Card], names: &[&str]| {
        let allowed = allow(cards, &names.iter().map(|name| name.to_string()).collect::<Vec<_>>(), false);
        [0, 1, 2].map(|rank| choose(&allowed, rank, [127, 0, 0, 2].into()).map(|card| card.place))
    };
    assert_eq!(chosen(&all, &[]), [1, 2, 1].map(Some));
    assert_eq!(chosen(&all, &["MLX5_1", "mlx5_0"]), [2, 1, 2].map(Some));
    assert_eq!(chosen(&all, &["efa", "mlx5_1"]), [Some(2); 3]);
    assert_eq!(chosen(&all, &["tcp"]), [Some(5); 3]);
    assert_eq!(chosen(&all, &["eth0"]), [None; 3]);
    assert_eq!(chosen(&all[4..], &[]), [None; 3]);
}
