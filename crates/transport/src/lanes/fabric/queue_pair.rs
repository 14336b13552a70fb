//! One peer's endpoint, in a domain of its own.
//!
//! libfabric has no way to cancel a read or a write, or to close one connection of an endpoint. So each peer has its
//! own: dropping it ends all that the card does for that peer, closes all of that peer's keys, and disturbs no other.

use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::RawFd;
use std::ptr::null_mut;
use std::sync::Arc;

use conga_core::limits::LONGEST_PIECE;
use conga_core::wire::window::RemoteKey;
use conga_shm::Arena;

use super::abi::*;
use super::library::{check, failure, library, text};
use super::object::Object;
use super::regions::{RegionId, RegionUse, Regions};

const MOST_UNDER_WAY: usize = 64;
/// Completions that are taken at a time.
const BURST: usize = 16;
const LONGEST_ADDRESS: usize = 256;

#[derive(Clone, Copy)]
pub enum Posting {
    Receive,
    Send,
    Read(RemoteKey),
    /// It completes once the bytes are in the peer's memory.
    Write(RemoteKey),
}

/// A `T` says what an operation is for. Each field is dropped before what it depends on.
pub struct QueuePair<T> {
    endpoint: Object<Endpoint>,
    pub regions: Regions,
    queue: Object<CompletionQueue>,
    addresses: Object<AddressVector>,
    domain: Object<Domain>,
    fabric: Object<Fabric>,
    contexts: Vec<OperationContext>,
    /// The purpose of each posted operation, by the index of its context.
    under_way: [Option<T>; MOST_UNDER_WAY],
    free: Vec<usize>,
    peer: u64,
    /// It is readable when there may be something to do, once `may_sleep` has said so.
    pub wait_descriptor: Option<RawFd>,
    /// The most that `inject` takes.
    pub most_injected: usize,
    /// Whether writes act in the order in which they were posted, and whether reads do.
    pub orders_writes: bool,
    pub orders_reads: bool,
    /// Before libfabric 1.18, the tcp provider crashes if a connection ends in the middle of a read's answer.
    pub may_read: bool,
}

/// Whether the provider took it.
#[inline]
fn was_posted(call: &str, status: isize) -> io::Result<bool> {
    if status == -libc::EAGAIN as isize { Ok(false) } else { check(call, status as i32).map(|()| true) }
}

