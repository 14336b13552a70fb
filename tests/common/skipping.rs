//! What can be tested here.

use std::io::Write;
use std::sync::LazyLock;

/// Test output is captured, and this must be seen.
pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("skipped in {test}: {why}\n").as_bytes()).unwrap();
}

/// If not, it says once that the lane's tests are skipped.
pub fn has_libfabric() -> bool {
    static IS_THERE: LazyLock<bool> = LazyLock::new(|| {
        let found = conga_transport::lanes::fabric::Cards::find(&["tcp".into()]);
        found.map_err(|error| skip(&format!("the fabric lane, as in all other tests ({error})"))).is_ok()
    });
    *IS_THERE
}

/// For what the portable side of `conga_sys` cannot do. There it says that this is skipped.
pub fn has_linux_calls(purpose: &str) -> bool {
    if conga_sys::IS_PORTABLE {
        skip(&format!("{purpose}, which the portable side cannot"));
    }
    !conga_sys::IS_PORTABLE
}
