//! Stubs for a build without the `fabric` lane.

use std::rc::Rc;

use conga_core::selection::Lane;
use conga_core::{Error, Result};
use tokio::net::TcpListener;

use super::{Calls, Endpoint};
use crate::Settings;

pub enum Cards {}

impl Cards {
    pub fn of(settings: &Settings) -> Result<Option<Self>> {
        match settings.lanes.contains(&Lane::Fabric) {
            true => Err(Error::setting("CONGA_LANES", "this program was built without Conga's feature `fabric`")),
            false => Ok(None),
        }
    }
}

pub(super) fn listen(_: TcpListener, cards: Cards, _: Calls) -> Rc<dyn Endpoint> {
    match cards {}
}
