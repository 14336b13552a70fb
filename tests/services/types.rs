//! The types that people have.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::fmt::Debug;
use std::net::IpAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use conga::bytes::Bytes;
use conga::prelude::*;
use conga::{Config, Data, Error, Result, Serde};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use uuid::Uuid;

use crate::assert_says;

#[conga::message(reply = T)]
struct Echo<T>(T);

struct Mirror<T>(std::marker::PhantomData<fn(T)>);

#[conga::actor]
impl<T: Data> Mirror<T> {
    fn echo(&mut self, Echo(value): Echo<T>) -> T {
        value
    }
}

async fn mirror<T: Data>(rank: &Rank) -> Result<Remote<Mirror<T>>> {
    let name = std::any::type_name::<T>();
    rank.spawn(name, Mirror::<T>(Default::default()))?;
    rank.lookup(0, name).await
}

async fn assert_travels<T: Data + Debug + PartialEq>(rank: &Rank, value: T) -> Result<()> {
    let sent = Echo(value);
    assert_eq!(mirror::<T>(rank).await?.ask(&sent).await?, sent.0);
    Ok(())
}

#[conga::message]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct UserId(usize);

/// Its own rules, which the archive must follow.
#[conga::message]
#[derive(Clone)]
struct Login(String);

impl PartialEq for Login {
    fn eq(&self, other: &Self) -> bool {
        self.0.eq_ignore_ascii_case(&other.0)
    }
}

impl Eq for Login {}

impl std::hash::Hash for Login {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.0.to_ascii_lowercase().hash(state);
    }
}

impl Debug for Login {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("<hidden>")
    }
}

type Index = usize;

#[conga::message]
#[derive(Debug, PartialEq)]
struct Sizes {
    plain: (usize, isize),
    nested: Vec<Option<Box<[Index]>>>,
    fixed: [[usize; 2]; 2],
    pairs: [(u8, usize); 2],
    range: Result<Range<usize>, isize>,
    queue: VecDeque<usize>,
    by_size: HashMap<usize, isize>,
    by_user: HashMap<UserId, BTreeSet<UserId>>,
    ordered: BTreeMap<UserId, HashSet<Login>>,
    shared: (Arc<str>, Arc<[usize]>, Arc<UserId>),
    owned: (Bytes, Box<str>),
    users: Vec<UserId>,
}

const HUGE: usize = usize::MAX - 1;

fn sizes() -> Sizes {
    let mut queue = VecDeque::from([1, HUGE, 3]);
    queue.rotate_left(2);
    Sizes {
        plain: (HUGE, isize::MIN),
        nested: vec![None, Some([1 << 32, 7].into())],
        fixed: [[1, HUGE], [1 << 33, 4]],
        pairs: [(1, HUGE), (2, 5)],
        range: Ok(1 << 35..HUGE),
        queue,
        by_size: (0..40).map(|place| (HUGE - place, -(1 << 40) - place as isize)).collect(),
        by_user: (0..40).map(|place| (UserId(HUGE - place), [UserId(place), UserId(HUGE)].into())).collect(),
        ordered: [(UserId(HUGE), [Login("Ada".into()), Login("Bob".into())].into())].into(),
        shared: ("text".into(), [HUGE, 2].into(), UserId(9).into()),
        owned: (vec![7; 70_001].into(), "boxed".into()),
        users: (0..1001).map(|place| UserId(place << 31)).collect(),
    }
}

#[test]
fn sizes_keep_all_their_bits_and_messages_are_keys() {
    conga::local(1, async |rank| {
        assert_travels(&rank, HUGE).await?;
        let archive = mirror::<Sizes>(&rank).await?.ask_in_place(&Echo(sizes())).await?;
        assert_eq!(archive.decode()?, sizes());
        assert_eq!(archive.decode_field::<VecDeque<usize>>(&archive.queue)?, sizes().queue);
        for place in 0..40 {
            let key = ((HUGE - place) as u64).into();
            assert_eq!(archive.by_size[&key], -(1 << 40) - place as i64);
            assert!(archive.by_user[&ArchivedUserId(key)].contains_key(&ArchivedUserId((place as u64).into())));
        }
        let logins = archive.ordered.get(&ArchivedUserId((HUGE as u64).into())).unwrap();
        assert!(logins.iter().all(|login| logins.contains(login)));
        assert_eq!(
            format!("{:?} {:?} {logins:?}", archive.shared.0, *archive.shared.2),
            "\"text\" UserId(9) {<hidden>, <hidden>}"
        );
        Ok(())
    })
    .unwrap();
}

#[conga::message(reply = String)]
#[derive(Debug)]
struct Print {
    user: UserId,
    login: Login,
    printer: Remote<Printer>,
}

#[conga::message(reply = String)]
struct Opaque(u8);

#[conga::message(reply = Attachment)]
struct Double(Attachment);

struct Printer;

#[conga::actor]
impl Printer {
    fn print(&mut self, print: Incoming<Print>) -> String {
        format!("{print:?} {:?}", print.user)
    }

