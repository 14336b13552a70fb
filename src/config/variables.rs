//! Reads variables as people type them: in any case, with stray spaces, quotes or line ends, or empty for unset.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::io::Read;
use std::time::Duration;

use crate::{Error, Lane, Result};

const LONGEST_KEY_FILE: u64 = 4096;

pub(crate) struct Variables(pub HashMap<OsString, OsString>);

impl Variables {
    pub fn of_process() -> Self {
        Self(std::env::vars_os().collect())
    }

    /// From `NAME=value` pairs with spaces between.
    #[cfg(test)]
    pub fn of_text(text: &str) -> Self {
        let pairs = text.split_whitespace().filter_map(|pair| pair.split_once('='));
        Self(pairs.map(|(name, value)| (name.into(), value.into())).collect())
    }

    pub fn get(&self, name: &'static str) -> Result<Option<String>> {
        let Some(value) = self.0.get(std::ffi::OsStr::new(name)) else { return Ok(None) };
        let text = value.to_str().ok_or_else(|| Error::setting(name, "is not UTF-8"))?;
        Ok(Some(clean(text)).filter(|text| !text.is_empty()))
    }

    pub fn parse<T, E: Display>(&self, name: &'static str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Option<T>> {
        let parse = |text: String| parse(&text).map_err(|problem| Error::setting(name, format!("{text:?}: {problem}")));
        self.get(name)?.map(parse).transpose()
    }

    pub fn update<T, E: Display>(
        &self,
        name: &'static str,
        parse: impl Fn(&str) -> Result<T, E>,
        value: &mut T,
    ) -> Result<()> {
        if let Some(parsed) = self.parse(name, parse)? {
            *value = parsed;
        }
        Ok(())
    }
}

fn clean(text: &str) -> String {
    text.trim_matches(|c: char| c.is_whitespace() || matches!(c, '"' | '\'' | '\u{feff}')).into()
}

pub(crate) fn number(text: &str) -> Result<usize, &'static str> {
    text.parse().map_err(|_| "expected a whole number")
}

pub(crate) fn switch(text: &str) -> Result<bool, &'static str> {
    match text.to_lowercase().as_str() {
        "1" | "on" | "true" | "yes" => Ok(true),
        "0" | "off" | "false" | "no" => Ok(false),
        _ => Err("expected on or off"),
    }
}

/// A bare number is in seconds.
pub(crate) fn duration(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    seconds
        .or_else(|| humantime::parse_duration(&text.to_lowercase()).ok())
        .ok_or("expected a time such as 30s or 500ms")
}

pub(super) fn names(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ';', ' ']).filter(|name| !name.is_empty())
}

pub(super) fn lanes(text: &str) -> Result<Vec<Lane>, String> {
    names(text)
        .map(|name| {
            name.parse().map_err(|_| format!("there is no lane {name:?}; choose from shm, quic, tls, tcp, fabric"))
        })
        .collect()
}

pub(super) fn read_key(path: &str) -> std::io::Result<String> {
    let mut text = String::new();
    std::fs::File::open(path)?.take(LONGEST_KEY_FILE + 1).read_to_string(&mut text)?;
    match text.len() as u64 {
        ..=LONGEST_KEY_FILE => Ok(clean(&text)),
        _ => Err(std::io::Error::other(format!("a key file holds at most {LONGEST_KEY_FILE} bytes"))),
    }
}
