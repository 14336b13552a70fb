//! Jobs on several hosts, through a stand-in for ssh.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use super::*;

const WHERE: &str = "echo $CONGA_RANK/$CONGA_WORLD_SIZE ${HOST:-here}";

#[test]
fn ranks_go_to_their_hosts_and_form_one_job() {
    let out = run(&mut script("--hosts a,b -n 4", WHERE)).succeeded();
    assert_eq!(sorted(&out), ["0/4 a", "1/4 a", "2/4 b", "3/4 b"]);
    let out = run(script("--hosts me@a:2,localhost", WHERE).env_remove("HOST")).succeeded();
    assert_eq!(sorted(&out), ["0/3 me@a", "1/3 me@a", "2/3 here"]);
    let out = run(launcher("--hosts a,localhost,b").arg(example("hello"))).succeeded();
    assert_eq!(out.matches("all count 303").count(), 3, "{out}");
}

#[test]
fn a_host_file_is_read_as_any_editor_saves_it() {
    let (folder, text) = (tempfile::tempdir().unwrap(), "\u{feff}# ours\r\na slots=1\r\nb:1 # new\r\n\r\na\r\n");
    for bytes in [text.into(), text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()] {
        std::fs::write(folder.path().join("hosts"), bytes).unwrap();
        let out = run(script("--hostfile hosts", WHERE).current_dir(&folder)).succeeded();
        assert_eq!(sorted(&out), ["0/3 a", "1/3 a", "2/3 b"]);
    }
}

#[test]
fn arguments_variables_and_the_directory_arrive_as_they_are() {
    let odd = [&b"$(touch x); `y` 'a\" \\ * ~ !"[..], b"", b"two\nlines", b"-n", b"\xff\xfe"].map(OsStr::from_bytes);
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().canonicalize().unwrap().join(odd[0]);
    std::fs::create_dir(&folder).unwrap();
    let text = r#"printf '%s|' "$@" "$(pwd -P)" "$CHOSEN" "$GIVEN" "$OTHER" "$CONGA_LANES""#;
    let mut job = script("--hosts a -x CHOSEN --env GIVEN=b=$c", text);
    job.arg("sh").args(odd).current_dir(&folder).env("CHOSEN", odd[0]).env("OTHER", "x").env("CONGA_LANES", "quic");
    let rest = [folder.as_os_str(), odd[0], "b=$c".as_ref(), "".as_ref(), "quic".as_ref()];
    let expected = odd.iter().chain(&rest).flat_map(|text| [text.as_bytes(), b"|"].concat());
    assert_eq!(run(&mut job).succeeded(), expected.map(char::from).collect::<String>());
    assert_eq!(run(launcher("--hosts a --wdir /dev").arg("pwd")).succeeded(), "/dev\n");
}

#[test]
fn mpiruns_flags_work_and_the_programs_own_are_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("hosts"), "a\nb\n").unwrap();
    for hosts in ["-hostfile hosts", "-machinefile hosts", "-f hosts", "-host a,b", "-hosts a,b"] {
        let mut job = script(&format!("--bind -x A=b {hosts} -np 3 -wdir ."), WHERE);
        assert_eq!(sorted(&run(job.current_dir(&folder)).succeeded()), ["0/3 a", "1/3 a", "2/3 b"]);
    }
    assert_eq!(run(&mut conga(&["run", "-np", "1", "echo", "-np", "-host"])).succeeded(), "-np -host\n");
}

#[test]
fn another_host_looks_for_the_program_where_the_launcher_found_it() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink("/bin/echo", folder.path().join("pwd")).unwrap();
    let ours = format!("{}:/usr/bin:/bin", folder.path().display());
    let shell = shlex::try_join(["env", "PATH=/usr/bin:/bin", tool("remote-shell").to_str().unwrap()]).unwrap();
    for (flag, expected) in [("", "-P\n"), ("-x PATH=/bin", "/dev\n")] {
        let mut job = launcher(&format!("--hosts a --wdir /dev {flag}"));
        job.args(["pwd", "-P"]).env("PATH", &ours).env("CONGA_REMOTE_SHELL", &shell);
        assert_eq!(run(&mut job).succeeded(), expected);
    }
}

#[test]
fn the_working_directory_travels_by_the_shells_name_for_it() {
    let folder = tempfile::tempdir().unwrap();
    let link = folder.path().join("link");
    std::os::unix::fs::symlink("/dev", &link).unwrap();
    // A parent that changes directory may leave `PWD` as it was.
    for (named, expected) in [(&*link, link.to_str().unwrap()), (folder.path(), "/dev")] {
        let out = run(script("--hosts a", "echo $PWD").current_dir(&link).env("PWD", named)).succeeded();
        assert_eq!(out.trim_end(), expected);
    }
}

#[track_caller]
pub fn assert_on_no_command_line(key: &str) {
    assert_eq!(key.len(), 64);
    for process in std::fs::read_dir("/proc").unwrap().flatten() {
        let line = std::fs::read(process.path().join("cmdline")).unwrap_or_default();
        assert!(!String::from_utf8_lossy(&line).contains(key));
    }
}

