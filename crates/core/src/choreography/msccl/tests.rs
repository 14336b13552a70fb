use super::*;
use crate::algorithms::{builtin, builtins};

fn exported(collective: Collective, name: &str, ranks: usize) -> String {
    to_msccl(builtin(collective, name).unwrap(), &Shape::new(ranks)).unwrap()
}

#[test]
fn every_built_in_that_the_format_has_survives_the_round_trip() {
    for builtin in builtins().filter(|each| COLLECTIVES.iter().any(|(_, known)| *known == each.collective())) {
        for ranks in [1, 2, 5, 8] {
            let shape = Shape::on_hosts((0..ranks).map(|rank| rank / 2)).with_root(ranks as usize / 2);
            let xml = to_msccl(builtin, &shape).unwrap();
            let read = Msccl::parse(xml.as_bytes()).unwrap_or_else(|error| panic!("{error} in\n{xml}"));
            let (before, after) = (verify(builtin, &shape).unwrap(), verify(&read, &shape).unwrap());
            assert!(after.same_bits && after.most_sent == before.most_sent, "{} on {ranks}", builtin.name());
        }
    }
}

#[test]
fn damage_is_refused_with_its_line() {
    let (ring, star) = (exported(Collective::AllReduce, "ring", 3), exported(Collective::AllReduce, "star", 3));
    let cases = [
        (&ring, "ngpus=\"3\"", "ngpus=\"three\"", "`ngpus` is \"three\""),
        (&ring, "coll=\"allreduce\"", "coll=\"everything\"", "no collective"),
        (&ring, "type=\"rrc\"", "type=\"xyz\"", "no step type"),
        (&ring, "srcoff=\"2\"", "srcoff=\"3\"", "`srcoff` is \"3\"; expected 0 to 2"),
        (&ring, "send=\"1\"", "send=\"7\"", "`send` is \"7\""),
        (&ring, " cnt=\"1\"", "", "`cnt` is missing"),
        (&ring, "</tb>", "</gpu>", "expected `</tb>`"),
        (&ring, "<step s=\"1\"", "<stop s=\"1\"", "<stop> does not belong"),
        (&ring, "type=\"rrc\" srcbuf=\"i\" srcoff=\"1\"", "type=\"rrc\" srcbuf=\"i\" srcoff=\"0\"", "of another place"),
        (&ring, "depid=\"1\" deps=\"0\"", "depid=\"1\" deps=\"9\"", "no step 9"),
        (&ring, "depid=\"1\" deps=\"0\"", "depid=\"-1\" deps=\"-1\"", "before it is written"),
        (&ring, "depid=\"-1\" deps=\"-1\"", "depid=\"1\" deps=\"3\"", "a deadlock"),
        (&star, "depid=\"0\" deps=\"0\"", "depid=\"-1\" deps=\"-1\"", "race for input chunk 0"),
    ];
    for (xml, intact, damaged, cause) in cases {
        let expected = 1 + xml[..xml.find(intact).unwrap_or_else(|| panic!("{intact} in {xml}"))].matches('\n').count();
        match Msccl::parse(xml.replacen(intact, damaged, 1).as_bytes()) {
            Err(Error::Schedule { line, problem, .. }) => {
                assert!(
                    problem.contains(cause) && (line == expected || cause == "a deadlock"),
                    "line {line}, not {expected}: {problem}"
                );
            }
            other => panic!("{damaged}: {:?}", other.map(drop)),
        }
    }
    assert!(matches!(Msccl::parse(&vec![b' '; SCHEDULE_BYTES + 1]), Err(Error::Limit { .. })));
}

#[test]
fn no_cut_or_changed_digit_panics() {
    let (xml, mut random) = (exported(Collective::AllToAll, "bruck", 4).into_bytes(), fastrand::Rng::with_seed(1));
    assert!((0..xml.len() - 1).step_by(7).all(|len| Msccl::parse(&xml[..len]).is_err()));
    let digits: Vec<_> = (0..xml.len()).filter(|index| xml[*index].is_ascii_digit()).collect();
    let refused = (0..1500).filter(|_| {
        let mut changed = xml.clone();
        changed[digits[random.usize(..digits.len())]] = random.u8(b'0'..=b'9');
        Msccl::parse(&changed).is_err()
    });
    assert!(refused.count() > 700);
}

#[test]
fn a_file_works_as_editors_save_it() {
    let xml = format!("<?xml version=\"1.0\"?>\n<!-- é -->\n{}", exported(Collective::AllGather, "ring", 3))
        .replace('\n', "\r\n");
    let utf16: Vec<u8> = format!("\u{feff}{xml}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("\u{feff}{xml}").into_bytes(), utf16, xml.replace('"', "'").into_bytes()] {
        assert_eq!(Msccl::parse(&bytes).unwrap().name(), "ring");
    }
}

#[test]
fn a_name_stays_text_in_exports_and_drawings() {
    let xml = exported(Collective::AllGather, "ring", 2).replace("\"ring\"", "\"&lt;script&gt;&quot;&amp;\"");
    let read = Msccl::parse(xml.as_bytes()).unwrap();
    assert_eq!(Msccl::parse(to_msccl(&read, read.shape()).unwrap().as_bytes()).unwrap().name(), "<script>\"&");
    let svg = crate::choreography::draw(&read, read.shape()).unwrap();
    assert!(svg.contains("&lt;script&gt;") && !svg.contains("<script") && svg.matches("marker-end").count() == 4);
}

#[test]
fn a_small_file_cannot_ask_for_much_work() {
    let schedule = |coll: &str, ranks: usize, chunks: usize, steps: &str| {
        let others: String = (1..ranks).map(|id| format!(r#"<gpu id="{id}"/>"#)).collect();
        let first =
            format!(r#"<gpu id="0" s_chunks="8000000"><tb id="0" send="-1" recv="-1" chan="0">{steps}</tb></gpu>"#);
        let xml = format!(r#"<algo coll="{coll}" ngpus="{ranks}" nchunksperloop="{chunks}">{first}{others}</algo>"#);
        Msccl::parse(xml.as_bytes())
    };
    let copy = |number: usize, count: usize| {
        let buffers = r#"srcbuf="i" srcoff="0" dstbuf="o" dstoff="0""#;
        format!(r#"<step s="{number}" type="cpy" {buffers} cnt="{count}" depid="-1"/>"#)
    };
    let repeated: String = (0..100).map(|number| copy(number, 60_000)).collect();
    let refused = [
        schedule("allreduce", 1, 8_000_000, &copy(0, 8_000_000)),
        schedule("allreduce", 1, 16_000_000, ""),
        schedule("alltoall", 4000, 4000, ""),
        schedule("allgather", 1, 60_000, &repeated),
    ];
    for error in refused.map(|outcome| outcome.map(drop).unwrap_err().to_string()) {
        assert!(error.contains("a file of this size"), "{error}");
    }
    schedule("allgather", 1, 1000, &copy(0, 1000)).unwrap();
}
