//! Names as files, in a folder that only this user can enter.
//!
//! Ranks take a refused connection for a death. But a socket's file outlives a process that is killed, and macOS also
//! refuses a caller when the backlog is full. So each name has a *claim* beside it: a datagram socket, which has no
//! backlog, and which can be connected to exactly while its owner lives. Files whose claim is dead are swept away.

use std::fs::{DirBuilder, remove_file};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::time::Duration;

use rustix::net::RecvFlags;
use rustix::process::geteuid;
use socket2::{SockAddr, Socket, Type};

use crate::unix::{connect_to, socket};

pub(crate) const RECEIVING_FILES: RecvFlags = RecvFlags::empty();

const CLAIM: &str = "claim";
/// A younger file may be one that is just being bound.
const STALE: Duration = Duration::from_secs(10);

/// Not under `TMPDIR`, which may differ between the ranks of a host, and may be too long for a socket's address.
pub(super) fn folder() -> PathBuf {
    format!("/tmp/conga-{}", geteuid().as_raw()).into()
}

/// Makes the folder if there is none.
pub(super) fn own_folder() -> io::Result<std::fs::Metadata> {
    let folder = folder();
    match DirBuilder::new().mode(0o700).create(&folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
        _ => {}
    }
    let found = folder.symlink_metadata()?;
    if !found.is_dir() || found.uid() != geteuid().as_raw() || found.mode() & 0o077 != 0 {
        let problem = format!("{} must be a folder that only this user can enter", folder.display());
        return Err(io::Error::new(ErrorKind::PermissionDenied, problem));
    }
    Ok(found)
}

fn path(name: &str) -> PathBuf {
    folder().join(name.replace('/', "_"))
}

pub(super) fn claim_path(name: &str) -> PathBuf {
    path(name).with_added_extension(CLAIM)
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound)
}

pub(super) fn is_held(claim: &Path) -> io::Result<bool> {
    match UnixDatagram::unbound()?.connect(claim) {
        Err(error) if is_gone(&error) => Ok(false),
        connected => connected.map(|()| true),
    }
}

/// The claim goes last, so that no listener's file is left without one.
fn remove(claim: &Path) {
    let _ = remove_file(claim.with_extension(""));
    let _ = remove_file(claim);
}

fn sweep() {
    for entry in std::fs::read_dir(folder()).into_iter().flatten().flatten() {
        let (path, age) = (entry.path(), || entry.metadata().ok()?.modified().ok()?.elapsed().ok());
        if path.extension() == Some(CLAIM.as_ref()) && age() > Some(STALE) && is_held(&path).is_ok_and(|held| !held) {
            remove(&path);
        }
    }
}

/// Takes the name over if its last owner has ended.
pub(super) fn bind_claim(socket: &Socket, path: &Path) -> io::Result<()> {
    static SWEPT: Once = Once::new();
    own_folder()?;
    SWEPT.call_once(sweep);
    let address = SockAddr::unix(path)?;
    match socket.bind(&address) {
        Err(error) if error.kind() == ErrorKind::AddrInUse && !is_held(path)? => {
            remove(path);
            socket.bind(&address)
        }
        bound => bound,
    }
}

#[derive(Debug)]
pub struct Claim {
    path: PathBuf,
    /// A forked child may run the destructor too.
    owner: u32,
    _socket: Socket,
}

impl Claim {
    pub fn new(name: &str) -> io::Result<Self> {
        let (socket, path) = (socket(Type::DGRAM)?, claim_path(name));
        bind_claim(&socket, &path)?;
        Ok(Self { path, owner: std::process::id(), _socket: socket })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.owner == std::process::id() {
            remove(&self.path);
        }
    }
}

pub(crate) fn reserve(name: &str) -> io::Result<(SockAddr, Option<Claim>)> {
    Ok((SockAddr::unix(path(name))?, Some(Claim::new(name)?)))
}

pub fn connect(name: &str) -> io::Result<UnixStream> {
    // This is what lets `is_same_user` trust whoever answers.
    own_folder()?;
    match connect_to(&SockAddr::unix(path(name))?) {
        Err(error) if is_gone(&error) && is_held(&claim_path(name))? => Err(rustix::io::Errno::AGAIN.into()),
        Err(error) if is_gone(&error) => Err(rustix::io::Errno::CONNREFUSED.into()),
        connected => connected,
    }
}

/// No other user can enter the folder.
pub fn is_same_user(_socket: impl AsFd) -> bool {
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_no_death_while_the_claim_is_held() {
        let name = format!("test-{:x}", fastrand::u128(..));
        let claim = Claim::new(&name).unwrap();
        drop(std::os::unix::net::UnixListener::bind(path(&name)).unwrap());
        assert_eq!(connect(&name).unwrap_err().kind(), ErrorKind::WouldBlock);
        drop(claim);
        assert_eq!(connect(&name).unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert!(!path(&name).exists() && !claim_path(&name).exists());
    }

    #[test]
    fn the_files_of_a_killed_owner_are_taken_over_or_swept_and_no_others() {
        let [taken, swept, held] = [(); 3].map(|()| format!("test-{:x}", fastrand::u128(..)));
        let _held = Claim::new(&held).unwrap();
        for name in [&taken, &swept] {
            drop((UnixDatagram::bind(claim_path(name)).unwrap(), UnixDatagram::bind(path(name)).unwrap()));
        }
        let _taken = crate::unix::Listener::bind(&taken).unwrap();
        let long_ago =
            rustix::fs::Timestamps { last_access: Default::default(), last_modification: Default::default() };
        for name in [&swept, &held] {
            rustix::fs::utimensat(rustix::fs::CWD, claim_path(name), &long_ago, rustix::fs::AtFlags::empty()).unwrap();
        }
        sweep();
        assert_eq!([&taken, &swept, &held].map(|name| claim_path(name).exists()), [true, false, true]);
        assert!(connect(&taken).is_ok() && !path(&swept).exists());
    }
}
