use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use conga::prelude::*;
use conga::{Data, Error, bf16, f16};

use crate::actors::*;
use crate::on_each_lane;

#[conga::message(reply = Tree<T>)]
#[derive(Clone, Debug, PartialEq)]
enum Tree<T> {
    Leaf(T),
    Pair { left: Box<Tree<T>>, right: Option<Box<Tree<T>>> },
    Many(Vec<Tree<T>>),
}

#[conga::message(reply = Folder)]
#[derive(Clone, Debug, PartialEq)]
struct Folder {
    name: String,
    files: Vec<File>,
    tags: HashMap<String, Vec<(u8, f64)>>,
    sizes: BTreeMap<u32, [i128; 2]>,
}

#[conga::message]
#[derive(Clone, Debug, PartialEq)]
struct File {
    contents: Attachment,
    inner: Option<Folder>,
}

struct Mirror;

impl Actor for Mirror {
    type Context = Context<Self>;
}

handler!(Mirror, Tree<u32> => Tree<u32>, |_, tree, _| tree.decode().unwrap());
handler!(Mirror, Tree<String> => MessageResult<Incoming<Tree<String>>>, |_, tree, _| MessageResult(tree.decode().unwrap()));
handler!(Mirror, Folder => ResponseFuture<Folder>, |_, folder, _| Box::pin(async move {
    tokio::task::yield_now().await;
    assert!(folder.files.iter().all(|file| file.contents.as_ptr().addr().is_multiple_of(16)));
    folder.decode().unwrap()
}));
conga::remote!(Mirror: Tree<u32>, Tree<String>, Folder);

fn tree<T: Clone>(leaf: T) -> Tree<T> {
    let pair = Tree::Pair { left: Box::new(Tree::Leaf(leaf.clone())), right: Some(Box::new(Tree::Many(vec![]))) };
    Tree::Many(vec![pair, Tree::Leaf(leaf)])
}

fn folder(sizes: &[usize]) -> Folder {
    let file = |len: &usize| File {
        contents: (0..*len).map(|index| (index % 253) as u8).collect::<Vec<_>>().into(),
        inner: (*len == 1).then(|| folder(&[20_000])),
    };
    let tags = (0..50).map(|tag| (format!("tag {tag} ☃"), vec![(tag, 0.5); tag.into()])).collect();
    Folder { name: "root".into(), files: sizes.iter().map(file).collect(), tags, sizes: [(3, [i128::MIN, 1])].into() }
}

#[test]
fn nested_generic_and_recursive_messages_reach_every_rank_and_return() {
    on_each_lane(3, async |rank| {
        rank.spawn("mirror", Mirror)?;
        for id in 0..rank.size() {
            let mirror: Remote<Mirror> = rank.lookup(id, "mirror").await?;
            assert_eq!(mirror.ask(&tree(7u32)).await?, tree(7));
            assert_eq!(mirror.ask(&tree("seven".to_string())).await?, tree("seven".to_string()));
            for sizes in [&[][..], &[0, 1, 3], &[16_383, 16_385, 5], &[3_000_001, 70_000]] {
                assert_eq!(mirror.ask(&folder(sizes)).await?, folder(sizes));
            }
            let reply = mirror.ask_in_place(&folder(&[100_000])).await?;
            assert_eq!((reply.name.as_str(), reply.files[0].contents[254]), ("root", 1));
        }
        Ok(())
    });
}

#[conga::message(reply = (f16, Vec<bf16>))]
struct Halves {
    scale: f16,
    weights: Vec<bf16>,
}

struct Unpacker;

impl Actor for Unpacker {
    type Context = Context<Self>;
}

impl Handler<Incoming<Halves>> for Unpacker {
    type Result = MessageResult<Incoming<Halves>>;

    fn handle(&mut self, halves: Incoming<Halves>, _: &mut Context<Self>) -> Self::Result {
        MessageResult((halves.decode_field(&halves.scale).unwrap(), halves.decode_field(&halves.weights).unwrap()))
    }
}

conga::remote!(Unpacker: Halves);

