use conga_core::selection::{CostSetting, Protocol};

use super::*;

const KEY: &str = "0123456789abcdef0123";

fn read(changes: &[(&str, &str)]) -> Result<Config> {
    let base = [("RANK", "1"), ("WORLD_SIZE", "2"), ("ROOT", "127.0.0.1:9"), ("KEY", KEY)];
    let variables = base.iter().chain(changes).map(|(name, value)| (format!("CONGA_{name}").into(), value.into()));
    Config::from_variables(&Variables(variables.collect()))
}

#[test]
fn settings_work_as_people_type_them() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("\u{feff}{KEY}\r\n")).unwrap();
    let typed = [
        ("RANK", " 01\r"),
        ("LANES", "\"QUIC, shm,\""),
        ("MAX_MESSAGE", "2 mib"),
        ("TIMEOUT", "Off"),
        ("START_TIMEOUT", "1.5"),
        ("COSTS", " Single_Copy = OFF; tls / eager=1.5 µs + 2 GB/s,"),
        ("MEMORY", "Queues=32 MiB,\nscratch = 1gb"),
        ("KEY", ""),
        ("PORTS", "40000 : 40010"),
        ("LOG", "Off"),
        ("KEY_FILE", file.path().to_str().unwrap()),
    ];
    let config = read(&typed).unwrap();
    assert_eq!(config.key.as_deref(), Some(KEY));
    assert!(!format!("{config:?}").contains(KEY));
    let settings = config.prepare().unwrap().settings;
    assert_eq!((settings.rank, settings.lanes), (1, vec![Lane::Quic, Lane::Shm]));
    assert_eq!((settings.limits.message_bytes, settings.silence), (2 << 20, None));
    assert_eq!(settings.ports, Some(40000..=40010));
    assert_eq!(settings.start_timeout, Duration::from_millis(1500));
    assert_eq!((settings.budgets.queues, settings.budgets.scratch), (32 << 20, Some(1_000_000_000)));
    let overrides: Vec<_> = settings.costs.iter().map(|rule| (rule.lane, rule.protocol, rule.setting)).collect();
    let set = CostSetting::Set { nanoseconds: 1500.0, bytes_per_second: 2e9 };
    assert_eq!(
        overrides,
        [(None, Some(Protocol::SingleCopy), CostSetting::Off), (Some(Lane::Tls), Some(Protocol::Eager), set)]
    );
}

#[test]
fn a_bad_setting_is_named() {
    let bad = [
        ("RANK", "two"),
        ("RANK", "2"),
        ("RANK", ""),
        ("WORLD_SIZE", "65537"),
        ("WORLD_SIZE", ""),
        ("ROOT", "node0"),
        ("ROOT", "node0:0"),
        ("KEY", "secret"),
        ("KEY_FILE", "/no/such/file"),
        ("LANES", "shm,rdma"),
        ("LANES", ","),
        ("MAX_MESSAGE", "2GiB"),
        ("MAX_NESTING", "0"),
        ("TIMEOUT", "soon"),
        ("START_TIMEOUT", "1e18"),
        ("MEASURE", "maybe"),
        ("ALGORITHMS", "allreduce=bruck"),
        ("ALGORITHMS", "ring"),
        ("COSTS", "rdma=off"),
        ("COSTS", "shm/eager"),
        ("COSTS", "tls=5us"),
        ("COSTS", "tls=5us+0GB/s"),
        ("MEMORY", "heap=1GiB"),
        ("MEMORY", "queues=lots"),
        ("GPU", "-1"),
        ("PORTS", "40000"),
        ("PORTS", "500-400"),
        ("PORTS", "1-70000"),
        ("INTERFACE", "no-such0"),
        ("JOIN", "node0"),
        ("LOG", "loud"),
    ];
    for (name, value) in bad {
        let error = read(&[(name, value)]).and_then(Config::prepare).err().unwrap();
        assert!(error.to_string().starts_with(&format!("CONGA_{name}: ")), "{name}={value}: {error}");
    }
}