#[test]
fn the_key_is_on_no_command_line_and_no_rank_outlives_a_killed_launcher() {
    let mut job = Running::start(&mut script(HOSTS, "trap '' TERM HUP; sleep 600 & echo is $CONGA_KEY $$ $!; wait"));
    let lines = [job.line("is "), job.line("is ")];
    let (key, _) = lines[0].split_once(' ').unwrap();
    assert_on_no_command_line(key);
    job.signal(Signal::KILL);
    let pids: Vec<_> = lines.iter().flat_map(|line| line.strip_prefix(key).unwrap().split_whitespace()).collect();
    eventually("the ranks and their children are gone", || !pids.iter().copied().any(is_alive));
}

#[test]
fn a_connection_that_ends_or_falls_silent_ends_the_ranks_at_both_ends() {
    for (signal, cause) in [(Signal::KILL, "conga: b: "), (Signal::STOP, "b: the connection was silent for")] {
        let folder = tempfile::tempdir().unwrap();
        let mut job = script(HOSTS, "echo is $$; exec sleep 600");
        let mut job = Running::start(job.env("CARRIERS", folder.path().join("to")).env("CONGA_TIMEOUT", "400ms"));
        let pids = [job.line("is "), job.line("is ")];
        let carriers = std::fs::read_to_string(folder.path().join("to.b")).unwrap();
        // The second may end along with the first.
        let send_all = |signal| {
            for pid in carriers.lines() {
                let _ = kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap(), signal);
            }
        };
        send_all(signal);
        eventually("the ranks are gone", || !pids.iter().any(|pid| is_alive(pid)));
        let ended = job.finish();
        if signal == Signal::STOP {
            send_all(Signal::KILL);
        }
        assert_eq!(ended.code, Some(255));
        ended.failed_with(&[cause, "rank 1 on b failed first, with the loss of its host"]);
    }
}

#[test]
fn a_remote_failure_ends_the_job_with_its_code() {
    let ended = run(&mut script(HOSTS, "[ $HOST = b ] && echo oops >&2 && exit 7; exec sleep 600"));
    assert_eq!(ended.code, Some(7));
    assert_eq!(ended.err, "oops\nconga: rank 1 on b failed first, with exit status: 7; 0 of 2 ranks exited with 0\n");
}

#[test]
fn sigterm_to_an_agent_stops_the_whole_job_in_good_order() {
    let text = "trap 'echo written; exit 0' TERM; echo under $PPID; while :; do sleep 1 & wait; done";
    let mut job = Running::start(&mut script(HOSTS, text));
    send(&[job.line("under "), job.line("under ")][1], Signal::TERM);
    assert_eq!(job.finish().succeeded(), "written\nwritten\n");
}

#[test]
fn a_host_that_cannot_take_part_is_named_with_the_cause() {
    for (flags, causes) in [
        ("--hosts a,unknown", &["unknown: Could not resolve", "exit status: 255", "must work with no question"][..]),
        ("--hosts a,mute", &["mute: no answer within 3s (CONGA_START_TIMEOUT)"]),
        ("--hosts a --remote-shell no-such-shell", &["a: cannot run \"no-such-shell\""]),
        ("--hosts a --wdir /no/such/folder", &["a: cannot work in \"/no/such/folder\"", "--wdir"]),
        ("--hosts a,b:many", &["--hosts: \"b:many\""]),
        ("--hosts=-oOption", &["no host name"]),
        ("--hostfile /no/such/file", &["--hostfile: /no/such/file: No such file"]),
    ] {
        let mut job = script(flags, "echo started");
        let ended = run(job.env("CONGA_START_TIMEOUT", if flags.ends_with("mute") { "3s" } else { "60s" }));
        assert_eq!(ended.out, "");
        ended.failed_with(causes);
    }
    run(launcher("--hosts a").arg("./no-such-program")).failed_with(&["a: cannot run \"./no-such-program\""]);
    for (answer, cause) in [
        ("exit 127", "must be there"),
        ("exit 0", "must pass on its input"),
        ("echo conga agent 0.0.0/0", "conga is 0.0.0/0 there"),
    ] {
        run(launcher("--hosts a").arg("true").env("CONGA_REMOTE_SHELL", format!("sh -c '{answer}'")))
            .failed_with(&[cause]);
    }
}

#[test]
fn a_launcher_that_waits_for_a_host_says_so_and_can_be_stopped() {
    let (screen, errors) = std::io::pipe().unwrap();
    let job = Running::start(launcher("--hosts localhost,mute").arg("true").stderr(errors));
    let line = std::io::BufRead::lines(std::io::BufReader::new(screen)).next().unwrap().unwrap();
    assert_eq!(line, "conga: still waiting for mute to answer");
    job.signal(Signal::TERM);
    assert_eq!(job.finish().code, Some(143));
}