#[test]
fn half_precision_numbers_keep_their_bits() {
    on_each_lane(2, async |rank| {
        rank.spawn("unpacker", Unpacker)?;
        let unpacker: Remote<Unpacker> = rank.lookup(1 - rank.id(), "unpacker").await?;
        let halves = Halves { scale: f16::PI, weights: (0..=u16::MAX).map(bf16::from_bits).collect() };
        let (scale, weights) = unpacker.ask(&halves).await?;
        assert!(scale == f16::PI && weights.into_iter().map(bf16::to_bits).eq(0..=u16::MAX));
        Ok(())
    });
}

#[test]
fn every_size_around_the_lanes_thresholds_arrives_intact() {
    on_each_lane(2, async |rank| {
        rank.spawn("mirror", Mirror)?;
        let mirror: Remote<Mirror> = rank.lookup(1 - rank.id(), "mirror").await?;
        for len in (0..100).chain(4050..4110).chain(16_330..16_400) {
            let leaf = Tree::Leaf((0..len).map(|index| char::from(b'a' + (index % 23) as u8)).collect::<String>());
            assert_eq!(mirror.ask(&leaf).await?, leaf);
        }
        Ok(())
    });
}

#[test]
fn tells_are_counted_after_a_flush_and_a_barrier() {
    on_each_lane(3, async |rank| {
        let next = next_log(&rank).await?;
        for value in 0..10_000 {
            next.tell(&Push(value)).await?;
        }
        next.flush().await?;
        rank.world().barrier().await?;
        let own: Remote<Log> = rank.lookup(rank.id(), "log").await?;
        assert!(own.ask(&Read).await?.into_iter().eq(0..10_000));
        Ok(())
    });
}

#[test]
fn order_is_that_of_the_calls_and_not_of_the_awaits() {
    on_each_lane(2, async |rank| {
        let next = next_log(&rank).await?;
        let sends: Vec<_> = (0..20_000).map(|value| next.tell(&Push(value))).collect();
        let read = next.ask(&Read);
        for send in sends.into_iter().rev() {
            send.await?;
        }
        assert!(read.await?.into_iter().eq(0..20_000));
        Ok(())
    });
}

#[test]
fn a_flush_waits_for_async_handlers() {
    on_each_lane(2, async |rank| {
        let next = next_log(&rank).await?;
        next.tell(&PushLater(1)).await?;
        next.flush().await?;
        assert_eq!(next.ask(&Read).await?, [1]);
        Ok(())
    });
}

#[test]
fn a_lookup_waits_and_a_name_can_be_taken_again() {
    on_each_lane(2, async |rank| {
        if rank.id() == 1 {
            tokio::time::sleep(Duration::from_secs(1)).await;
            rank.spawn("log", Log::default())?;
            assert!(matches!(rank.spawn("log", Log::default()), Err(Error::NameTaken { .. })));
            rank.world().barrier().await?;
            return rank.spawn("log", Log::default()).map(drop);
        }
        let old: Remote<Log> = rank.lookup(1, "log").await?;
        old.ask(&Push(1)).await?;
        old.ask(&Stop).await?;
        let stopped = Error::ActorStopped { rank: 1, actor: "log".into() };
        assert_eq!(old.ask(&Read).await, Err(stopped.clone()));
        rank.world().barrier().await?;
        let new: Remote<Log> = rank.lookup(1, "log").await?;
        assert_ne!(old, new);
        assert_eq!(old.tell(&Push(2)).await, Err(stopped));
        new.tell(&Push(3)).await?;
        assert_eq!(new.ask(&Read).await?, [3]);
        Ok(())
    });
}

#[conga::message]
struct Route(Remote<Log>);

#[conga::message(reply = u64)]
struct WhoAsks;

/// Forwards to wherever it was last routed.
struct Relay(Option<Remote<Log>>);

impl Actor for Relay {
    type Context = Context<Self>;
}

