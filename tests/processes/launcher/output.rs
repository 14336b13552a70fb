//! The ranks' standard streams.

use std::io::{Read, Write};

use super::*;

#[test]
fn a_progress_bar_and_a_prompt_show_before_their_lines_end() {
    for place in PLACES {
        let ((input, mut keys), (mut screen, output)) = (std::io::pipe().unwrap(), std::io::pipe().unwrap());
        let text = r"printf '\r1%%'; read _; printf '\r2%%'; read _; printf '\nName? '; read name; printf %s $name";
        let job = Running::start(script(&format!("-n 1 --tag-output {place}"), text).stdin(input).stdout(output));
        for expected in ["[0] \r[0] 1%", "\r[0] 2%", "\n[0] Name? ", "me\n"] {
            let mut shown = vec![0; expected.len()];
            screen.read_exact(&mut shown).unwrap();
            assert_eq!(String::from_utf8(shown).unwrap(), expected);
            let _ = keys.write_all(b"me\n");
        }
        job.finish().succeeded();
    }
}

#[test]
fn relayed_lines_are_whole_and_in_order() {
    const LINES: usize = 50_000;
    let text = format!("seq -f \"$CONGA_RANK %g\" {LINES}");
    for flags in ["--tag-output", HOSTS] {
        let (out, mut counts) = (run(&mut script(&format!("-n 4 {flags}"), &text)).succeeded(), [0; 4]);
        for line in out.lines() {
            let rank: usize = line.rsplit(' ').nth(1).unwrap().parse().unwrap();
            counts[rank] += 1;
            let tag = if flags == HOSTS { String::new() } else { format!("[{rank}] ") };
            assert_eq!(line, format!("{tag}{rank} {}", counts[rank]));
        }
        assert_eq!(counts, [LINES; 4]);
    }
}

#[test]
fn any_bytes_go_to_a_remote_rank_zero_and_come_back() {
    let (mut file, bytes) = (tempfile::NamedTempFile::new().unwrap(), (0..3_000_000u32).map(|at| (at % 251) as u8));
    file.write_all(&bytes.clone().collect::<Vec<_>>()).unwrap();
    let out = run(launcher(HOSTS).arg("cat").stdin(file.reopen().unwrap())).succeeded();
    assert!(out.chars().eq(bytes.map(char::from)));
}

#[test]
fn ranks_find_out_that_their_reader_has_gone() {
    for place in PLACES {
        let (_, unread) = std::io::pipe().unwrap();
        let ended = run(launcher(&format!("-n 2 --tag-output {place}")).arg("yes").stdout(unread));
        assert_eq!(ended.code, Some(128 + libc::SIGPIPE), "{ended:?}");
    }
}

#[test]
fn output_that_cannot_be_written_fails_the_job() {
    let full = std::fs::File::create("/dev/full").unwrap();
    run(shell("1", "echo result").stdout(full)).failed_with(&["cannot write the ranks' output: No space left"]);
}

#[test]
fn a_reader_that_never_reads_holds_up_no_signal() {
    for place in PLACES {
        let ((unread, output), folder) = (std::io::pipe().unwrap(), tempfile::tempdir().unwrap());
        let text = "trap 'touch asked' TERM; yes & touch ready; while :; do sleep 0.1; done";
        let mut job = script(&format!("-n 1 --tag-output --grace 1h {place}"), text);
        let job = Running::start(job.current_dir(&folder).stdout(output));
        eventually("the rank is ready", || folder.path().join("ready").exists());
        eventually("the pipe fills", || rustix::io::ioctl_fionread(&unread).unwrap() > 0);
        job.signal(Signal::TERM);
        eventually("the rank has the signal", || folder.path().join("asked").exists());
        job.signal(Signal::INT);
        job.finish().failed_with(&["killing rank 0"]);
    }
}

#[test]
fn a_daemon_that_keeps_a_pipe_does_not_keep_the_launcher() {
    let text = "mkfifo ready; setsid sh -c 'echo $$ >ready; exec sleep 600' & cat ready";
    let folder = tempfile::tempdir().unwrap();
    let out = run(shell("1", text).current_dir(&folder)).succeeded();
    let daemon = out.trim().strip_prefix("[0] ").unwrap();
    assert!(is_alive(daemon));
    send(daemon, Signal::KILL);
}
