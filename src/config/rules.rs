//! Settings that are lists of `name=value`.

use conga_core::selection::{CostSetting, Override, Protocol};
use conga_transport::Budgets;

use super::variables::switch;
use crate::Lane;
use crate::choreography::{Builtin, builtin};

/// Each rule in lower case, with no spaces.
fn rules(text: &str) -> impl Iterator<Item = Result<(String, String), String>> {
    let rules = text.split([',', ';', '\n']).map(|rule| rule.split_whitespace().collect::<String>().to_lowercase());
    rules.filter(|rule| !rule.is_empty()).map(|rule| match rule.split_once('=') {
        Some((name, value)) => Ok((name.replace('_', "-"), value.into())),
        None => Err(format!("{rule:?} is not `name=value`")),
    })
}

pub(super) fn budgets(text: &str, budgets: &mut Budgets) -> Result<(), String> {
    for rule in rules(text) {
        let (name, value) = rule?;
        let bytes =
            parse_size::parse_size(&value).map_err(|_| format!("{value:?} is not a size such as 64MiB"))? as usize;
        match name.as_str() {
            "queues" => budgets.queues = bytes,
            "scratch" => budgets.scratch = Some(bytes),
            "staging" => budgets.staging = Some(bytes),
            "windows" => budgets.windows = Some(bytes),
            "user" => budgets.user = Some(bytes),
            _ => {
                return Err(format!(
                    "there is no domain {name:?}; choose from queues, scratch, staging, windows, user"
                ));
            }
        }
    }
    Ok(())
}

pub(super) fn algorithms(text: &str) -> Result<Vec<&'static Builtin>, String> {
    let find = |(collective, name): (String, String)| builtin(collective.parse()?, &name);
    rules(text).map(|rule| find(rule?).map_err(|error| error.to_string())).collect()
}

pub(super) fn costs(text: &str) -> Result<Vec<Override>, String> {
    let parse = |(names, value): (String, String)| {
        let setting = cost_setting(&value)
            .ok_or_else(|| format!("{value:?} is not `off`, `first` or a cost such as 5us+2GB/s"))?;
        let mut rule = Override { lane: None, protocol: None, setting };
        for name in names.split('/') {
            match (name.parse(), name.parse()) {
                (Ok(lane), _) if rule.lane.is_none() => rule.lane = Some(lane),
                (_, Ok(protocol)) if rule.protocol.is_none() => rule.protocol = Some(protocol),
                _ => {
                    let known =
                        Lane::ALL.iter().map(Lane::to_string).chain(Protocol::ALL.iter().map(Protocol::to_string));
                    let known = known.collect::<Vec<_>>().join(", ");
                    return Err(format!("{names:?} is not a lane, a protocol or `lane/protocol`; choose from {known}"));
                }
            }
        }
        Ok(rule)
    };
    rules(text).map(|rule| parse(rule?)).collect()
}

fn cost_setting(text: &str) -> Option<CostSetting> {
    match text.split_once('+') {
        None if text == "first" => Some(CostSetting::First),
        None => (switch(text) == Ok(false)).then_some(CostSetting::Off),
        Some((time, rate)) => {
            let nanoseconds = humantime::parse_duration(time).ok()?.as_nanos() as f64;
            let bytes_per_second =
                parse_size::parse_size(rate.strip_suffix("/s")?).ok().filter(|rate| *rate > 0)? as f64;
            Some(CostSetting::Set { nanoseconds, bytes_per_second })
        }
    }
}