handler!(Relay, Route => (), |relay, route, _| relay.0 = Some(route.decode_field(&route.0).unwrap()));
handler!(Relay, Push => (), |relay, push, context| relay.0.as_ref().unwrap().tell_from(&push, context).unwrap());
handler!(Relay, WhoAsks => u64, |_, question, _| question.sender() as u64);
handler!(Relay, Read => ResponseFuture<Vec<u64>>, |relay, read, _| {
    let answer = relay.0.as_ref().unwrap().ask(&read);
    Box::pin(async { answer.await.unwrap() })
});
conga::remote!(Relay: Route, Push, Read, WhoAsks);

#[test]
fn references_travel_and_messages_are_forwarded_in_order() {
    on_each_lane(3, async |rank| {
        rank.spawn("log", Log::default())?;
        rank.spawn("relay", Relay(None))?;
        if rank.id() == 2 {
            let relay: Remote<Relay> = rank.lookup(1, "relay").await?;
            assert_eq!(relay.ask(&WhoAsks).await?, 2);
            relay.tell(&Route(rank.lookup(0, "log").await?)).await?;
            for value in 0..30_000 {
                relay.tell(&Push(value)).await?;
            }
            assert!(relay.ask(&Read).await?.into_iter().eq(0..30_000));
        }
        Ok(())
    });
}

#[conga::message]
struct Hop(u64);

/// Passes a countdown round the ranks.
struct Runner(Rank, std::sync::mpsc::Sender<u64>);

impl Actor for Runner {
    type Context = Context<Self>;
}

handler!(Runner, Hop => ResponseFuture<()>, |runner, hop, _| {
    let (rank, left) = (runner.0.clone(), hop.0.to_native());
    runner.1.send(left).unwrap();
    Box::pin(async move {
        let next: Remote<Runner> = rank.lookup((rank.id() + 1) % rank.size(), "runner").await.unwrap();
        if left > 0 {
            next.tell(&Hop(left - 1)).await.unwrap();
        }
    })
});
conga::remote!(Runner: Hop);

#[test]
fn shutdown_delivers_what_handlers_send_after_main_returned() {
    let (sender, hops) = std::sync::mpsc::channel();
    on_each_lane(3, async move |rank| {
        rank.spawn("runner", Runner(rank.clone(), sender.clone()))?;
        if rank.id() == 0 { rank.lookup::<Runner>(0, "runner").await?.tell(&Hop(200)).await } else { Ok(()) }
    });
    assert!(hops.try_iter().eq(crate::lanes().flat_map(|_| (0..=200).rev())));
}

#[conga::message(reply = Option<T>)]
struct Swap<T>(T);

struct Cell<T>(Option<T>);

impl<T: Unpin + 'static> Actor for Cell<T> {
    type Context = Context<Self>;
}

impl<T: Data + Unpin> Handler<Incoming<Swap<T>>> for Cell<T> {
    type Result = Option<T>;

    fn handle(&mut self, swap: Incoming<Swap<T>>, _: &mut Context<Self>) -> Option<T> {
        self.0.replace(swap.decode().unwrap().0)
    }
}

conga::remote!(impl<T: Data + Unpin> Cell<T>: Swap<T>);

#[test]
fn actors_can_be_generic() {
    on_each_lane(1, async |rank| {
        rank.spawn("cell", Cell(Some(1u8)))?;
        assert_eq!(rank.lookup::<Cell<u8>>(0, "cell").await?.ask(&Swap(2)).await?, Some(1));
        let other = rank.lookup::<Cell<i8>>(0, "cell").await?.ask(&Swap(2)).await;
        assert!(matches!(other, Err(Error::MessageType { message: "Swap", .. })));
        Ok(())
    });
}

#[test]
fn a_message_keeps_rkyvs_attributes_and_its_plain_copy() {
    #[conga::message]
    #[rkyv(derive(Debug))]
    struct Point {
        #[rkyv(attr(doc = "Where it is."))]
        place: [f32; 3],
    }

    fn is_debug<T: std::fmt::Debug>() {}
    is_debug::<ArchivedPoint>();
    assert!(<Point as Data>::COPY.is_enabled());
}

#[conga::message(reply = Blob)]
struct Blob(u8, Attachment, Vec<Attachment>);

