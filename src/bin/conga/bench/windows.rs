//! The window benchmark, from rank 0 to rank 1's part.

use conga::prelude::*;

use super::messages::payload;
use crate::case::Fallible;
use crate::case::method::Timing;

/// A put and a flush.
pub async fn put(world: &Group, bytes: usize) -> Fallible<f64> {
    let (window, values) = (world.window::<u8>("put", bytes).open()?, payload(bytes));
    let target = if world.rank() == 0 { Some(window.part(1).await?) } else { None };
    let mut timing = Timing::new(world);
    while timing.again().await? {
        let Some(target) = target else { continue };
        window.put(target, &values).issue().await?;
        window.flush().await?;
    }
    let time = timing.microseconds();
    if world.rank() == 1 && window.get(window.local()).await? != values {
        Err("a put arrived changed".into())
    } else {
        Ok(time)
    }
}
