//! What both sides promise.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use crate::net::unix::{Claim, Listener, connect, inode, is_same_user, receive_file, send_file};
use crate::{memory, net, process};

fn name() -> String {
    format!("test/{:x}", fastrand::u128(..))
}

/// A child that another test has just forked may hold a socket for a moment more.
fn eventually(holds: impl Fn() -> bool) {
    let mut tries = (0..1000).inspect(|_| std::thread::sleep(std::time::Duration::from_millis(5)));
    assert!(tries.any(|_| holds()));
}

#[test]
fn a_name_has_one_holder_and_is_refused_only_when_it_has_none() {
    let (name, other) = (name(), name());
    let (listener, claim) = (Listener::bind(&name).unwrap(), Claim::new(&other).unwrap());
    assert_eq!(Listener::bind(&name).unwrap_err().kind(), ErrorKind::AddrInUse);
    assert_eq!(Claim::new(&other).unwrap_err().kind(), ErrorKind::AddrInUse);
    rustix::net::listen(&*listener, 1).unwrap();
    let callers: Vec<_> = std::iter::from_fn(|| connect(&name).ok()).collect();
    assert_eq!(connect(&name).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert!(is_same_user(&callers[0]) && is_same_user(listener.accept().unwrap().0));
    drop((listener, claim));
    eventually(|| connect(&name).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused));
    eventually(|| Claim::new(&other).is_ok());
}

#[test]
fn a_passed_file_is_shared_and_a_hole_reads_as_zeros() {
    let (file, page) = (std::fs::File::from(memory::shared_file("test").unwrap()), memory::page_size());
    file.write_all_at(&vec![7; 3 * page], 0).unwrap();
    let (near, far) = UnixStream::pair().unwrap();
    send_file(&near, file.as_fd()).unwrap();
    let passed = std::fs::File::from(receive_file(&far).unwrap());
    memory::punch_hole(file.as_fd(), page as u64, page as u64);
    let mut found = vec![1; 3 * page];
    passed.read_exact_at(&mut found, 0).unwrap();
    assert_eq!(found, [7, 0, 7].map(|byte| vec![byte; page]).concat());
    assert_eq!([near.as_raw_fd(), file.as_raw_fd(), -1].map(|each| inode(each).is_some()), [true, false, false]);
}

#[test]
fn a_forked_child_loses_the_marked_sockets_and_no_others() {
    let ((marked, mut marked_peer), (plain, mut plain_peer)) =
        (UnixStream::pair().unwrap(), UnixStream::pair().unwrap());
    for peer in [&marked_peer, &plain_peer] {
        peer.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
    }
    net::close_on_fork(&marked);
    // SAFETY: the child only makes system calls, and then exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let _ = (&plain).read(&mut [0]);
        let _ = (&plain).write(&[5]);
        // SAFETY: it runs no destructors.
        unsafe { libc::_exit(0) };
    }
    drop((marked, plain));
    let (mut byte, ended) = ([0], marked_peer.read(&mut [0]));
    plain_peer.write_all(&byte).and_then(|()| plain_peer.read_exact(&mut byte)).unwrap();
    // SAFETY: it takes a null pointer for the status.
    unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) };
    assert_eq!((ended.unwrap(), byte), (0, [5]));
}

#[test]
fn a_child_is_seen_with_its_parent_group_and_state() {
    let mut child = Command::new("cat").stdin(Stdio::piped()).process_group(0).spawn().unwrap();
    let status = process::status(child.id()).unwrap();
    assert_eq!((status.parent, status.group, status.is_stopped), (std::process::id(), child.id(), false));
    assert_eq!(process::members(child.id()), [child.id()]);
    rustix::process::kill_process(rustix::process::Pid::from_child(&child), rustix::process::Signal::STOP).unwrap();
    eventually(|| process::status(child.id()).unwrap().is_stopped);
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(process::status(child.id()).is_none());
}

#[test]
fn a_process_finds_its_marks_and_variables() {
    let (me, marks) = (std::process::id(), [fastrand::u64(..), 3]);
    process::mark(&marks).unwrap();
    assert!(marks.iter().all(|mark| process::marks(me).contains(&(me, *mark))));
    let path = format!("PATH={}", std::env::var("PATH").unwrap());
    assert!(process::variables(me).unwrap().contains(&path.into()));
}

#[cfg(target_os = "linux")]
#[test]
fn only_bbr_is_replaced() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    for (before, after) in [("bbr", "reno"), ("cubic", "cubic")] {
        let stream = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let socket = socket2::SockRef::from(&stream);
        if socket.set_tcp_congestion(before.as_bytes()).is_err() {
            writeln!(std::io::stderr(), "skipped: this process may not use {before}").unwrap();
            continue;
        }
        net::stop_pacing(&stream);
        assert!(socket.tcp_congestion().unwrap().starts_with(after.as_bytes()));
    }
}