type Matrix = [[f32; 1024]; 4096];

#[conga::message(reply = Option<Box<Matrix>>)]
struct Weights(Box<Matrix>);

#[conga::message]
struct Layer<T> {
    weights: Option<T>,
}

#[conga::message(reply = Vec<Layer<Matrix>>)]
struct Layers(Vec<Layer<Matrix>>);

#[conga::message(reply = Pages)]
struct Pages([u8; 40_000], Option<Box<Pages>>);

/// Sends back what it gets.
struct Reflector;

impl Actor for Reflector {
    type Context = Context<Self>;
}

fn is_aligned(bytes: &[u8]) -> bool {
    bytes.as_ptr().addr().is_multiple_of(16)
}

handler!(Reflector, Blob => Blob, |_, blob, _| {
    let (owned, field): (_, Attachment) = (blob.decode().unwrap(), blob.decode_field(&blob.1).unwrap());
    assert!(is_aligned(&blob.1) && is_aligned(&field) && is_aligned(&owned.1.clone().into_bytes()));
    owned
});
handler!(Reflector, Weights => Option<Box<Matrix>>, |_, weights, _| {
    assert_eq!(weights.0[4095][1023], 4_194_303.0);
    Some(weights.decode().unwrap().0)
});
handler!(Reflector, Layers => Vec<Layer<Matrix>>, |_, layers, _| layers.decode_field(&layers.0).unwrap());
handler!(Reflector, Pages => Pages, |_, pages, _| pages.decode().unwrap());
conga::remote!(Reflector: Blob, Weights, Layers, Pages);

#[test]
fn an_empty_attachment_is_aligned_like_any_other() {
    on_each_lane(2, async |rank| {
        rank.spawn("reflector", Reflector)?;
        for (to, len) in [0, 1].into_iter().flat_map(|to| [0, 5, 3001, 300_001].map(|len| (to, len))) {
            let others = if len == 0 { vec![] } else { vec![vec![1; len].into(), vec![].into()] };
            let blob = Blob(1, Vec::new().into(), others);
            let back = rank.lookup::<Reflector>(to, "reflector").await?.ask(&blob).await?;
            for Blob(_, empty, others) in rank.world().all_gather_messages(&blob).await?.into_iter().chain([back]) {
                assert!(empty.is_empty() && is_aligned(&empty) && others.iter().all(|other| is_aligned(other)));
            }
        }
        Ok(())
    });
}

#[test]
fn values_that_are_larger_than_a_stack_arrive() {
    fn matrix() -> Box<Matrix> {
        let rows: Vec<_> = (0..4096).map(|row| std::array::from_fn(|column| (1024 * row + column) as f32)).collect();
        rows.try_into().unwrap()
    }
    let job = conga::local(2, async |rank| {
        rank.spawn("reflector", Reflector)?;
        if rank.id() == 1 {
            return Ok(());
        }
        let reflector: Remote<Reflector> = rank.lookup(1, "reflector").await?;
        assert!(reflector.ask(&Weights(matrix())).await? == Some(matrix()));

        let builder = std::thread::Builder::new().stack_size(256 << 20);
        let layers = builder.spawn(|| vec![Layer { weights: Some(*matrix()) }, Layer { weights: None }]);
        let back = reflector.ask(&Layers(layers.unwrap().join().unwrap())).await?;
        assert!(back[0].weights.as_ref() == Some(&*matrix()) && back[1].weights.is_none());
        Ok(())
    });
    job.unwrap();
}

#[test]
fn a_long_list_of_large_values_arrives() {
    let job = conga::local(1, async |rank| {
        rank.spawn("reflector", Reflector)?;
        let pages = (1..100).fold(Pages([0; 40_000], None), |rest, page| Pages([page; 40_000], Some(rest.into())));
        let back = rank.lookup::<Reflector>(0, "reflector").await?.ask(&pages).await?;
        let firsts = std::iter::successors(Some(&back), |page| page.1.as_deref()).map(|page| page.0[39_999]);
        assert!(firsts.eq((0..100).rev()));
        Ok(())
    });
    job.unwrap();
}
