//! The window benchmark, from rank 0 to rank 1's part.

use conga::prelude::*;

use super::messages::payload;
use super::method::microseconds;
use crate::case::Fallible;

/// A put and a flush.
pub async fn put(world: &Group, bytes: usize) -> Fallible<f64> {
    let (window, values) = (world.window::<u8>("put", bytes).open()?, payload(bytes));
    let target = if world.rank() == 0 { Some(window.part(1).await?) } else { None };
    let time = microseconds(world, async || {
        let Some(target) = target else { return Ok(()) };
        window.put(target, &values).issue().await?;
        Ok(window.flush().await?)
    });
    let time = time.await?;
    if world.rank() == 1 && window.get(window.local()).await? != values {
        Err("a put arrived changed".into())
    } else {
        Ok(time)
    }
}