impl<T: Copy> QueuePair<T> {
    pub fn open(info: &Info, arena: Arc<Arena>) -> io::Result<Self> {
        let (library, raw_info) = (library().map_err(io::Error::other)?, std::ptr::from_ref(info).cast_mut());
        // SAFETY: each call gets an open parent and attributes that are valid. None changes the info, which is whole.
        unsafe {
            let fabric = Object::open("fi_fabric", |new| (library.fabric)(info.fabric_attr, new, null_mut()))?;
            let domain =
                Object::open("fi_domain", |new| ((*(*fabric.0).ops).domain)(fabric.0, raw_info, new, null_mut()))?;
            let calls = &*(*domain.0).ops;
            let mut attributes = AddressVectorAttributes { r#type: (*info.domain_attr).av_type, count: 2, ..zeroed() };
            let addresses =
                Object::open("fi_av_open", |new| (calls.av_open)(domain.0, &mut attributes, new, null_mut()))?;
            let open_queue = |wait_obj| {
                let mut attributes =
                    QueueAttributes { size: 2 * MOST_UNDER_WAY, format: FI_CQ_FORMAT_MSG, wait_obj, ..zeroed() };
                Object::open("fi_cq_open", |new| (calls.cq_open)(domain.0, &mut attributes, new, null_mut()))
            };
            let queue = open_queue(FI_WAIT_FD).or_else(|_| open_queue(FI_WAIT_NONE))?;
            let endpoint = Object::open("fi_endpoint", |new| (calls.endpoint)(domain.0, raw_info, new, null_mut()))?;
            endpoint.bind(&addresses, 0)?;
            endpoint.bind(&queue, FI_SEND | FI_RECV)?;
            endpoint.enable()?;
            let mut descriptor: RawFd = -1;
            let status = ((*(*queue.fid()).ops).control)(queue.fid(), FI_GETWAIT, (&raw mut descriptor).cast());
            let TransmitAttributes { msg_order, inject_size, .. } = *info.tx_attr;
            Ok(Self {
                regions: Regions::new(&*info.domain_attr, arena),
                contexts: vec![OperationContext::default(); MOST_UNDER_WAY],
                under_way: [None; MOST_UNDER_WAY],
                free: (0..MOST_UNDER_WAY).collect(),
                peer: ANY_ADDRESS,
                wait_descriptor: Some(descriptor).filter(|descriptor| status == 0 && *descriptor >= 0),
                most_injected: inject_size,
                orders_writes: msg_order & (FI_ORDER_WAW | FI_ORDER_RMA_WAW) != 0
                    && (*info.ep_attr).max_order_waw_size > LONGEST_PIECE,
                orders_reads: msg_order & (FI_ORDER_RAR | FI_ORDER_RMA_RAR) != 0,
                may_read: (library.version)() >= version(1, 18)
                    || !text((*info.fabric_attr).prov_name).starts_with("tcp"),
                endpoint,
                queue,
                addresses,
                domain,
                fabric,
            })
        }
    }

    pub fn address(&self) -> io::Result<Vec<u8>> {
        let (mut address, mut len, endpoint) = (vec![0u8; LONGEST_ADDRESS], LONGEST_ADDRESS, &self.endpoint);
        // SAFETY: it writes at most `len` bytes.
        let status = unsafe { ((*(*endpoint.0).cm).getname)(endpoint.fid(), address.as_mut_ptr().cast(), &mut len) };
        address.truncate(len);
        check("fi_getname", status).map(|()| address)
    }

    pub fn connect(&mut self, address: &[u8]) -> io::Result<()> {
        let (mut padded, vector) = ([0u64; LONGEST_ADDRESS / 8 + 1], self.addresses.0);
        let room = bytemuck::cast_slice_mut(&mut padded)[..LONGEST_ADDRESS].get_mut(..address.len());
        room.ok_or_else(|| io::Error::other("its fabric address is too long"))?.copy_from_slice(address);
        // SAFETY: no address is longer than that, whatever its format.
        match unsafe { ((*(*vector).ops).insert)(vector, padded.as_mut_ptr().cast(), 1, &mut self.peer, 0, null_mut()) }
        {
            1 => Ok(()),
            status => Err(failure("fi_av_insert", if status < 0 { status } else { libc::EADDRNOTAVAIL })),
        }
    }

    /// # Safety
    /// As for [`Regions::register`].
    pub unsafe fn register(&mut self, memory: *const [u8], purpose: RegionUse) -> Option<RegionId> {
        // SAFETY: the caller's promise.
        unsafe { self.regions.register((&self.domain, &self.endpoint), memory, purpose) }
    }

    /// Sends a copy, with no completion. Returns whether there was room.
    #[inline]
    pub fn inject(&mut self, bytes: &[u8]) -> io::Result<bool> {
        let endpoint = self.endpoint.0;
        // SAFETY: it has finished with the bytes when it returns.
        was_posted("fi_inject", unsafe {
            ((*(*endpoint).msg).inject)(endpoint, bytes.as_ptr(), bytes.len(), self.peer)
        })
    }

    /// Returns whether there was room.
    ///
    /// # Safety
    /// `memory` lies in `region`, and is the card's until `poll` has given `token` back or this is dropped.
    pub unsafe fn post(&mut self, posting: Posting, memory: *mut [u8], region: RegionId, token: T) -> io::Result<bool> {
        let Some(&index) = self.free.last() else { return Ok(false) };
        let (endpoint, mut descriptor) = (self.endpoint.0, self.regions.descriptor(region));
        let (context, start, len) =
            (self.contexts.as_mut_ptr().wrapping_add(index).cast(), memory.cast(), memory.len());
        // SAFETY: the context is not used again before its completion, and the caller's promise.
        let is_posted = unsafe {
            let (messages, rma) = (&*(*endpoint).msg, &*(*endpoint).rma);
            match posting {
                Posting::Receive => {
                    was_posted("fi_recv", (messages.recv)(endpoint, start, len, descriptor, ANY_ADDRESS, context))
                }
                Posting::Send => {
                    was_posted("fi_send", (messages.send)(endpoint, start, len, descriptor, self.peer, context))
                }
                Posting::Read(RemoteKey { at, key }) | Posting::Write(RemoteKey { at, key }) => {
                    let (local, remote) =
                        (libc::iovec { iov_base: start, iov_len: len }, RemoteRange { addr: at, len, key });
                    let message = RmaMessage {
                        msg_iov: &local,
                        desc: &mut descriptor,
                        iov_count: 1,
                        addr: self.peer,
                        rma_iov: &remote,
                        rma_iov_count: 1,
                        context,
                        data: 0,
                    };
                    match posting {
                        Posting::Read(_) => was_posted("fi_readmsg", (rma.readmsg)(endpoint, &message, FI_COMPLETION)),
                        _ => was_posted(
                            "fi_writemsg",
                            (rma.writemsg)(endpoint, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE),
                        ),
                    }
                }
            }
        }?;
        if is_posted {
            self.free.pop();
            self.under_way[index] = Some(token);
        }
        Ok(is_posted)
    }

    /// Lets the provider work, and adds each operation that has completed to `done`, with the length of what it
    /// received. One that fails is never given back.
    #[inline]
    pub fn poll(&mut self, done: &mut Vec<(T, usize)>) -> io::Result<()> {
        let (queue, mut entries) = (self.queue.0, [const { MaybeUninit::<Completion>::uninit() }; BURST]);
        // SAFETY: it writes at most so many entries of this format.
        let count = unsafe { ((*(*queue).ops).read)(queue, entries.as_mut_ptr().cast(), BURST) };
        if count == -FI_EAVAIL as isize {
            return self.take_failure(done);
        } else if was_posted("fi_cq_read", count)? {
            // SAFETY: it has written these.
            for Completion { op_context, len, .. } in unsafe { entries[..count as usize].assume_init_ref() } {
                done.extend(self.end(*op_context).map(|token| (token, *len)));
            }
        }
        Ok(())
    }

    #[cold]
    fn take_failure(&mut self, done: &mut Vec<(T, usize)>) -> io::Result<()> {
        let (queue, mut room) = (self.queue.0, FailureRoom::default());
        // SAFETY: the room is large enough, and zeroed, so the provider keeps the details in its own memory.
        let (count, FailedCompletion { op_context, err, .. }) = unsafe {
            (
                ((*(*queue).ops).readerr)(queue, room.as_mut_ptr().cast(), 0),
                room.as_ptr().cast::<FailedCompletion>().read(),
            )
        };
        if !was_posted("fi_cq_readerr", count)? {
            return Ok(());
        } else if err != FI_ETRUNC {
            return Err(failure("an operation failed", err));
        }
        // Only a sender outside the job sends a packet that is too long. It is passed on as empty, and then ignored.
        done.extend(self.end(op_context).map(|token| (token, 0)));
        Ok(())
    }

    #[inline]
    fn end(&mut self, context: usize) -> Option<T> {
        let index = context.wrapping_sub(self.contexts.as_ptr().addr()) / size_of::<OperationContext>();
        let token = self.under_way.get_mut(index)?.take()?;
        self.free.push(index);
        Some(token)
    }

    pub fn count_under_way(&self) -> usize {
        MOST_UNDER_WAY - self.free.len()
    }

    /// Whether the thread may sleep. If so, the next event makes the wait descriptor readable.
    pub fn may_sleep(&mut self) -> bool {
        let (fabric, mut queue) = (self.fabric.0, self.queue.fid());
        // SAFETY: both are open, and the queue has a wait object.
        self.wait_descriptor.is_none() || unsafe { ((*(*fabric).ops).trywait)(fabric, &mut queue, 1) } != -libc::EAGAIN
    }
}

impl<T> Drop for QueuePair<T> {
    /// Operations must end before their regions are closed, but a provider that binds regions to their endpoint may
    /// refuse that order. Whatever is refused here is closed again when its field is dropped.
    fn drop(&mut self) {
        self.endpoint.close();
        self.regions.close_all();
    }
}
