//! The settings that say where a rank is reached.

use std::net::IpAddr;
use std::num::NonZeroU16;
use std::ops::RangeInclusive;

use ipnet::IpNet;

/// One `host:port`, or several with commas between.
pub(super) fn is_address(text: &str) -> bool {
    let is_one = |one: &str| {
        one.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<NonZeroU16>().is_ok())
    };
    text.split(',').map(str::trim).all(is_one)
}

pub(super) fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let bounds: Vec<_> =
        text.split(|c: char| !c.is_alphanumeric()).filter(|part| !part.is_empty()).map(str::parse).collect();
    match bounds[..] {
        [Ok(first), Ok(last)] => Ok(first..=last),
        _ => Err("expected a range of ports such as 40000-40999"),
    }
}

/// The address of the first of the interfaces, subnets or addresses in `choices` that this host has.
pub(super) fn address(choices: &str, interfaces: &[(String, IpAddr)]) -> Result<IpAddr, String> {
    let find = |choice: &str| {
        let subnet = choice.parse::<IpNet>().or_else(|_| choice.parse::<IpAddr>().map(IpNet::from));
        let fits = |(name, ip): &&(String, IpAddr)| {
            name.eq_ignore_ascii_case(choice) || subnet.as_ref().is_ok_and(|net| net.contains(ip))
        };
        interfaces.iter().find(fits).map(|(_, ip)| *ip)
    };
    choices.split([',', ';', ' ']).find_map(find).ok_or_else(|| {
        let known: Vec<_> = interfaces.iter().map(|(name, ip)| format!("{name} ({ip})")).collect();
        format!("{choices:?} is none of this host's interfaces beyond loopback: [{}]", known.join(", "))
    })
}

#[test]
fn an_interface_is_chosen_by_name_subnet_or_address() {
    let interfaces = [("eth0", "192.0.2.7"), ("ib0", "198.51.100.7"), ("ib0", "2001:db8::7")]
        .map(|(name, ip)| (name.into(), ip.parse().unwrap()));
    for (choice, place) in [("IB0", 1), ("eth9, 198.51.100.0/24", 1), ("2001:db8::/32", 2), ("192.0.2.7", 0)] {
        assert_eq!(address(choice, &interfaces), Ok(interfaces[place].1));
    }
    assert!(address("eth9", &interfaces).unwrap_err().contains("eth0 (192.0.2.7)"));
}
