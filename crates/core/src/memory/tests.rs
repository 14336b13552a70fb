use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;

use super::MemoryKind::{Device, Host, Shared};
use super::*;
use crate::wire::{decode, encode};
use crate::{Error, Result, Revocation};

/// Counts trims, or wake-ups.
#[derive(Default)]
struct Count(AtomicUsize);

impl Pools for Arc<Count> {
    fn trim(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    fn bytes(&self) -> Option<usize> {
        Some(77)
    }
}

impl Wake for Count {
    fn wake(self: Arc<Self>) {
        self.0.fetch_add(1, SeqCst);
    }
}

fn accounts() -> Accounts {
    Accounts::new(3, Arc::<Count>::default())
}

fn failure<T: std::fmt::Debug>(result: Result<T>) -> MemoryFailure {
    match result {
        Err(Error::OutOfMemory { failure }) => failure,
        other => panic!("{other:?}"),
    }
}

fn poll(future: Pin<&mut impl Future<Output = Result<Reservation>>>, count: &Arc<Count>) -> Option<Reservation> {
    match future.poll(&mut Context::from_waker(&Waker::from(count.clone()))) {
        Poll::Ready(reservation) => Some(reservation.unwrap()),
        Poll::Pending => None,
    }
}

#[test]
fn charges_are_aligned_and_failures_tell_their_source() {
    let domain = accounts().domain(9, DomainLimits::total(10_000).each(8192));
    let held = [Host, Shared, Device].map(|memory| domain.try_reserve(memory, 1).unwrap());
    assert_eq!([Host, Shared, Device].map(|memory| domain.usage().of(memory)), [64, 4096, 256]);
    assert_eq!(failure(domain.try_reserve(Host, 8193)).source, Shortage::AllocationLimit);
    assert_eq!(failure(domain.try_reserve(Host, usize::MAX)).source, Shortage::AllocationLimit);
    assert_eq!(
        domain.try_reserve(Host, 6000).unwrap_err().to_string(),
        "cannot have 6000 bytes of host memory for user domain 9 (generation 1) of rank 3: over the reservation limit"
    );
    let none = || Err::<(), _>(MemoryFailure::physical(Device, 5, Some(2)).into());
    let physical = failure(domain.allocate(Device, 5, Some(2), none));
    assert_eq!((physical.source, physical.domain, physical.device), (Shortage::Physical, domain.id(), Some(2)));
    drop(held);
    assert_eq!((domain.usage().total(), domain.usage().peak), (0, 4672));
}

#[test]
fn waiters_are_served_in_order_and_may_give_up() {
    let (domain, woken) = (accounts().domain(1, DomainLimits::total(640)), Arc::<Count>::default());
    let held = domain.try_reserve(Host, 320).unwrap();
    let (mut large, mut cancelled) = (pin!(domain.reserve(Host, 576)), Box::pin(domain.reserve(Host, 640)));
    let mut small = pin!(domain.reserve(Host, 64));
    assert!(poll(small.as_mut(), &woken).is_none() && poll(large.as_mut(), &woken).is_none());
    assert!(domain.try_reserve(Host, 64).is_err(), "it overtook the line");
    drop(held);
    assert_eq!(woken.0.load(SeqCst), 1);
    let large = poll(large, &woken).unwrap();
    assert!(poll(cancelled.as_mut(), &woken).is_none() && poll(small.as_mut(), &woken).is_none());
    drop(cancelled);
    assert_eq!(woken.0.load(SeqCst), 2);
    drop((poll(small, &woken).unwrap(), large));
    assert_eq!(domain.usage().total(), 0);
    let never = pin!(domain.reserve(Host, 641)).poll(&mut Context::from_waker(Waker::noop()));
    assert!(matches!(never, Poll::Ready(Err(Error::OutOfMemory { .. }))));
}

#[test]
fn a_policy_may_free_trim_or_decline_but_not_loop() {
    let trims = Arc::<Count>::default();
    let accounts = Accounts::new(0, trims.clone());
    let domain = accounts.domain(1, DomainLimits::total(64));
    let cache = Mutex::new(domain.try_reserve(Host, 64).ok());
    accounts.set_policy(move |_, _| cache.lock().take().map_or(Recovery::Decline, |_| Recovery::Retry));
    let held = domain.try_reserve(Host, 64).unwrap();
    assert!(domain.try_reserve(Host, 64).is_err());
    accounts.set_policy(|_, _| Recovery::TrimAndRetry);
    assert!(domain.try_reserve(Host, 64).is_err());
    assert_eq!(trims.0.load(SeqCst), 7);
    drop(held);
    accounts.fail_allocation(1);
    assert_eq!(domain.allocate(Host, 1, None, || Ok(5)).unwrap().0, 5);
}

#[test]
fn the_ring_admits_its_gaps_and_invents_no_samples() {
    let accounts = accounts();
    let domain = accounts.domain(1, DomainLimits::total(64));
    (0..1000).for_each(|_| drop(domain.try_reserve(Host, 1)));
    domain.try_reserve(Host, 65).unwrap_err();
    let Events { events, missed, next } = accounts.events(5);
    assert!(events.iter().map(|event| event.sequence).eq(5 + missed..next) && (missed, next) == (972, 2001));
    let [.., released, failed] = events[..] else { panic!() };
    assert_eq!(
        (released.kind, released.device, released.time, released.pool_bytes),
        (EventKind::Released, None, None, None)
    );
    assert!(failed.time.is_some() && failed.pool_bytes == Some(77) && failed.device.is_none());
    assert!(accounts.events(next).events.is_empty() && accounts.events(next).missed == 0);
}

#[test]
fn a_newer_peers_kinds_survive_with_their_ids() {
    let domain = DomainId { kind: 200.into(), id: u64::MAX - 1, generation: 4, rank: 65_535 };
    let failure = MemoryFailure { source: 201.into(), domain, memory: 202.into(), bytes: 5 << 32, device: Some(0) };
    let Revocation::OutOfMemory { failure: received } = decode(&encode(&Revocation::OutOfMemory { failure })).unwrap()
    else {
        panic!()
    };
    assert_eq!((received, received.domain.kind), (failure, DomainKind::Unknown(200)));
    assert!(received.to_string().contains("unknown(200) domain 18446744073709551614 (generation 4) of rank 65535"));
}
