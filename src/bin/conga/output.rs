//! The program's output. When its reader has gone, as under `| head`, a command goes on to its usual exit code, so a
//! job's other ranks see no failure.

use std::io::{self, ErrorKind, Write};

/// A line on the standard output.
macro_rules! say {
    ($($text:tt)*) => {
        $crate::output::write(&format!("{}\n", format_args!($($text)*)))
    };
}

/// A line on the standard error.
macro_rules! complain {
    ($($text:tt)*) => {
        $crate::output::write_error(&format!($($text)*))
    };
}

/// Exits if anything but a closed pipe keeps the text from being written.
pub fn write(text: &str) {
    if let Err(error) = io::stdout().write_all(text.as_bytes())
        && error.kind() != ErrorKind::BrokenPipe
    {
        complain!("{}", conga::Error::system("write the output", error));
        std::process::exit(1);
    }
}

pub fn write_error(text: &str) {
    let _ = io::stderr().write_all(format!("conga: {text}\n").as_bytes());
}