    fn opaque(&mut self, opaque: Incoming<Opaque>) -> String {
        format!("{opaque:?}")
    }

    fn double(&mut self, numbers: Incoming<Double>) -> Attachment {
        Attachment::from_vec(numbers.0.view::<f32>().unwrap().iter().map(|each| 2.0 * each).collect())
    }
}

#[test]
fn a_handler_prints_what_it_got_and_views_numbers_in_place() {
    crate::on_each_lane(2, async |rank| {
        rank.spawn("printer", Printer)?;
        let printer: Remote<Printer> = rank.lookup(1, "printer").await?;
        let print = Print { user: UserId(4), login: Login("secret".into()), printer: printer.clone() };
        assert_eq!(printer.ask(&print).await?, format!("{print:?} UserId(4)"));
        assert_eq!(printer.ask(&Opaque(1)).await?, "Opaque { bytes: 1, .. }");
        for len in [0, 1, 3, 100_003] {
            let numbers = |factor: f32| (0..len).map(|place| factor * place as f32).collect::<Vec<_>>();
            let doubled = printer.ask(&Double(Attachment::from_vec(numbers(0.5)))).await?;
            assert!(doubled.view::<f32>()? == numbers(1.0));
        }
        Ok(())
    });
    assert_says(Attachment::from(vec![0; 7]).view::<f32>().unwrap_err(), &["7 bytes", "no whole number of `f32`"]);
    let shifted = Attachment::from_vec(vec![0u64; 2]).into_bytes().slice(1..9);
    assert_says(Attachment::from(shifted).view::<u64>().unwrap_err(), &["not aligned"]);
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind")]
enum Origin {
    Host { address: IpAddr },
    Nowhere,
}

#[conga::message(serde)]
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Order {
    id: Uuid,
    origins: Vec<Origin>,
    prices: HashMap<(u8, String), f32>,
    total: u128,
    #[serde(flatten)]
    rest: BTreeMap<String, Value>,
}

#[test]
fn serde_types_travel_as_messages_fields_and_replies() {
    conga::local(1, async |rank| {
        let (id, value) =
            (Uuid::from_u128(0x1234 << 100 | 77), json!({"a": [1, -2.5, null, "x".repeat(70_000)], "b": {}}));
        assert_travels(&rank, (Serde(id), vec![Serde(PathBuf::from("/a b/ü"))], Serde(value.clone()), 3u8)).await?;
        let origins = vec![Origin::Host { address: [10, 0, 0, 1].into() }, Origin::Nowhere];
        let (prices, rest) = ([((1, "tea".into()), 0.1)].into(), [("note".into(), value)].into());
        assert_travels(&rank, Order { id, origins, prices, total: u128::MAX, rest }).await
    })
    .unwrap();
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Chain {
    Link(Box<Chain>),
    End,
}

fn chain(links: usize) -> Serde<Chain> {
    Serde((0..links).fold(Chain::End, |rest, _| Chain::Link(rest.into())))
}

#[test]
fn serde_values_keep_to_the_limits_and_never_change_on_the_way() {
    let config = Config::new().max_message_bytes(10_000).max_nesting(20.try_into().unwrap());
    let job = config.local(1, async |rank| {
        let chains = mirror::<Serde<Chain>>(&rank).await?;
        assert_eq!(chains.ask(&Echo(chain(20))).await?, chain(20));
        assert!(matches!(chains.ask(&Echo(chain(21))).await, Err(Error::Limit { limit: "CONGA_MAX_NESTING", .. })));
        let values = mirror::<Serde<Option<Value>>>(&rank).await?;
        let large = values.ask(&Echo(Serde(Some(json!(vec![200; 10_000]))))).await;
        assert!(matches!(large, Err(Error::Limit { limit: "CONGA_MAX_MESSAGE", .. })));
        assert_says(values.ask(&Echo(Serde(Some(Value::Null)))).await.unwrap_err(), &["would arrive as `None`"]);
        assert_eq!(values.ask(&Echo(Serde(None))).await?, Serde(None));
        Ok(())
    });
    job.unwrap();
}

/// One build's `Greet` and `Greeter`.
macro_rules! build {
    ($build:ident { $($fields:tt)* }) => {
        mod $build {
            #[conga::message(serde, reply = String)]
            #[derive(Debug, serde::Serialize, serde::Deserialize)]
            pub struct Greet { $($fields)* }

            pub struct Greeter;

            #[conga::actor]
            impl Greeter {
                fn greet(&mut self, greet: Greet) -> String {
                    format!("{greet:?}")
                }
            }
        }
    };
}

build!(old { pub name: String });
build!(new {
    pub name: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub title: Option<String>,
});
build!(changed { pub name: u32 });

#[test]
fn a_field_can_be_added_in_a_rolling_upgrade_and_any_other_difference_is_an_error() {
    conga::local(1, async |rank| {
        rank.spawn("old", old::Greeter)?;
        rank.spawn("new", new::Greeter)?;
        let to_new = rank.lookup::<old::Greeter>(0, "new").await?;
        assert_eq!(to_new.ask(&old::Greet { name: "a".into() }).await?, r#"Greet { name: "a", title: None }"#);
        let to_old = rank.lookup::<new::Greeter>(0, "old").await?;
        let titled = to_old.ask(&new::Greet { name: "a".into(), title: Some("Dr".into()) }).await;
        assert_says(titled.unwrap_err(), &["actor \"old\" on rank 0", "no field `title`"]);
        assert_eq!(to_old.ask(&new::Greet { name: "a".into(), title: None }).await?, r#"Greet { name: "a" }"#);
        let changed = rank.lookup::<changed::Greeter>(0, "old").await?;
        changed.tell(&changed::Greet { name: 5 }).await?;
        assert_says(changed.flush().await.unwrap_err(), &["does not fit", "expected a string"]);
        rank.spawn("changed", changed::Greeter).map(drop)
    })
    .unwrap();
}

/// What a rank that expects a `B` makes of an `A`.
fn read_as<A, B>(value: A) -> Result<B>
where
    A: Serialize + serde::de::DeserializeOwned + 'static,
    B: Serialize + serde::de::DeserializeOwned + 'static,
{
    futures::executor::block_on(async {
        let ranks = Config::new().measure(false).start_local(2).await?;
        let sent = ranks[0].world().broadcast_message(Some(&Serde(value)), 0);
        let (_, read) = futures::join!(sent, ranks[1].world().broadcast_message::<Serde<B>>(None, 0));
        crate::shut_down(&ranks).await.and(read).map(|Serde(read)| read)
    })
}

#[test]
fn a_serde_value_is_never_read_as_another() {
    #[derive(Debug, Serialize, Deserialize)]
    struct Point {
        y: u8,
        x: u8,
    }
    #[derive(Debug, Serialize, Deserialize)]
    enum Colour {
        Red,
        Green,
    }
    #[derive(Debug, Serialize, Deserialize)]
    struct Chain(Option<Box<Chain>>);
    let refusals = [
        read_as::<_, u128>(-1i128).map(drop),
        read_as::<_, u128>(-1i8).map(drop),
        read_as::<_, i128>(u128::MAX).map(drop),
        read_as::<_, Vec<u8>>(5u128).map(drop),
        read_as::<_, f32>(0.1f64).map(drop),
        read_as::<_, f32>((1u32 << 24) + 1).map(drop),
        read_as::<_, f64>(i64::MIN + 1).map(drop),
        read_as::<_, Point>((1, 2)).map(drop),
        read_as::<_, Point>(BTreeMap::from([(0, 1), (1, 2)])).map(drop),
        read_as::<_, Colour>(1).map(drop),
        read_as::<_, Chain>(1).map(drop),
    ];
    refusals.into_iter().for_each(|refusal| assert_says(refusal.unwrap_err(), &["does not fit"]));
    assert_eq!(read_as((i128::MIN, u128::MAX, 0.1f32, 7u8)), Ok((i128::MIN, u128::MAX, f64::from(0.1f32), 7f32)));
}

#[test]
fn a_serde_type_may_skip_a_field_that_it_writes_itself() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    struct Tagged {
        kept: u8,
        #[serde(skip_deserializing)]
        derived: u8,
    }
    assert_eq!(read_as(Tagged { kept: 1, derived: 2 }), Ok(Tagged { kept: 1, derived: 0 }));
}

#[test]
fn no_number_is_rounded_where_serde_buffers_it() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(tag = "kind")]
    enum Tagged<A, B> {
        Pair { a: A, b: B },
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Untagged<T> {
        One(T),
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Flat<T> {
        #[serde(flatten)]
        rest: BTreeMap<String, T>,
    }
    fn flat<T>(value: T) -> Flat<T> {
        Flat { rest: [("x".into(), value)].into() }
    }
    let refusals = [
        read_as::<_, Tagged<f64, f32>>(Tagged::Pair { a: 0.1, b: 0.1 }).map(drop),
        read_as::<_, Untagged<f32>>(Untagged::One((1u32 << 24) + 1)).map(drop),
        read_as::<_, Untagged<f32>>(Untagged::One(1e300)).map(drop),
        read_as::<_, Flat<f64>>(flat(u64::MAX)).map(drop),
    ];
    refusals.into_iter().for_each(|refusal| assert_says(refusal.unwrap_err(), &["rounded"]));
    let both = || Tagged::Pair { a: 0.1f64, b: 0.1f32 };
    assert_eq!(read_as(both()), Ok(both()));
    assert_eq!(read_as(flat((1u32 << 24) + 1)), Ok(flat(16_777_217f64)));
    assert_eq!(read_as(Untagged::One((u64::MAX, 0.5f64))), Ok(Untagged::One((u64::MAX, 0.5f32))));
}
