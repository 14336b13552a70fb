use crate::support::*;

#[test]
fn the_readmes_program_is_the_example_and_runs() {
    assert!(include_str!("../../README.md").contains(include_str!("../../examples/hello.rs")));
    assert_eq!(
        run(&mut command(example("hello"))).succeeded(),
        "rank 0 of 1: my neighbour counts 100, all count 100\n"
    );
    let out = run(command(example("hello")).env("CONGA_LAUNCH", "4").env("CONGA_TAG_OUTPUT", "1")).succeeded();
    assert_eq!(out.lines().count(), 4);
    assert!(out.contains("[3] rank 3 of 4: my neighbour counts 103, all count 406\n"), "{out}");
}

fn on_each_lane(ranks: usize) -> impl Iterator<Item = (&'static str, usize)> {
    LANES.into_iter().chain(["tls"]).map(move |lane| (lane, ranks))
}

#[test]
fn nas_cg_gives_the_published_zeta() {
    let sizes = ["shm", "quic,tls"].into_iter().flat_map(|lane| [1, 2, 4, 7].map(|ranks| (lane, ranks)));
    for (lane, ranks) in sizes.chain(on_each_lane(3)) {
        let out = run(launched(ranks, lane, command(example("nas_cg"))).args(["--class", "S"])).succeeded();
        let zeta: f64 = out.trim().strip_prefix("zeta = ").unwrap().parse().unwrap();
        assert!((zeta / 8.597_177_507_864_8 - 1.0).abs() < 1e-10, "{out} on {ranks} over {lane}");
    }
}

fn on_powers_of_two(name: &str) -> impl Iterator<Item = String> {
    let jobs = [("shm", 1), ("shm", 2), ("quic,tls", 4), ("shm", 8)].into_iter();
    jobs.map(move |(lane, ranks)| run(launched(ranks, lane, command(example(name))).args(["--class", "S"])).succeeded())
}

#[test]
fn nas_mg_gives_the_published_norm() {
    for out in on_powers_of_two("nas_mg") {
        let norm: f64 = out.trim().strip_prefix("norm = ").unwrap().parse().unwrap();
        assert!((norm / 0.530_770_700_573_4e-4 - 1.0).abs() < 1e-8, "{out}");
    }
}

#[test]
fn nas_ft_gives_the_published_checksum() {
    for out in on_powers_of_two("nas_ft") {
        let last = out.lines().nth(5).unwrap().strip_prefix("checksum = ").unwrap().split(' ');
        let errors = last
            .zip([554.268_341_190_2, 493.259_724_494_1])
            .map(|(found, right)| found.parse::<f64>().unwrap() - right);
        assert_eq!(errors.filter(|error| error.abs() < 1e-9).count(), 2, "{out}");
    }
}

#[test]
fn word_count_agrees_with_the_shell() {
    let folder = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(6);
    let text: Vec<u8> = (0..900_000).map(|_| *random.choice(b"abcdefg\xff\xc3\0 \n\t\r\x0b\x0c").unwrap()).collect();
    let files = [("text", &text[..]), ("empty", b""), ("one word", &[b'x'; 100_000]), ("unended", b"a b a")];
    let paths = files.map(|(name, contents)| {
        std::fs::write(folder.path().join(name), contents).unwrap();
        folder.path().join(name)
    });
    let pipeline = "for f; do cat \"$f\"; echo; done | tr -s '[:space:]' '\\n' | grep -a . | sort | uniq -c";
    let counted = run(command("sh").args(["-c", pipeline, "sh"]).args(&paths).env("LC_ALL", "C")).succeeded();
    let mut expected: Vec<_> =
        counted.lines().map(|line| line.trim_start_matches(' ').split_once(' ').unwrap()).collect();
    expected.sort_by_key(|(count, word)| (-count.parse::<i64>().unwrap(), *word));
    let expected: String = expected.iter().map(|(count, word)| format!("{count}\t{word}\n")).collect();
    for (ranks, lane) in [(1, "shm"), (3, "shm"), (5, "quic")] {
        assert!(run(launched(ranks, lane, command(example("word_count"))).args(&paths)).succeeded() == expected);
    }
    run(launched(2, "shm", command(example("word_count"))).arg("no such file")).failed_with(&["no such file: No such"]);
}

#[test]
fn nas_is_passes_all_fifty_probes() {
    for (lane, ranks) in [("shm", 1), ("shm", 4), ("shm", 7)].into_iter().chain(on_each_lane(3)) {
        let out = run(&mut launched(ranks, lane, command(example("nas_is")))).succeeded();
        assert!(out.contains("50 of 50 probes passed") && out.contains("sorted"), "{ranks} ranks: {out}");
    }
}

#[test]
fn the_doctor_finds_every_type_and_op_exact() {
    let out = run(&mut conga(&["doctor"])).succeeded();
    assert_eq!(out.matches("are exact").count(), 12, "{out}");
}

#[test]
fn gpu_commands_fail_clearly_without_one() {
    run(conga(&["doctor", "--gpu"]).env("CUDA_VISIBLE_DEVICES", "")).failed_with(&["GPU 0: "]);
    run(command(example("gpu_allreduce")).env("CUDA_VISIBLE_DEVICES", "")).failed_with(&["GPU 0: "]);
}

#[test]
fn benchmarks_print_their_rows() {
    assert!(run(&mut conga(&["bench", "priority", "--csv"])).succeeded().contains("\nbulk,67108864,"));
    assert!(run(&mut conga(&["bench", "overlap", "--bytes", "1M", "--csv"])).succeeded().contains("\nexchange_left,"));
    assert!(
        run(&mut conga(&["bench", "halo", "-n", "3", "--side", "10", "--csv"])).succeeded().contains("\noverlapped,")
    );
    assert!(
        run(&mut conga(&["bench", "sections", "--side", "9", "--csv"])).succeeded().contains("\npoints_by_hand,648,")
    );
    let buckets = ["bench", "buckets", "-n", "3", "--bytes", "100K", "--bucket", "30K", "--csv"];
    assert!(run(&mut conga(&buckets)).succeeded().starts_with("buckets,102400,"));
    let out = run(&mut conga(&["bench", "suite", "-n", "2", "--csv", "barrier"])).succeeded();
    assert!(out.trim().strip_prefix("barrier,0,").unwrap().parse::<f64>().is_ok(), "{out}");
    let out = run(&mut conga(&["bench", "allgather", "-n", "3", "-b", "3k", "-e", "3K", "-d", "BF16"])).succeeded();
    let row: Vec<_> = out.lines().last().unwrap().split_whitespace().collect();
    assert_eq!([row[0], row[1], row[2], row[6]], ["3072", "512", "bf16", "0"]);
}

#[test]
fn the_service_answers_every_request_while_workers_come_and_go() {
    for lane in ["shm", "quic,tls"] {
        let out = run(command(example("serve")).arg("--check").env("CONGA_LANES", lane)).succeeded();
        assert!(out.starts_with("checked 60 answers"), "{out}");
    }
}
