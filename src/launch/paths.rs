//! Names the working directory and the program so that other hosts find the ones that the user means.

use std::ffi::OsStr;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};

/// Prefers `PWD` to the resolved path, since a symbolic link such as `/home/me` may lead somewhere else on each host.
pub(super) fn working_directory() -> io::Result<PathBuf> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let real = std::env::current_dir()?;
    let named = std::env::var_os("PWD").map(PathBuf::from);
    Ok(named.filter(|named| named.is_absolute() && identity(named) == identity(&real)).unwrap_or(real))
}

/// Where `PATH` has a program that is given by its bare name. Under ssh, `PATH` lacks what an interactive shell adds,
/// such as `~/.cargo/bin` or a Python environment.
pub(super) fn search(program: &OsStr) -> Option<PathBuf> {
    let folders = std::env::var_os("PATH").filter(|_| !program.as_encoded_bytes().contains(&b'/'))?;
    let found = std::env::split_paths(&folders).map(|folder| folder.join(program)).find(|path| is_program(path));
    found.filter(|path| path.is_absolute())
}

pub(super) fn is_program(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}
