//! The `conga` program's verify, draw, export, explain and bench.

use crate::support::*;

#[test]
fn a_schedule_is_exported_verified_drawn_and_run_and_a_damaged_one_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [file, damaged] =
        ["my ring.xml", "damaged.xml"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    run(&mut conga(&["export", "allreduce/ring", "-n", "3", "-o", &file])).succeeded();
    assert!(run(&mut conga(&["verify", &file])).succeeded().contains("allreduce/ring on 3 ranks is right"));
    assert!(run(&mut conga(&["draw", &file])).succeeded().starts_with("<svg"));
    let table = run(&mut conga(&[
        "bench",
        "allreduce",
        "--schedule",
        &file,
        "-b",
        "1001",
        "-e",
        "4K",
        "-f",
        "4",
        "-d",
        "int8",
        "-o",
        "avg",
    ]))
    .succeeded();
    let rows: Vec<Vec<_>> = table.lines().skip(2).map(|line| line.split_whitespace().collect()).collect();
    assert!(rows.iter().map(|row| (row[0], row[2], row[6])).eq([("1001", "i8", "0"), ("4004", "i8", "0")]), "{table}");

    let xml = std::fs::read_to_string(&file).unwrap();
    std::fs::write(&damaged, xml.replacen("cnt=\"1\"", "cnt=\"x\"", 1)).unwrap();
    let refused = run(&mut conga(&["verify", &damaged]));
    refused.failed_with(&["damaged.xml, line 4: `cnt` is \"x\""]);
    assert_eq!(refused.code, Some(1));
    run(&mut conga(&["verify", &file, "-n", "4"])).failed_with(&["is for 3 ranks, not 4"]);
    run(&mut conga(&["bench", "alltoall", "--schedule", &file]))
        .failed_with(&["is a schedule for allreduce on 3 ranks"]);
    std::fs::File::create(&damaged).unwrap().set_len(65 << 20).unwrap();
    run(&mut conga(&["verify", &damaged])).failed_with(&["64 MiB"]);
}

#[test]
fn built_ins_are_found_by_name() {
    assert_eq!(run(&mut conga(&["verify", "Ring", "-n", "5"])).succeeded().matches("on 5 ranks is right").count(), 3);
    assert!(
        run(&mut conga(&["verify", "hierarchy", "-n", "7", "--per-host", "3"])).succeeded().contains("the same bits")
    );
    run(&mut conga(&["verify", "rung"])).failed_with(&["no file or algorithm \"rung\"", "rabenseifner"]);
    run(&mut conga(&["bench", "reduce_scatter", "-n", "3", "--algorithm", "bruck"]))
        .failed_with(&["choose from all-pairs, ring"]);
}

#[test]
fn explain_shows_the_tables_with_the_users_overrides() {
    let mut explain = conga(&["explain", "-n", "3"]);
    explain
        .env("CONGA_LANES", "quic,tls")
        .env("CONGA_COSTS", "quic=1us+1GB/s, tls=3us+2GB/s")
        .env("CONGA_ALGORITHMS", "allreduce=chain");
    let out = run(&mut explain).succeeded();
    let lines: Vec<_> = out.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect();
    for start in
        ["message host 0 4000 inline quic 1.00 to 5.00", "message host 4001 4096 inline tls", "allreduce 0 chain"]
    {
        assert!(lines.iter().any(|line| line.starts_with(start)), "{start} in {out}");
    }
}

#[test]
fn a_closed_pipe_is_not_a_failure() {
    for arguments in [&["keygen"][..], &["verify", "ring"], &["draw", "allreduce/ring"], &["explain"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        run(conga(arguments).stdout(writer)).succeeded();
    }
}

#[test]
fn doctor_finds_bad_settings_and_limits_before_it_starts_a_job() {
    run(conga(&["doctor"]).env("CONGA_COSTS", "rdma=off")).failed_with(&["CONGA_COSTS"]);
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "a key of sixteen or more").unwrap();
    let mut shell = command("sh");
    let script = r#"chmod 644 "$CONGA_KEY_FILE"; ulimit -f 100; ulimit -n 200; exec "$0" doctor"#;
    shell.args(["-ec", script, env!("CARGO_BIN_EXE_conga")]).env("CONGA_KEY_FILE", key.path());
    let ended = run(shell.env("CONGA_TIMOUT", "1s").env("CONGA_TIMEOUT", "1m"));
    ended.failed_with(&["ulimit -f"]);
    for warning in ["unknown settings: CONGA_TIMOUT\n", "key file", "file size", "open files"] {
        assert!(ended.out.contains(&format!("warning  {warning}")), "{warning} in {}", ended.out);
    }
}
